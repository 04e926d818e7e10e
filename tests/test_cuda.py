"""What only a GPU can show. These skip without one."""

import numpy as np
import pytest
import torch
from pytorch_lightning.utilities import move_data_to_device

import crl_lightning as crl
from crl_lightning.augment import StandardViews, ViewsConfig
from crl_lightning.data import UnlabeledDataModule
from tests.support import write_classes

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
OFF = {"wandb.mode": "disabled"}


def test_views_on_the_gpu_equal_those_on_the_cpu():
    images = torch.randint(
        256, (16, 40, 40, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    arguments = images, torch.arange(32).view(2, 16)
    views = StandardViews(ViewsConfig(blur=0.5, rotation=10, noise=0.1, quarter_turns=True), 32)
    on_gpu = views(*(argument.cuda() for argument in arguments))
    torch.testing.assert_close(on_gpu.cpu(), views(*arguments), rtol=0, atol=1e-3)


@pytest.mark.parametrize(("size", "workers"), [((32, 32), False), ((150, 200), True)])
def test_small_images_live_on_the_gpu_and_large_ones_are_cropped_by_workers(
    tmp_path, size, workers
):
    data = UnlabeledDataModule(write_classes(tmp_path, {".": 8}, size=size), image_size=32)
    data.setup("fit")
    rows, keys, feed = np.arange(8)[None], np.arange(16).reshape(2, 8), data.feed
    expected = feed.on_device(feed.load(rows, keys, None))
    feed.keep_on(torch.device("cuda"), rows[0])
    batch = feed.load(rows, keys, None)
    assert bool(len(batch.images)) == bool(data.worker_count("cuda", 1)) == workers
    views = feed.on_device(move_data_to_device(batch, "cuda"))
    assert views.is_cuda
    torch.testing.assert_close(views.cpu(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("method", "compiled"), [("simclr", True), ("latent_class", False)])
def test_the_main_job_on_one_gpu(photos, tmp_path, method, compiled):
    settings = {"method": method, "epochs": 5, "devices": 1, "trainer.compile": compiled}
    run = crl.pretrain(data=photos, out=tmp_path / "a", **settings, **OFF)
    assert run.checkpoint["config"]["encoder"] == "resnet18"
    assert crl.probe(run, out=tmp_path / "b", devices=1, **OFF).summary["probe/top1"] > 0.8
    diagnosis = crl.diagnose(run, out=tmp_path / "c", devices=1).summary
    assert diagnosis["bound/L_mu"] == pytest.approx(run.summary["bound/L_mu"], abs=0.01)
    assert crl.embed(run, data=photos, out=tmp_path / "e.npz", devices=1).exists()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_with_synchronised_batchnorm_train_what_one_does(photos, tmp_path):
    settings = {
        "encoder": "small_cnn",
        "max_steps": 3,
        "optimizer.name": "sgd",
        "trainer.precision": "32-true",
    }
    one, two = (
        crl.pretrain(data=photos, out=tmp_path / str(n), devices=n, **settings, **OFF).encoder()
        for n in (1, 2)
    )
    torch.testing.assert_close(two.state_dict(), one.state_dict(), rtol=1e-2, atol=1e-3)
