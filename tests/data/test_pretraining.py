import itertools
import multiprocessing
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as TF

from crl_lightning.augment import StandardViews, ViewsConfig
from crl_lightning.data import LatentClassDataModule, UnlabeledDataModule
from crl_lightning.data.indexing.data_index import open_index
from crl_lightning.data.modules.labeled import scoring_loader
from crl_lightning.data.sampling.batch_size import default_batch_size
from crl_lightning.data.sampling.image_loaders import CropLoader, build_image_loader
from crl_lightning.errors import UserError
from crl_lightning.networks import ImageSpec
from tests.stopping import wait_until
from tests.support import write_classes, write_image


def epoch_of_views(data, epoch=0):
    data.setup("fit")
    loader = data.train_dataloader()
    loader.sampler.set_epoch(epoch)
    batches = list(loader)
    assert {batch.inputs.dtype for batch in batches} == {torch.uint8}
    return torch.stack([data.on_after_batch_transfer(batch, 0).views for batch in batches])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [UnlabeledDataModule, LatentClassDataModule])
def test_views_depend_on_the_seed_and_epoch_but_not_on_workers_or_caching(tmp_path, kind):
    write_classes(tmp_path, {"a": 10}, size=(70, 90))
    write_classes(tmp_path, {"b": 10}, seed=1, size=(100, 40))

    def views(epoch=0, **options):
        return epoch_of_views(
            kind(tmp_path, image_size=16, batch_size=4, views=ViewsConfig(jitter=1), **options),
            epoch,
        )

    expected = views(workers=0)
    assert expected.shape[1:] == (2, 4, 3, 16, 16)
    assert torch.equal(views(workers=2, preload=False), expected)
    for other in (views(seed=1), views(epoch=1)):
        assert len(torch.cat([expected, other]).flatten(0, 2).unique(dim=0)) == 16 * len(expected)


@pytest.mark.parametrize(
    ("images", "batch_size", "shape"), [(9, 4, (2, 2, 4)), (5, None, (1, 2, 5))]
)
def test_batches_are_always_whole(tmp_path, images, batch_size, shape):
    data = UnlabeledDataModule(
        write_classes(tmp_path, {".": images}), image_size=8, batch_size=batch_size
    )
    assert epoch_of_views(data).shape[:3] == shape


def test_too_few_images_are_a_clear_error(tmp_path):
    with pytest.raises(UserError, match="leaves 1 image"):
        UnlabeledDataModule(write_classes(tmp_path, {".": 1}), image_size=8)
    with pytest.raises(UserError, match="larger than the 5 training images"):
        UnlabeledDataModule(write_classes(tmp_path, {".": 5}), image_size=8, batch_size=6)


@pytest.mark.parametrize(
    ("images", "ranks", "expected"), [(50_000, 1, 256), (50_000, 3, 255), (360, 2, 64), (7, 2, 6)]
)
def test_the_default_batch_fits_the_data_and_the_ranks(images, ranks, expected):
    assert default_batch_size(images, ranks) == expected


def test_without_augmentation_a_view_is_the_central_square(tmp_path):
    for name in ("a.png", "b.png"):
        path = write_image(tmp_path / name, 0, size=(48, 96))
    with Image.open(path) as image:
        expected = TF.to_image(np.array(TF.center_crop(TF.resize(image, 12), 12))) / 255
    views = epoch_of_views(
        UnlabeledDataModule(tmp_path, image_size=12, views=ViewsConfig(enabled=False))
    )
    torch.testing.assert_close(views, expected.expand_as(views), rtol=0, atol=1.01 / 255)


@pytest.mark.slow
@pytest.mark.parametrize("size", [(40, 50), (150, 130), (500, 700)])
def test_crops_on_the_host_equal_those_on_the_device(tmp_path, size):
    write_classes(tmp_path, {".": 4}, size=size)
    images, keys = open_index(tmp_path).images, np.arange(24).reshape(6, 4)
    views = StandardViews(ViewsConfig(source_size=1000, quarter_turns=True, blur=0.5), 160)
    view_loader = CropLoader(images, views)
    made = view_loader.on_device(view_loader.load(np.arange(4)[None], keys, None))
    whole = torch.from_numpy(np.stack([images.open(row) for row in range(4)]))
    expected = views(whole, torch.from_numpy(keys))
    assert (made - expected).abs().mean() < 0.5 / 255  # crops travel as whole numbers
    assert (made - expected).abs().max() < 12 / 255  # which the colour jitter can magnify


def test_reduced_photos_keep_the_pixels_that_the_smallest_crop_needs(real_data):
    images = open_index(real_data("formats") / "exif_orientation").images
    plain, keys = ViewsConfig(jitter=0, grayscale=0, blur=0), np.arange(36).reshape(4, 9)

    def views(**options):
        view_loader = build_image_loader(
            images, replace(plain, crop_scale=(0.08, 0.08), **options), 96
        )
        return view_loader.on_device(
            view_loader.load(np.arange(9)[None], keys, None)
        ), view_loader.store.sizes

    def detail(made):
        return float(made.diff(dim=3).abs().mean())

    (kept, sizes), full, low = views(), views(source_size=9999)[0], views(source_size=96)[0]
    assert (0.08 * sizes.prod(axis=1) >= 96**2).all()
    assert (sizes < images.sizes / 4).all()
    assert detail(kept) > 0.75 * detail(full) > 1.5 * detail(low)


def test_workers_that_shared_memory_cannot_serve_are_not_started(tmp_path, monkeypatch, caplog):
    write_classes(tmp_path, {".": 16}, size=(150, 150))
    data = UnlabeledDataModule(tmp_path, image_size=128, batch_size=16, workers=4)
    assert data.train_dataloader().num_workers == 4
    for free, workers in ((10e6, 2), (3e6, 0)):  # a batch is 1.6 MB
        usage = shutil.disk_usage("/")._replace(free=int(free))
        monkeypatch.setattr(shutil, "disk_usage", lambda _, usage=usage: usage)
        assert data.train_dataloader().num_workers == workers
        scoring = scoring_loader(
            data.corpus.data, np.arange(16), ImageSpec(128), "cpu", 32, workers=4
        )
        assert scoring.num_workers == workers
    assert "need 15.7 MB of shared memory, and /dev/shm has 10 MB free" in caplog.text


def private_bytes(process):
    lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's accounts of memory")
def test_a_workers_own_memory_stays_flat_over_a_million_rows(tmp_path):
    write_classes(tmp_path, {"0": 1000}, size=(2, 2))
    for link in range(1, 1000):
        (tmp_path / str(link)).symlink_to("0")
    rows = (f"{link}/{index:03}.png\n" for link in range(1000) for index in range(1000))
    (tmp_path / "all.csv").write_text("path\n" + "".join(rows))
    data = UnlabeledDataModule(tmp_path / "all.csv", image_size=4, workers=1, preload=False)
    assert len(data.sampler.rows) == 10**6
    before = set(multiprocessing.active_children())
    batches = iter(data.train_dataloader())
    (worker,) = set(multiprocessing.active_children()) - before
    sizes = [private_bytes(worker.pid) for _ in itertools.islice(batches, 80)]
    # A list of paths would by now have had 50 MB of its pages copied.
    assert sizes[-1] - sizes[5] < 8e6


def test_workers_run_ahead_into_the_next_epoch(photos, tmp_path):
    data = UnlabeledDataModule(photos, image_size=8, batch_size=36, workers=1)
    load = data.view_loader.load

    def noted(rows, keys, replacements):
        (tmp_path / str(keys[0, 0])).touch()
        return load(rows, keys, replacements)

    data.view_loader.load = noted
    loader = data.train_dataloader()
    first = [batch.keys for batch in loader]
    wait_until(lambda: len(list(tmp_path.iterdir())) > len(first), 20)
    assert all(torch.equal(batch.keys, keys) for batch, keys in zip(loader, first, strict=True))
