"""What only a GPU can show. These skip without one."""

import gc

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import move_data_to_device
from sklearn.datasets import load_digits
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import get_manager
from torch.utils._python_dispatch import TorchDispatchMode

import crl_lightning as crl
from crl_lightning import devices
from crl_lightning.augment import StandardViews, ViewsConfig
from crl_lightning.callbacks import (
    LastCheckpoint,
    SaveOnSignal,
    SeedEachStep,
    TrainingLog,
    gradient_cache,
)
from crl_lightning.callbacks.compiling import Compile
from crl_lightning.config.hardware import Hardware
from crl_lightning.data import UnlabeledDataModule, load_corpus
from crl_lightning.devices import Later, Stopwatch
from crl_lightning.engine.trainer import make_trainer
from crl_lightning.evaluation import linear
from crl_lightning.evaluation.features import Features
from crl_lightning.evaluation.probing import fit_probe
from crl_lightning.losses import nt_xent
from crl_lightning.methods import SimCLR, trainable
from crl_lightning.networks import build_encoder
from crl_lightning.optim import OptimizerConfig
from tests.gpus import EMULATED, host_waits, needs_gpus
from tests.stopping import STOPPABLE, stopped_at
from tests.support import checkpoint_of, noise, read_metrics, tiny_encoder, write_classes

pytestmark = [*needs_gpus(1), pytest.mark.usefixtures("brisk")]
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
    rows, keys, view_loader = np.arange(8)[None], np.arange(16).reshape(2, 8), data.view_loader
    expected = view_loader.on_device(view_loader.load(rows, keys, None))
    view_loader.keep_on(torch.device("cuda"), rows[0])
    batch = view_loader.load(rows, keys, None)
    assert bool(len(batch.inputs)) == bool(data.worker_count("cuda", 1)) == workers
    views = view_loader.on_device(move_data_to_device(batch, "cuda"))
    assert views.is_cuda
    torch.testing.assert_close(views.cpu(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("method", "compiled"), [("simclr", True), ("latent_class", False)])
def test_the_main_job_on_one_gpu(photos, tmp_path, method, compiled):
    settings = {"method": method, "epochs": 5, "devices": 1, "trainer.compile": compiled}
    run = crl.pretrain(data=photos, out=tmp_path / "a", **settings, **OFF)
    assert checkpoint_of(run)["config"]["encoder"] == "resnet18"
    assert crl.probe(run, out=tmp_path / "b", devices=1, **OFF).summary["probe/top1"] > 0.8
    diagnosis = crl.diagnose(run, out=tmp_path / "c", devices=1).summary
    assert diagnosis["bound/L_mu"] == pytest.approx(run.summary["bound/L_mu"], abs=0.01)
    assert crl.embed(run, data=photos, out=tmp_path / "e.npz", devices=1).exists()


@pytest.mark.parametrize("method", ["autoencoder", "masked"])
@pytest.mark.parametrize("trainer", [{"compile": True}, {"chunk_size": 8}])
def test_reconstruction_and_regularisation_on_one_gpu(photos, tmp_path, method, trainer):
    settings = {"max_steps": 30, "devices": 1, "trainer": trainer, **OFF}
    small = {"encoder": "small_cnn"} if method == "autoencoder" else {"encoder_args.depth": 2}
    run = crl.pretrain(data=photos, method=method, out=tmp_path / "a", **small, **settings)
    assert run.summary["health/explained"] > run.summary["untrained/health/explained"]
    settings |= {"unlabeled": photos, "regularization.threshold": 10.0}
    assert crl.finetune(run, out=tmp_path / "b", **settings).summary["regularization/met"]


@pytest.mark.parametrize(
    ("method", "encoder"),
    [("quick_thoughts", "bag"), ("latent_class", "gru"), ("masked", "transformer")],
)
def test_text_on_one_gpu(articles, tmp_path, method, encoder):
    settings = {"max_steps": 10, "devices": 1, "trainer.chunk_size": 8, **OFF}
    run = crl.pretrain(
        data=articles, method=method, encoder=encoder, out=tmp_path / "a", **settings
    )
    tuned = crl.finetune(run, unlabeled=articles, out=tmp_path / "b", **settings)
    assert tuned.summary["frozen/top1"] > 0.8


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


def test_the_doctor_passes():
    checkup = crl.doctor()
    found = [finding for findings in checkup.findings.values() for finding in findings]
    assert [finding for finding in found if finding.passed is False] == []
    assert {"synchronised BatchNorm", "compiled"} <= {f.name for f in found if f.passed}


def test_a_tiled_loss_equals_the_cpus():
    embeddings = torch.randn(2, 6000, 32, generator=torch.Generator().manual_seed(0))
    gradients = [
        torch.autograd.grad(nt_xent(each, 0.1), each)[0].cpu()
        for each in (embeddings.cuda().requires_grad_(), embeddings.requires_grad_())
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-8)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_chunks_second_pass_draws_the_same_dropout(compiled):
    encoder = tiny_encoder(norm=False, dropout=0.5).cuda()
    if compiled:
        encoder.compile()
    images, slopes = torch.rand(32, 3, 8, 8, device="cuda"), torch.randn(32, 32, device="cuda")
    weight, encoder.chunk_size = encoder.backbone.convolution.bias, 8
    features = encoder(images)
    (gradient,) = torch.autograd.grad(features, weight, slopes)
    expected = (2 * slopes * (features != 0)).view(32, 8, 4).sum(dim=(0, 2))
    torch.testing.assert_close(gradient, expected, rtol=1e-3, atol=1e-3)


@pytest.fixture
def limit_memory():
    def limit(megabytes):
        gc.collect()
        torch.cuda.empty_cache()
        allowed = 1e6 * megabytes + torch.cuda.memory_reserved()
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


# By encoder: the image size, the batch and the megabytes. The emulator computes at a CPU's speed.
TOO_LARGE = {
    "resnet50": (72, 64, 900) if EMULATED else (224, 64, 2000),
    "small_cnn": (64, 256, 200) if EMULATED else (224, 1024, 2000),
    "timm:vit_tiny_patch16_224": (64, 128, 300) if EMULATED else (224, 128, 2000),
}


@pytest.mark.parametrize("encoder", TOO_LARGE)
def test_a_batch_too_large_for_the_gpu_finds_its_chunks(limit_memory, tmp_path, encoder):
    size, batch, megabytes = TOO_LARGE[encoder]
    settings = {"encoder": encoder, "image_size": size, "batch_size": batch, "max_steps": 2}
    data = tmp_path / "images.npy"
    np.save(data, noise(batch, 32, 32, 3))
    settings |= {"data": data, "devices": 1, "monitor.enabled": not EMULATED, **OFF}
    limit_memory(megabytes)
    run = crl.pretrain(out=tmp_path / "a", **settings)
    assert 8 < checkpoint_of(run)["config"]["trainer"]["chunk_size"] < 2 * batch
    with pytest.raises(crl.UserError, match="out of memory"):
        crl.pretrain(out=tmp_path / "b", **settings, trainer={"chunk_size": 2 * batch})


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_a_stopped_run_with_dropout_resumes_on_the_gpu(photos, tmp_path, monkeypatch, precision):
    settings = {**STOPPABLE, "data": photos, "devices": 1, "optimizer.clip_norm": 1.0}
    settings |= {"trainer": {"accelerator": "cuda", "precision": precision}}
    straight = crl.pretrain(out=tmp_path / "a", **settings)
    with stopped_at(monkeypatch, 6):
        crl.pretrain(out=tmp_path / "b", **settings)
    resumed = crl.pretrain(out=tmp_path / "b", devices=1)
    states = [run.state.weights for run in (straight, resumed)]
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)
    assert 0 < read_metrics(resumed)[-3]["train/grad_norm"] < 100


def test_the_scores_of_frozen_features_equal_the_cpus(tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.integers(20, size=12_000)
    values = rng.normal(size=(20, 64))[labels] + rng.normal(1, 3, (12_000, 64))
    np.savez(tmp_path / "e.npz", embeddings=values, labels=labels)
    cpu, gpu = (
        crl.probe(
            embeddings=tmp_path / "e.npz", out=tmp_path / kind, trainer={"accelerator": kind}, **OFF
        ).summary
        for kind in ("cpu", "cuda")
    )
    for name in ("probe/top1", "knn/top1", "mean/avg_5", "fewshot/5", "labels/10"):
        assert gpu[name] == pytest.approx(cpu[name], abs=3e-3)


@pytest.mark.parametrize("command", ["finetune", "probe"])
def test_training_on_labels_on_one_gpu(photos, tmp_path, command):
    settings = {"scratch": True} if command == "finetune" else {"protocol": "sgd"}
    settings |= {"encoder": "small_cnn", "data": photos, "max_steps": 60, "devices": 1, **OFF}
    assert getattr(crl, command)(out=tmp_path, **settings).summary[f"{command}/top1"] > 0.8


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "lars", "sgd"])
@pytest.mark.parametrize("size", [(32, 32), (150, 200)])
def test_the_host_waits_for_the_gpu_only_at_logged_steps(tmp_path, optimizer, size):
    class Strict(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            torch.cuda.set_sync_debug_mode("error" if 2 <= trainer.global_step < 9 else "default")

    source = write_classes(tmp_path / "data", {".": 48}, size=size)
    views = ViewsConfig(blur=0.5, noise=0.1, quarter_turns=True)
    data = UnlabeledDataModule(source, image_size=32, batch_size=16, views=views, workers=0)
    method = SimCLR(build_encoder("whitened_cnn", 32), OptimizerConfig(optimizer, clip_norm=1))
    last, log = LastCheckpoint(tmp_path / "last.ckpt", every_seconds=1e6), TrainingLog(10)
    callbacks = [SeedEachStep(), log, last, SaveOnSignal(last), Strict()]
    try:
        make_trainer(Hardware("cuda", 1, 1, "bf16-mixed"), callbacks, max_steps=10).fit(
            method, data
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 0 < log.last_loss < 4
    assert data.making_views.seconds > 0


@pytest.mark.skipif(EMULATED, reason="the emulator finishes all work at once, so it has no queue")
def test_a_late_value_and_a_stopwatch_do_not_wait_for_the_queue():
    evaluator, device = Stopwatch(), torch.device("cuda")
    for cycles in (1, 2 * 10**9):  # the first round loads the kernels; the second takes a second
        early = Later(torch.full((), 7, device=device))
        with evaluator.timing(device):
            torch.cuda._sleep(cycles)
        assert early.get() == 7
    assert not torch.cuda.current_stream().query()
    assert evaluator.seconds > 0.3


def test_cuda_graphs_train_what_eager_steps_do(photos, tmp_path, monkeypatch):
    def note_graphs(*_):
        managers.append(get_manager(0, create_if_none_exists=False))

    managers = []
    monkeypatch.setattr(Compile, "on_train_end", note_graphs)
    settings = {"data": photos, "encoder": "small_cnn", "max_steps": 12, "devices": 1, **OFF}
    settings |= {"optimizer": {"name": "sgd", "lr": 0.02}, "monitor.every_n_steps": 5}
    skipped = counters["inductor"]["cudagraph_skips"]
    eager, *graphed = (  # a second run in the process must not find the first one's graphs
        crl.pretrain(
            out=tmp_path / str(n), trainer={"compile": n > 0, "precision": "32-true"}, **settings
        )
        for n in range(3)
    )
    assert counters["inductor"]["cudagraph_skips"] == skipped
    assert None not in managers
    assert managers[0] is not managers[1]
    for run in graphed:
        states = [each.encoder().state_dict() for each in (eager, run)]
        torch.testing.assert_close(*states, rtol=2e-2, atol=5e-3)


def test_two_ranks_on_gpus_stop_together_one_step_after_a_signal(photos, tmp_path, monkeypatch):
    shared = Hardware("cuda", 2, 1, "bf16-mixed", shared_backend="gloo")
    monkeypatch.setattr(Hardware, "choose", lambda *_: shared)
    settings = {**STOPPABLE, "data": photos, "out": tmp_path, "optimizer.name": "muon"}
    with stopped_at(monkeypatch, 6, rank=1):
        crl.pretrain(**settings)
    assert crl.Run(tmp_path).state.step == 7
    assert crl.pretrain(**settings).summary["step"] == 14


def test_the_count_of_waits_finds_one():
    with host_waits() as places:
        torch.ones(2, device="cuda").sum().item()
    assert len(places) == 1


def test_a_probe_fit_waits_for_the_gpu_fewer_than_500_times(monkeypatch):
    monkeypatch.setattr(linear, "_SMALL_PROBLEM", 0)
    corpus, (pixels, labels) = load_corpus("sklearn:digits"), load_digits(return_X_y=True)
    mixer = torch.randn(64, 512, generator=torch.Generator().manual_seed(0))
    values = (torch.tensor(pixels).float() @ mixer).relu()
    features = Features(values, torch.tensor(labels), torch.arange(len(labels)))
    with host_waits() as places:
        fitted = fit_probe(corpus, features, torch.device("cuda"))
    assert 10 < len(places) < 500
    on_cpu = fit_probe(corpus, features, torch.device("cpu"))
    assert fitted.penalty == on_cpu.penalty
    chances = [head.logits(values).softmax(1) for head in (fitted.head.to("cpu"), on_cpu.head)]
    torch.testing.assert_close(*chances, rtol=0, atol=5e-3)


@pytest.mark.parametrize("method", ["simclr", "autoencoder", "masked"])
def test_a_device_without_float64_is_never_given_any(
    photos, articles, tmp_path, monkeypatch, method
):
    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and result.is_cuda and result.dtype == torch.float64:
                raise TypeError(f"{function} made float64 on the device")
            return result

    monkeypatch.setattr(linear, "_SMALL_PROBLEM", 0)
    settings = (
        {"data": articles} if method == "masked" else {"data": photos, "encoder": "small_cnn"}
    )
    settings |= {"method": method, "max_steps": 2, "devices": 1, **OFF}
    settings |= {"trainer.precision": "32-true"}
    # Such a device is Apple's, which keeps torch's own BatchNorm.
    monkeypatch.setattr(trainable, "synchronize_batch_norms", lambda _: {})
    with Refusing():
        if method == "simclr":
            with pytest.raises(TypeError, match="made float64"):
                crl.pretrain(out=tmp_path / "a", **settings)
        monkeypatch.setattr(devices, "WITHOUT_FLOAT64", {"cuda"})
        assert crl.pretrain(out=tmp_path / "b", **settings).summary["probe/top1"] > 0.5


def test_views_that_wait_on_the_host_train_what_those_on_the_gpu_do(photos, tmp_path, monkeypatch):
    settings = {"data": photos, "encoder": "small_cnn", "max_steps": 3, "devices": 1, **OFF}
    settings |= {"trainer": {"chunk_size": 8, "precision": "32-true"}, "optimizer.name": "sgd"}
    expected = crl.pretrain(out=tmp_path / "a", **settings).state.weights
    monkeypatch.setattr(gradient_cache, "_VIEWS_SHARE", 0)
    found = crl.pretrain(out=tmp_path / "b", **settings).state.weights
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-3)
