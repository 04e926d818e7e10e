"""Running a command again."""

import errno
import shutil

import filelock
import numpy as np
import pytest
import torch
from pytorch_lightning.loggers import WandbLogger

import crl_lightning as crl
from crl_lightning.callbacks import gradient_cache
from crl_lightning.callbacks.history import History
from crl_lightning.config import defaults, hardware
from crl_lightning.data.indexing import data_index, images
from crl_lightning.errors import Diverged
from crl_lightning.methods import base
from crl_lightning.runs import writer
from tests.stopping import STOPPABLE, Pairs, outcome, stopped_at
from tests.support import (
    QUICK,
    TinyNet,
    checkpoint_of,
    noise,
    write_classes,
    write_image,
    write_tar,
)

pytestmark = pytest.mark.usefixtures("brisk")
EVERY_STEP = {"checkpoint.every_seconds": 0}


class Collapsing(Pairs):
    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)
        if self.global_step >= 12:
            self.encoder.backbone.convolution.weight.data.zero_()


class Fragile(Pairs):
    def compute_loss(self, views):
        return super().compute_loss(views) * (torch.nan if self.temperature == 0.2 else 1)


@pytest.fixture
def stopped(photos, tmp_path, monkeypatch):
    """A run that was stopped in the middle of its second epoch, and its settings."""
    data = shutil.copytree(photos, tmp_path / "data")
    settings = {**STOPPABLE, **EVERY_STEP, "data": data, "out": tmp_path / "run"}
    with stopped_at(monkeypatch, 6):
        crl.pretrain(**settings)
    return crl.Run(tmp_path / "run"), settings


def source_of(kind, photos, folder):
    if kind == "array":
        np.savez(folder / "a.npz", images=noise(90, 16, 16, 3), labels=np.arange(90) % 3)
        return folder / "a.npz"
    if kind == "shards":
        members = {str(p.relative_to(photos)): p.read_bytes() for p in photos.rglob("*.png")}
        return write_tar(folder / "a.tar", members)
    if kind == "dataset":
        return list(zip(noise(90, 16, 16, 3), np.arange(90) % 3, strict=True))
    return write_classes(folder / "large", {"a": 20, "b": 20}, size=(150, 130))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "extra", "later"),
    [
        ("array", {"optimizer.name": "lars", "optimizer.clip_norm": 0.5}, {"workers": 1}),
        ("shards", {"method": "tests.stopping.Groups", "trainer.workers": 2}, {"workers": 0}),
        ("dataset", {"trainer.chunk_size": 8}, {}),
        ("large", {"trainer.cache": False}, {"cache": True}),
    ],
)
def test_a_run_stopped_again_and_again_ends_as_a_straight_one(
    photos, tmp_path, monkeypatch, kind, extra, later
):
    data = source_of(kind, photos, tmp_path)
    straight = crl.pretrain(out=tmp_path / "a", data=data, **STOPPABLE | extra)
    for step in (3, 8, 14):
        with stopped_at(monkeypatch, step):
            crl.pretrain(out=tmp_path / "b", data=data, **STOPPABLE | extra)
        assert crl.Run(tmp_path / "b").state.step == step
        extra = extra | {f"trainer.{name}": value for name, value in later.items()}
    assert outcome(crl.pretrain(out=tmp_path / "b", data=data, **QUICK)) == outcome(straight)


def test_the_folder_alone_resumes_though_the_data_and_the_run_have_moved(
    stopped, photos, tmp_path, capsys, monkeypatch
):
    run, settings = stopped
    straight = crl.pretrain(**settings | {"out": tmp_path / "straight"})
    data, out = settings["data"].rename(tmp_path / "moved"), run.path.rename(tmp_path / "renamed")
    (out / "config.yaml").unlink()
    monkeypatch.setattr(gradient_cache, "_room", lambda _: 0)  # another job holds the memory
    with pytest.raises(crl.UserError, match="does not exist"):
        crl.pretrain(out=out)
    resumed = crl.pretrain(out=out, data=data, **QUICK)
    assert outcome(resumed) == outcome(straight)
    assert "resuming from step 6" in capsys.readouterr().out
    shutil.rmtree(data)
    assert crl.pretrain(out=out).state.config.data == str(data)
    assert "already finished" in capsys.readouterr().out
    resumed.checkpoint_path.rename(tmp_path / "deployed.ckpt")
    with pytest.raises(crl.UserError, match=r"finished run, but no last\.ckpt"):
        crl.pretrain(out=out, data=photos)
    assert resumed.summary["step"] == 14


def test_what_was_chosen_for_one_machine_holds_on_another(photos, tmp_path, monkeypatch):
    settings = {**QUICK, "data": photos, "out": tmp_path, "method": STOPPABLE["method"]}
    monkeypatch.setattr(defaults, "_EPOCHS", 1)
    monkeypatch.setattr(hardware, "has_fast_bf16", lambda _: False)
    with stopped_at(monkeypatch, 2):
        crl.pretrain(**settings)
    before = checkpoint_of(crl.Run(tmp_path))["config"]
    monkeypatch.setattr(defaults, "_EPOCHS", 7)
    monkeypatch.setattr(base, "_USUAL_ENCODER", {"cpu": "resnet18"})
    monkeypatch.setattr(images, "_SMALLEST_SIZE", 32)
    monkeypatch.setattr(hardware, "has_fast_bf16", lambda _: True)
    assert checkpoint_of(crl.pretrain(**settings))["config"] == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_steps": 20, "seed": 1}, "its max_steps is 14, not 20; its seed is 0, not 1"),
        ({"epochs": 3}, "its epochs is None, not 3"),
        (
            {"method": "latent_class"},
            r"its method.name is tests.stopping.Pairs, not latent_class\.",
        ),
        ({"method.output_dim": None}, "its method.output_dim is 128, not None"),
        ({"views.source_size": 12}, "its views.source_size is None, not 12"),
        ({"trainer.precision": "16-mixed"}, "its trainer.precision"),
        ({"monitor.stop_on_plateau": True}, "its monitor.stop_on_plateau is False, not True"),
        ({"init_from": "/other"}, "its init_from is None, not /other"),
    ],
)
def test_a_contradiction_is_refused_before_the_data_is_read(stopped, monkeypatch, change, message):
    monkeypatch.delattr(data_index, "scan")
    with pytest.raises(crl.UserError, match=f"{message}(.|\n)*--init_from"):
        crl.pretrain(out=stopped[0].path, **change)


def test_changed_data_and_a_live_job_are_refused(stopped, monkeypatch):
    run, settings = stopped
    write_image(settings["data"] / "ant" / "000.png", seed=98)
    write_image(settings["data"] / "ant" / "new.png", seed=99)
    with pytest.raises(crl.UserError, match=r"2 file\(s\) or name\(s\) are new, and 1 are gone"):
        crl.pretrain(**settings)
    monkeypatch.delattr(data_index, "scan")
    with filelock.FileLock(run.path / ".lock"), pytest.raises(crl.UserError, match="Another job"):
        crl.pretrain(**settings)


def flip_a_weight(path):
    content = bytearray(path.read_bytes())
    weight = torch.load(path)["state_dict"]["head.3.weight"]
    content[content.index(weight.numpy().tobytes()) + 1] ^= 1
    path.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage", [flip_a_weight, lambda path: path.write_bytes(path.read_bytes()[:900]), None]
)
def test_a_damaged_or_missing_latest_file_gives_way_to_the_one_before(
    stopped, tmp_path, caplog, damage
):
    run, settings = stopped
    (run.path / ".last.ckpt.0123abcd.partial").touch()
    if damage:
        damage(run.checkpoint_path)
        with pytest.raises(crl.UserError, match=r"damaged.*step-00000005"):
            crl.probe(run.path, out=tmp_path / "probe")
    else:
        run.checkpoint_path.unlink()
    resumed = crl.pretrain(**settings)
    assert "Falling back to step-00000005.ckpt, from step 5" in caplog.text
    assert outcome(resumed) == outcome(crl.pretrain(**settings | {"out": tmp_path / "straight"}))
    assert (run.path / "last.damaged").exists() == bool(damage)
    assert not list(run.path.glob(".*.partial"))


def test_with_no_whole_checkpoint_nothing_is_started_over(stopped):
    run, settings = stopped
    for path in run.path.rglob("*.ckpt"):
        path.write_bytes(b"x")
    with pytest.raises(crl.UserError, match="no whole one before it"):
        crl.pretrain(**settings)


def test_a_full_disk_is_a_clear_error_and_costs_nothing_but_the_step(stopped, monkeypatch):
    def fill_the_disk(_, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    run, settings = stopped
    before = run.checkpoint_path.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(crl.UserError, match=r"No space.*Make room"):
        patch.setattr(torch, "save", fill_the_disk)
        crl.pretrain(**settings)
    assert run.checkpoint_path.read_bytes() == before
    assert crl.pretrain(**settings).summary["step"] == 14


def test_the_final_scores_are_one_row_though_the_summary_was_not_written(stopped, monkeypatch):
    settings = stopped[1]
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(writer.ResultWriter, "write_summary")
        crl.pretrain(**settings)
    rows = outcome(crl.pretrain(**settings))["rows"][:-1]
    assert [row["step"] for row in rows] == [0, 1, 4, 5, 8, 12, 14, 14, 14]


def test_a_collapse_leaves_the_last_healthy_checkpoint_and_milestones(photos, tmp_path, capsys):
    settings = STOPPABLE | EVERY_STEP | {"method": f"{__name__}.Collapsing", "max_steps": 60}
    run = crl.pretrain(data=photos, out=tmp_path, **settings | {"checkpoint.milestones": 2})
    assert run.summary["verdict"] == "collapsed"
    healthy = tmp_path / "checkpoints" / "step-00000010.ckpt"
    assert str(healthy) in capsys.readouterr().out
    assert crl.Run(healthy).encoder().backbone.convolution.weight.any()
    steps = sorted(crl.Run(path).state.step for path in tmp_path.rglob("*.ckpt"))
    assert len(steps) <= 5
    assert steps[-2:] == [59, 60]
    assert np.diff([0, *steps]).max() <= 40


def test_a_run_that_failed_in_its_first_step_may_start_again_with_other_settings(photos, tmp_path):
    settings = STOPPABLE | {"data": photos, "out": tmp_path, "method": f"{__name__}.Fragile"}
    with pytest.raises(Diverged):
        crl.pretrain(**settings)
    run = crl.pretrain(out=tmp_path, method={"temperature": 0.3}, **QUICK)
    assert (run.summary["step"], run.state.config.data) == (14, str(photos))


def test_going_back_to_a_milestone_abandons_the_later_ones(stopped, monkeypatch):
    run, settings = stopped
    shutil.copy(min(run.path.glob("checkpoints/*")), run.checkpoint_path)
    step = run.state.step + 1
    with stopped_at(monkeypatch, step):
        crl.pretrain(**settings)
    assert max(History(run.checkpoint_path).files()) == step - 1 < 5
    assert (run.path / "checkpoints" / "step-00000005.abandoned").exists()


def test_a_resume_sends_wandb_every_row_since_it_failed(photos, tmp_path, monkeypatch):
    def fail_after_step_five(self, metrics, step):
        assert step <= 5

    settings = STOPPABLE | {"data": photos, "out": tmp_path, "trainer.log_every_n_steps": 1}
    settings |= {"monitor.enabled": False}
    monkeypatch.setattr(writer, "_UNFLUSHED_ROWS", 2)
    monkeypatch.setattr(WandbLogger, "log_metrics", fail_after_step_five)
    with stopped_at(monkeypatch, 12):
        crl.pretrain(**settings)
    steps = []
    monkeypatch.setattr(WandbLogger, "log_metrics", lambda _, __, step: steps.append(step))
    crl.pretrain(**settings)
    assert steps == [*range(4, 15), 14]


def test_a_module_that_its_class_rebuilds_need_not_be_given_again(photos, tmp_path, monkeypatch):
    settings = STOPPABLE | {"data": photos, "encoder": TinyNet(), "encoder_args": {}}
    with stopped_at(monkeypatch, 3):
        crl.pretrain(out=tmp_path / "a", **settings)
    resumed = crl.pretrain(out=tmp_path / "a", **QUICK)
    assert outcome(resumed) == outcome(crl.pretrain(out=tmp_path / "b", **settings))
