"""The batched views against torchvision's, for values and for distributions."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as TF

from crl_lightning.augment import StandardViews, ViewsConfig, color, geometry
from crl_lightning.augment.randomness import derive_keys, normal
from crl_lightning.engine.trainer import can_compile

ADJUST = [TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue]
EVERYTHING = ViewsConfig(jitter_strength=1.0, blur=0.5, crop_scale=(0.08, 1.0))


def random_images(count, height, width):
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (count, height, width, 3), dtype=torch.uint8, generator=generator)
    images[:, :3] = images[:, :3, :, :1]  # greys, whose hue is undefined
    images[:, 3:6] = images[:, 3:6] // 128 * 255  # pure colours, whose channels tie
    return images


@given(
    st.integers(8, 70), st.integers(8, 70), st.sampled_from([8, 21, 40, 224]), st.integers(0, 999)
)
def test_views_equal_torchvisions_given_the_same_parameters(height, width, size, seed):
    images, keys = random_images(6, height, width), torch.arange(12).view(2, 6) + 12 * seed
    views = StandardViews(replace(EVERYTHING, quarter_turns=seed % 2 == 1), size)
    drawn = views.draw(keys.flatten())
    boxes = views.boxes(keys, torch.tensor([[height, width]] * 6)).flatten(0, 1)
    for i, view in enumerate(views(images, keys)):
        expected = images[i % 6].permute(2, 0, 1) / 255
        expected = TF.resized_crop(expected, *boxes[i].long().tolist(), [size, size])
        expected = TF.horizontal_flip(expected) if drawn.flip[i] else expected
        expected = TF.rotate(expected, 90 * int(drawn.quarters[i]))
        factors = [*drawn.factors[i].tolist(), float(drawn.hue[i])]
        for operation in drawn.order[i]:
            expected = ADJUST[operation](expected, factors[operation])
        expected = TF.rgb_to_grayscale(expected, 3) if drawn.grey[i] else expected
        expected = TF.gaussian_blur(expected, 2 * max(1, size // 20) + 1, float(drawn.sigma[i]))
        torch.testing.assert_close(view, expected, rtol=0, atol=2e-4)


def test_every_order_of_the_jitter_equals_torchvisions():
    orders = torch.tensor(list(itertools.permutations(range(4))))
    image = random_images(1, 12, 12)[0].permute(2, 0, 1) / 255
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
    image = random_images(1, 20, 20).permute(0, 3, 1, 2) / 255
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
    keys, sizes = torch.arange(2000)[None], torch.tensor([[height, width]] * 2000)
    boxes = StandardViews(EVERYTHING, 32).boxes(keys, sizes)[0]
    assert (boxes[:, :2] + boxes[:, 2:] <= torch.tensor([height, width])).all()
    for column in range(4):
        assert stats.ks_2samp(boxes[:, column], expected[:, column]).pvalue > 0.001


def test_colour_is_distributed_as_torchvisions():
    torch.manual_seed(0)
    reference = [v2.ColorJitter(0.8, 0.8, 0.8, 0.2).make_params([]) for _ in range(2000)]
    drawn = StandardViews(EVERYTHING, 32).draw(torch.arange(20_000))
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


@pytest.mark.parametrize("preset", ["overhead", "microscope"])
def test_from_above_all_eight_orientations_are_as_likely_and_colour_barely_changes(preset):
    drawn = StandardViews(ViewsConfig(preset=preset), 224).draw(torch.arange(8000))
    counts = (2 * drawn.quarters + drawn.flip).bincount()
    assert len(counts) == 8
    assert stats.chisquare(counts).pvalue > 0.001
    assert not drawn.grey.any()
    assert 0.04 < drawn.hue.abs().max() <= 0.05


def test_grey_images_stay_grey_and_settings_override_a_preset():
    images = random_images(8, 32, 32)[..., :1].expand(-1, -1, -1, 3)
    views = StandardViews(ViewsConfig(preset="grey", flip=0.0), 32)
    made, drawn = views(images, torch.arange(16).view(2, 8)), views.draw(torch.arange(100))
    assert (made.amax(dim=1) - made.amin(dim=1)).max() < 1e-5
    assert not drawn.flip.any()
    assert drawn.gamma.std() > 0.1


def test_gamma_and_noise():
    grey = torch.full((1, 32, 32, 3), 153, dtype=torch.uint8)
    config = ViewsConfig(jitter=0, gamma=(2.0, 2.0), noise=0.05)
    views = StandardViews(config, 32)(grey, torch.arange(20).view(20, 1))
    assert float(views.mean()) == pytest.approx(0.36, abs=0.002)
    assert float(views.std()) == pytest.approx(0.05, abs=0.002)


def test_keys_follow_splitmix64():
    # The reference generator's first outputs for the seed 1234567.
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423 - 2**64]
    assert derive_keys(torch.tensor(1234567), 3).tolist() == expected
    assert stats.kstest(normal(torch.arange(100), 100).flatten(), "norm").pvalue > 0.001


@pytest.mark.slow
def test_compiled_views_equal_eager_ones():
    if not can_compile("cpu"):
        pytest.skip("torch.compile does not work here")
    arguments = (random_images(8, 32, 32), torch.arange(16).view(2, 8))
    views = StandardViews(EVERYTHING, 32)
    expected = views(*arguments)
    views.compile()
    torch.testing.assert_close(views(*arguments), expected, rtol=0, atol=1e-4)
