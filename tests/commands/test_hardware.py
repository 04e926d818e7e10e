"""What is chosen for each kind and number of devices."""

import re
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import crl_lightning as crl
from crl_lightning.callbacks.evaluating import evaluation_interval
from crl_lightning.config.hardware import Hardware
from crl_lightning.config.schema import TrainerConfig
from crl_lightning.data.sampling.batch_size import check_batch_size, default_batch_size
from crl_lightning.engine.launch import running_on
from tests.support import QUICK, TinyNet, write_classes


@pytest.mark.parametrize(
    ("major", "precision"), [(6, "32-true"), (7, "16-mixed"), (9, "bf16-mixed")]
)
def test_the_precision_is_the_fastest_that_the_gpu_has(monkeypatch, major, precision):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 5))
    assert Hardware.choose(None, TrainerConfig()).precision == precision


@pytest.mark.parametrize(
    ("accelerator", "chosen", "threads"), [("cuda", False, 4), ("cuda", True, 6), ("cpu", False, 6)]
)
def test_a_gpu_job_takes_few_threads_and_gives_them_back(
    monkeypatch, request, accelerator, chosen, threads
):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "6")
    if not chosen:
        monkeypatch.delenv("OMP_NUM_THREADS")
    torch.set_num_threads(6)
    with running_on(1, TrainerConfig(accelerator=accelerator, precision="32-true")):
        assert torch.get_num_threads() == threads
    assert torch.get_num_threads() == 6


def test_apples_gpu_is_chosen_for_one_process(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.mps, "is_available", lambda: True)
        assert Hardware.choose(None, TrainerConfig()) == Hardware("mps", 1, 1, "32-true")
        assert Hardware.choose(2, TrainerConfig()).accelerator == "cpu"
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(crl.UserError, match="0 found"):
        Hardware.choose(None, TrainerConfig("mps"))


@pytest.mark.parametrize(
    ("images", "gpus", "batch"),
    [
        (50_000, 1, 256),
        (50_000, 3, 768),
        (50_000, 8, 2048),
        (1600, 8, 256),
        (10**6, 64, 4096),
        (10**6, 256, 8192),
    ],
)
def test_the_default_batch_keeps_each_gpu_busy_as_far_as_the_data_allows(images, gpus, batch):
    assert default_batch_size(images, gpus, accelerator="cuda") == batch


@given(st.integers(2, 60), st.integers(1, 9), st.integers(2, 80), st.sampled_from(["cpu", "cuda"]))
def test_following_the_advice_on_a_batch_ends_the_refusals(images, ranks, size, accelerator):
    def advice(size, ranks):
        try:
            return check_batch_size(size, images, ranks, "images", "--batch_size")
        except crl.UserError as error:
            flag, value = re.search(r"Use --(\w+) (\d+)", str(error)).groups()
            return flag, int(value)

    if images < 2 * ranks:
        flag, ranks = advice(size, ranks)
        assert flag == "devices"
    assert advice(default_batch_size(images, ranks, accelerator=accelerator), ranks) is None
    if advised := advice(size, ranks):
        assert advice(advised[1], ranks) is None


@pytest.mark.parametrize(("images", "devices"), [(3, 2), (4, 3), (5, 3)])
def test_too_few_images_for_the_processes_are_refused(tmp_path, images, devices):
    data = write_classes(tmp_path / "data", {".": images})
    with pytest.raises(crl.UserError, match=f"too few for {devices} .* --devices {images // 2} or"):
        crl.pretrain(data=data, out=tmp_path / "run", devices=devices, **QUICK)


@pytest.mark.parametrize("batch_size", [None, 4, 6])
def test_four_labels_on_three_processes_are_sent_to_fewer_devices(photos, tmp_path, batch_size):
    data = write_classes(tmp_path / "data", {"a": 20, "b": 20})
    settings = {"data": data, "label_fraction": 0.125, "batch_size": batch_size, **QUICK}
    with pytest.raises(crl.UserError, match=r"^4 training images .* Use --devices 2 or fewer"):
        crl.finetune(encoder="small_cnn", out=tmp_path / "run", devices=3, **settings)


def test_checks_come_as_rarely_in_time_on_faster_hardware():
    images, pixels = 3000, 32**2
    cpu, one, eight = (  # each GPU has the batch of the CPU
        evaluation_interval(images * pixels, images, max(1, gpus) * 512 * pixels, gpus)
        for gpus in (0, 1, 8)
    )
    assert one > 10 * cpu
    assert eight == pytest.approx(one, rel=0.05)


def test_embeddings_are_made_without_tf32_which_is_then_given_back(photos, tmp_path, brisk):
    class Spy(TinyNet):
        def forward(self, images):
            seen.append((backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision))
            return super().forward(images)

    seen, backends = [], torch.backends
    run = crl.pretrain(data=photos, encoder=Spy(), out=tmp_path / "a", epochs=0, **QUICK)
    crl.embed(run, data=photos, encoder=Spy(), out=tmp_path / "e.npz", trainer=QUICK["trainer"])
    assert seen[0][0] == "tf32"
    assert "tf32" not in seen[-1]
    assert backends.cudnn.allow_tf32
    assert backends.cuda.matmul.fp32_precision == seen[0][1]
