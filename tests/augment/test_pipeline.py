import pickle

import numpy as np
import pytest
import torch

from crl_lightning.augment import ViewsConfig
from crl_lightning.augment.pipeline import UserPipeline, _albumentations
from crl_lightning.data import UnlabeledDataModule
from crl_lightning.errors import UserError
from tests.support import write_image

A = _albumentations()
IMAGE = np.random.default_rng(0).integers(256, size=(24, 24, 3), dtype=np.uint8)


def usual_pipeline():
    return A.Compose(
        [A.RandomResizedCrop((12, 12)), A.ColorJitter(p=1), A.Normalize(), A.ToTensorV2()]
    )


def test_workers_and_epochs_never_repeat_a_view(tmp_path):
    for index in range(8):
        write_image(tmp_path / f"{index}.png", seed=0)  # eight copies of one picture

    def views(workers, seed=0):
        config = ViewsConfig(albumentations=usual_pipeline())
        data = UnlabeledDataModule(
            tmp_path, image_size=12, batch_size=2, views=config, workers=workers, seed=seed
        )
        loader, batches = data.train_dataloader(), []
        for epoch in range(2):
            loader.sampler.set_epoch(epoch)
            batches += [batch.images for batch in loader]
        return torch.cat(batches)

    with_workers = views(workers=2)
    assert with_workers.dtype == torch.uint8
    assert len(with_workers.unique(dim=0)) == len(with_workers) == 32
    assert torch.equal(with_workers, views(workers=0))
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
