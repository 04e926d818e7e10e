"""Teachers and their students on GPUs, real or emulated."""

import pytest
import torch

import crl_lightning as crl
from tests.gpus import needs_gpus, waits_between
from tests.support import QUICK, briskly, write_classes

pytestmark = [*needs_gpus(1), pytest.mark.usefixtures("brisk")]
SMALL = {"encoder": "small_cnn", "image_size": 16, "batch_size": 16, "max_steps": 6}
SMALL["optimizer"] = {"name": "sgd", "lr": 0.01}


def on(accelerator, devices=1, precision="32-true"):
    trainer = QUICK["trainer"] | {"accelerator": accelerator, "precision": precision}
    return QUICK | {"devices": devices, "trainer": trainer}


@pytest.fixture(scope="module")
def teacher(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    with briskly():
        run = crl.pretrain(data=photos, out=folder / "run", **SMALL, **on("cpu"))
        return crl.probe(run, out=folder / "probe", label_curve=False, **on("cpu"))


@pytest.fixture(params=["cached", "live", "classifier"])
def teach(request, teacher, photos, tmp_path):
    def teach(name, **settings):
        settings |= SMALL | {"data": photos, "out": tmp_path / name}
        if request.param == "classifier":
            more = write_classes(tmp_path / f"{name}-more", {"x": 30, "y": 30}, seed=3)
            return crl.finetune(unlabeled=more, teacher=teacher, **settings)
        method = {"name": "distill", "teacher": teacher, "live": request.param == "live"}
        return crl.pretrain(method=method, **settings)

    return teach


def test_the_host_never_waits_for_a_teacher(teach):
    watcher, waits = waits_between(2, 4)
    run = teach("a", callbacks=[watcher], **on("cuda", precision="bf16-mixed"))
    assert waits == [[]]
    assert any(name.startswith("teacher/") for name in run.summary)


def test_all_gpus_train_the_student_that_a_cpu_does(teach):
    expected = teach("cpu", **on("cpu"))
    found = teach("cuda", **on("cuda", min(2, torch.cuda.device_count())))
    torch.testing.assert_close(found.state.weights, expected.state.weights, rtol=2e-2, atol=5e-3)
