import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from crl_lightning.augment import ViewsConfig
from crl_lightning.augment.pipeline import UserPipeline, _albumentations, user_transform
from crl_lightning.data import UnlabeledDataModule
from crl_lightning.errors import UserError
from tests.support import write_image

A = _albumentations()
NORMALIZE = v1.Normalize([0.5] * 3, [0.5] * 3)
IMAGE = np.random.default_rng(0).integers(256, size=(24, 24, 3), dtype=np.uint8)


def usual_pipeline():
    return A.Compose(
        [A.RandomResizedCrop((12, 12)), A.ColorJitter(p=1), A.Normalize(), A.ToTensorV2()]
    )


def steps(library):
    return [library.RandomResizedCrop(12), library.ColorJitter(0.5, 0.5, 0.5)]


def turn_and_darken(image):
    """Draw from NumPy's and Python's generators, as hand-written transforms do."""
    gain = np.random.rand()
    return image.rotate(360 * random.random()).point(lambda x: x * gain)


@pytest.mark.parametrize(
    "options",
    [{"views": ViewsConfig(albumentations=usual_pipeline())}, {"transform": v2.Compose(steps(v2))}],
    ids=["albumentations", "torchvision"],
)
def test_workers_and_epochs_never_repeat_a_view(tmp_path, options):
    for index in range(8):
        write_image(tmp_path / f"{index}.png", seed=0)  # eight copies of one picture

    def views(workers, seed=0, first_epoch=0):
        data = UnlabeledDataModule(
            tmp_path, image_size=12, batch_size=2, workers=workers, seed=seed, **options
        )
        loader, batches = data.train_dataloader(), []
        for epoch in range(first_epoch, 2):
            loader.sampler.set_epoch(epoch)
            batches += [batch.inputs for batch in loader]
        return torch.cat(batches)

    with_workers = views(workers=2)
    assert with_workers.dtype == torch.uint8
    assert len(with_workers.unique(dim=0)) == len(with_workers) == 32
    assert torch.equal(with_workers, views(workers=0))
    assert torch.equal(with_workers[16:], views(workers=0, first_epoch=1))  # as after a resume
    assert not torch.equal(with_workers, views(workers=0, seed=1))


@pytest.mark.slow
def test_flip_and_grey_are_decided_independently():
    pipeline = UserPipeline(A.Compose([A.HorizontalFlip(p=0.5), A.ToGray(p=0.5)], seed=1))
    outcomes = np.array([pipeline(IMAGE, key) for key in range(800)])
    _, counts = np.unique(outcomes, axis=0, return_counts=True)
    assert counts.tolist() == pytest.approx([200] * 4, abs=45)


@pytest.mark.parametrize("form", ["yaml", "json"])
def test_a_saved_pipeline_gives_the_objects_views(tmp_path, form):
    A.save(usual_pipeline(), tmp_path / f"views.{form}", data_format=form)
    loaded = UserPipeline(tmp_path / f"views.{form}")
    expected = UserPipeline(usual_pipeline())(IMAGE, 5)
    for pipeline in (loaded, UserPipeline(loaded.as_dict()), pickle.loads(pickle.dumps(loaded))):
        np.testing.assert_array_equal(pipeline(IMAGE, 5), expected)
    assert loaded.output_size() == 12
    assert UserPipeline(A.HorizontalFlip()).output_size() is None


def test_a_file_that_is_no_pipeline_is_refused(tmp_path):
    (tmp_path / "views.yaml").write_text("epochs: 3")
    for name in ("views.yaml", "absent.yaml"):
        with pytest.raises(UserError, match="Cannot load"):
            UserPipeline(tmp_path / name)


@pytest.mark.parametrize(
    ("library", "ending"),
    [
        (v1, [v1.ToTensor(), NORMALIZE]),
        (v1, [v1.Compose([v1.PILToTensor(), v1.ConvertImageDtype(torch.float16)]), NORMALIZE]),
        (v2, [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.2])]),
        (v2, [v2.ToImage(), v2.ToDtype(torch.float32), v2.ToPureTensor()]),
        (v1, [v1.ToTensor(), lambda pixels: pixels]),
    ],
)
def test_a_final_conversion_leaves_the_views_as_they_are(library, ending):
    whole = library.Compose(steps(library) + ending)
    plain = user_transform(library.Compose(steps(library)))
    for key in (-(2**63), 0, 7):
        np.testing.assert_array_equal(user_transform(whole)(IMAGE, key), plain(IMAGE, key))
    assert len(whole.transforms) == 2 + len(ending)


@pytest.mark.parametrize("transform", [v1.Compose(steps(v1)), v2.RandomCrop(8), turn_and_darken])
def test_the_key_alone_decides_a_view_and_the_callers_draws_are_kept(transform):
    def draws(seed, between):
        for seed_with in (torch.manual_seed, np.random.seed, random.seed):
            seed_with(seed)
        return between(), (torch.rand(1).item(), np.random.rand(), random.random())

    view = user_transform(transform)
    first, after = draws(0, lambda: view(IMAGE, 3))
    assert after == draws(0, lambda: None)[1]
    np.testing.assert_array_equal(draws(1, lambda: view(IMAGE, 3))[0], first)
    assert not np.array_equal(view(IMAGE, 4), first)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (v1.Compose([v1.ToTensor(), NORMALIZE, v1.RandomErasing()]), "Remove Normalize"),
        (lambda image: NORMALIZE(v1.ToTensor()(image)), "Remove Normalize"),
        (v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32), v2.CenterCrop(8)]), "scale=True"),
        (lambda image: [image, image], "once for each view"),
        (lambda image: image.convert("HSV"), "grey or RGB"),
        (v1.RandomCrop(100), "fails on a PIL image"),
        (steps(v2), "Give a Compose"),
    ],
)
def test_a_transform_that_gives_no_plain_image_is_refused(transform, message):
    bright = np.full_like(IMAGE, 200)  # still within [0, 1] once it is normalised
    with pytest.raises(UserError, match=message):
        user_transform(transform)(bright, 0)


def test_the_data_module_takes_either_librarys_transform(tmp_path):
    for index in range(4):
        Image.fromarray(IMAGE + index).save(tmp_path / f"{index}.png")

    def views(**options):
        data = UnlabeledDataModule(tmp_path, image_size=24, batch_size=2, workers=0, **options)
        return data.on_after_batch_transfer(next(iter(data.train_dataloader())), 0).views

    mirrored = views(views=ViewsConfig(enabled=False)).flip(-1)
    for flip in (A.HorizontalFlip(p=1), v1.RandomHorizontalFlip(1), v2.RandomHorizontalFlip(1)):
        assert torch.equal(views(transform=flip), mirrored)
    assert views(transform=v2.Compose([v2.Grayscale(), v2.Resize(9)])).shape == mirrored.shape
    with pytest.raises(UserError, match="Give only one"):
        views(transform=flip, views=ViewsConfig(albumentations=usual_pipeline()))
