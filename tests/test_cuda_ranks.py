"""ResNet-18 on several GPUs, and what only the process that supervises them can show."""

import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
import pytorch_lightning as pl
import safetensors.torch
import torch
from torch._dynamo import utils as dynamo

import crl_lightning as crl
from crl_lightning.config.hardware import Hardware
from crl_lightning.data import UnlabeledDataModule
from crl_lightning.engine.trainer import make_trainer
from crl_lightning.methods import SimCLR
from crl_lightning.networks import build_encoder
from crl_lightning.networks.batchnorm import batch_norms
from tests.gpus import EMULATED, host_waits, needs_gpus
from tests.stopping import wait_until
from tests.support import checkpoint_of, on_ranks

pytestmark = needs_gpus(2)


@pytest.fixture
def eight_gpus(monkeypatch):
    """The processes that a test starts get eight, if they are emulated."""
    if not EMULATED and torch.cuda.device_count() < 8:
        pytest.skip("needs 8 GPUs")
    monkeypatch.setenv("FAKE_GPUS", "8")


def test_the_first_gradient_is_the_same_on_one_two_and_eight_gpus(
    eight_gpus, real_data, tmp_path, monkeypatch
):
    def gradient(devices):
        job = {"data": tmp_path / "photos", "encoder": "resnet18", "batch_size": 16, "max_steps": 1}
        job |= {"optimizer": {"name": "sgd", "weight_decay": 0}, "trainer.precision": "32-true"}
        job |= {"out": tmp_path / str(devices), "wandb.mode": "disabled", "monitor.enabled": False}
        with monkeypatch.context() as patch:  # the supervisor has counted its GPUs already
            patch.setattr(torch.cuda, "device_count", lambda: devices)
            (optimizer,) = checkpoint_of(crl.pretrain(devices=devices, **job))["optimizer_states"]
        return torch.cat(
            [each["momentum_buffer"].flatten() for each in optimizer["state"].values()]
        )

    (tmp_path / "photos").mkdir()
    for path in sorted(real_data("cifar10").glob("test/*/*"))[::500]:
        shutil.copy(path, tmp_path / "photos" / f"{path.parent.name}-{path.name}")
    expected = gradient(1)
    for devices in (2, 8):
        distance = (gradient(devices) - expected).norm() / expected.norm()
        # cuDNN chooses its algorithms by the size of the batch, so their rounding differs too.
        assert distance < (1e-4 if EMULATED else 0.05)


def compiled_step(photos, encoder):
    """The graph breaks, and the third step's waits and collectives."""

    class Third(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 2:
                self.stack = ExitStack()
                self.waits = self.stack.enter_context(host_waits())
                self.collectives = -group._get_sequence_number_for_group()
            elif trainer.global_step == 3:
                self.collectives += group._get_sequence_number_for_group()
                self.stack.close()

    group, third = torch.distributed.group.WORLD, Third()
    method = SimCLR(build_encoder(encoder, 16))
    method.compile_networks()
    trainer = make_trainer(Hardware("cuda", 2, 1, "bf16-mixed"), [third], max_steps=3)
    trainer.fit(method, UnlabeledDataModule(photos, image_size=16, batch_size=16))
    graphs = dynamo.counters["stats"]["unique_graphs"], dict(dynamo.counters["graph_break"])
    return graphs, third.waits, third.collectives, len(batch_norms(method))


@pytest.mark.parametrize(("encoder", "norms"), [("resnet18", 21), ("small_cnn", 6)])
def test_synchronised_batchnorm_compiles_whole_with_two_collectives_a_layer(
    photos, monkeypatch, encoder, norms
):
    if encoder == "small_cnn":  # by real Inductor and Triton, which take minutes for ResNet-18
        monkeypatch.setenv("FAKE_GPU_GARBAGE", "1")
    for graphs, waits, collectives, layers in on_ranks(
        lambda: compiled_step(photos, encoder), 2, "cuda"
    ):
        assert (graphs, waits, layers) == ((1, {}), [], norms)
        # The others carry the embeddings, their gradient, DDP's buffers and its buckets.
        assert 2 * layers < collectives <= 2 * layers + 8


SUPERVISOR = """
import sys, torch
from crl_lightning import cli
status = cli.main()
print("CUDA is initialised:", torch.cuda.is_initialized())
sys.exit(status)
"""


def test_the_main_job_on_eight_gpus_is_stopped_resumed_scored_and_exported(
    eight_gpus, real_data, tmp_path
):
    for number, path in enumerate(sorted(real_data("cifar10").glob("test/*/*"))[::5]):
        folder = tmp_path / "cifar10" / ("train" if number % 5 else "test") / path.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)
    out = tmp_path / "run"
    flags = "pretrain --data cifar10 --encoder resnet18 --devices 8 --out run --max_steps 4"
    flags += " --trainer.compile --monitor.enabled false --trainer.progress false"
    flags += " --image_size 16" * EMULATED  # a quarter of the work
    command = [sys.executable, "-c", SUPERVISOR, *flags.split()]
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    with subprocess.Popen(command, **options) as process:
        try:
            wait_until(lambda: (out / "metrics.csv").exists() or process.poll() is not None, 900)
            process.send_signal(signal.SIGTERM)
            output, errors = process.communicate(timeout=600)
        finally:
            process.kill()
    assert process.returncode == 143, errors
    assert "4 steps of 256" in output
    assert "8 x cuda, bf16-mixed, compiled" in output or not EMULATED
    step = crl.Run(out).state.step
    assert f"saved at step {step} of 4" in output
    assert step < 4

    resumed = subprocess.run(
        [*command, *["--trainer.compile=false"] * EMULATED], timeout=1200, **options
    )
    assert resumed.returncode == 0, resumed.stderr
    assert f"resuming from step {step}" in resumed.stdout
    assert resumed.stdout.endswith("CUDA is initialised: False\n")
    assert (errors, resumed.stderr) == ("", "")
    summary = crl.Run(out).summary
    assert (summary["step"], summary["data/reported"]) == (4, 400)
    assert min(summary["probe/top1"], summary["untrained/probe/top1"]) > 0.2  # twice chance

    weights = safetensors.torch.load_file(crl.export(out, out=tmp_path / "encoder.safetensors"))
    assert int(weights["bn1.num_batches_tracked"]) == 4
