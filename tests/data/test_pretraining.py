import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as TF

from crl_lightning.augment import ViewsConfig
from crl_lightning.data import LatentClassDataModule, UnlabeledDataModule
from crl_lightning.data.pretraining import default_batch_size
from crl_lightning.errors import UserError
from tests.support import write_classes, write_image


def epoch_of_views(data, epoch=0):
    data.setup("fit")
    loader = data.train_dataloader()
    loader.sampler.set_epoch(epoch)
    batches = list(loader)
    assert {batch.images.dtype for batch in batches} == {torch.uint8}
    return torch.stack([data.on_after_batch_transfer(batch, 0) for batch in batches])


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
