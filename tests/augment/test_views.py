"""The batched views against torchvision's, for values and for distributions."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as TF

from crl_lightning.augment import StandardViews, ViewsConfig, color, geometry
from crl_lightning.augment.randomness import derive_keys, normal
from crl_lightning.workflows.hardware import can_compile

ADJUST = [TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue]
EVERYTHING = ViewsConfig(jitter_strength=1.0, blur=0.5, crop_scale=(0.08, 1.0))


def random_images(count, height, width):
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (count, height, width, 3), dtype=torch.uint8, generator=generator)
    images[:, :3] = images[:, :3, :, :1]  # greys, whose hue is undefined
    images[:, 3:6] = images[:, 3:6] // 128 * 255  # pure colours, whose channels tie
    return images, torch.tensor([[height, width]] * count)


def draw(config, count, height, width):
    views = StandardViews(config, 32)
    return views.draw(torch.arange(count), torch.tensor([[height, width]] * count).float())


@given(st.integers(8, 70), st.integers(8, 70), st.sampled_from([8, 21, 40]), st.integers(0, 999))
def test_views_equal_torchvisions_given_the_same_parameters(height, width, size, seed):
    images, sizes = random_images(6, height, width)
    keys = torch.arange(12).view(2, 6) + 12 * seed
    views = StandardViews(EVERYTHING, size)
    drawn = views.draw(derive_keys(keys.flatten(), 2)[:, 0], sizes.repeat(2, 1).float())
    for i, view in enumerate(views(images, sizes, keys)):
        expected = images[i % 6].permute(2, 0, 1) / 255
        expected = TF.resized_crop(expected, *drawn.boxes[i].long().tolist(), [size, size])
        expected = TF.horizontal_flip(expected) if drawn.flip[i] else expected
        factors = [*drawn.factors[i].tolist(), float(drawn.hue[i])]
        for operation in drawn.order[i]:
            expected = ADJUST[operation](expected, factors[operation])
        expected = TF.rgb_to_grayscale(expected, 3) if drawn.grey[i] else expected
        expected = TF.gaussian_blur(expected, 2 * max(1, size // 20) + 1, float(drawn.sigma[i]))
        torch.testing.assert_close(view, expected, rtol=0, atol=2e-4)


def test_every_order_of_the_jitter_equals_torchvisions():
    orders = torch.tensor(list(itertools.permutations(range(4))))
    image = random_images(1, 12, 12)[0][0].permute(2, 0, 1) / 255
    factors = [1.7, 1.5, 1.6, -0.31]
    plan = color.plan_jitter(torch.tensor([factors[:3]] * 24), orders)
    planes = image[:, None].expand(-1, 24, -1, -1).unbind()
    results = torch.stack(color.jitter(planes, plan, torch.full((24,), factors[3])), dim=1)
    for order, result in zip(orders, results, strict=True):
        expected = image
        for operation in order:
            expected = ADJUST[operation](expected, factors[operation])
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-5)


def test_the_warp_equals_torchvisions():
    image = random_images(1, 20, 20)[0].permute(0, 3, 1, 2) / 255
    result = geometry.affine(
        image, torch.tensor([25.0]), torch.tensor([[0.1, -0.15]]), torch.tensor([1.2])
    )
    expected = TF.affine(image, 25.0, [2, -3], 1.2, [0, 0], v2.InterpolationMode.BILINEAR)
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("height", "width"), [(32, 32), (300, 500), (40, 900)])
def test_crops_are_distributed_as_torchvisions(height, width):
    torch.manual_seed(0)
    image = torch.empty(1, height, width)
    sampler = v2.RandomResizedCrop(32, scale=(0.08, 1.0))
    expected = torch.tensor([list(sampler.make_params([image]).values()) for _ in range(2000)])
    boxes = draw(EVERYTHING, 2000, height, width).boxes
    assert (boxes[:, :2] + boxes[:, 2:] <= torch.tensor([height, width])).all()
    for column in range(4):
        assert stats.ks_2samp(boxes[:, column], expected[:, column]).pvalue > 0.001


def test_colour_is_distributed_as_torchvisions():
    torch.manual_seed(0)
    reference = [v2.ColorJitter(0.8, 0.8, 0.8, 0.2).make_params([]) for _ in range(2000)]
    drawn = draw(EVERYTHING, 20_000, 32, 32)
    jittered = drawn.hue != 0
    ours = torch.cat([drawn.factors, drawn.hue[:, None]], dim=1)[jittered]
    for column, name in enumerate(["brightness", "contrast", "saturation", "hue"]):
        expected = [parameters[f"{name}_factor"] for parameters in reference]
        assert stats.ks_2samp(ours[:, column], expected).pvalue > 0.001
    _, order_counts = drawn.order.unique(dim=0, return_counts=True)
    assert len(order_counts) == 24
    assert stats.chisquare(order_counts).pvalue > 0.001
    decisions = torch.stack([drawn.flip, jittered, drawn.grey, drawn.sigma >= 0.1]).float()
    assert decisions.mean(dim=1).tolist() == pytest.approx([0.5, 0.8, 0.2, 0.5], abs=0.012)
    assert (decisions.corrcoef() - torch.eye(4)).abs().max() < 0.03


def test_a_squeezed_image_gives_the_crop_of_the_original():
    ramp = torch.linspace(0, 255, 120).view(1, 1, 120, 1).expand(1, 40, 120, 3).byte()
    squeezed = TF.resize(ramp.permute(0, 3, 1, 2), [64, 64]).permute(0, 2, 3, 1)
    views = StandardViews(ViewsConfig(jitter=0), 16)
    sizes, keys = torch.tensor([[40, 120]]), torch.arange(20).view(20, 1)
    torch.testing.assert_close(
        views(squeezed, sizes, keys), views(ramp, sizes, keys), rtol=0, atol=0.01
    )


def test_gamma_and_noise():
    grey = torch.full((1, 32, 32, 3), 153, dtype=torch.uint8)
    config = ViewsConfig(jitter=0, gamma=(2.0, 2.0), noise=0.05)
    views = StandardViews(config, 32)(grey, torch.tensor([[32, 32]]), torch.arange(20).view(20, 1))
    assert float(views.mean()) == pytest.approx(0.36, abs=0.002)
    assert float(views.std()) == pytest.approx(0.05, abs=0.002)


def test_keys_follow_splitmix64():
    # The reference generator's first outputs for the seed 1234567.
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423 - 2**64]
    assert derive_keys(torch.tensor(1234567), 3).tolist() == expected
    assert stats.kstest(normal(torch.arange(100), 100).flatten(), "norm").pvalue > 0.001


def test_compiled_views_equal_eager_ones():
    if not can_compile("cpu"):
        pytest.skip("torch.compile does not work here")
    arguments = (*random_images(8, 32, 32), torch.arange(16).view(2, 8))
    views = StandardViews(EVERYTHING, 32)
    expected = views(*arguments)
    views.compile()
    torch.testing.assert_close(views(*arguments), expected, rtol=0, atol=1e-4)
