"""Adapting a published model: the defaults, and the weights that a run keeps."""

import shutil

import pytest
import pytorch_lightning as pl
import safetensors.torch
import torch

import crl_lightning as crl
from crl_lightning.config import adaptation
from crl_lightning.engine.scoring import FinalEvaluator
from crl_lightning.methods import SimCLR
from crl_lightning.methods.base import PublishedDefaults
from crl_lightning.runs.run import Run
from tests.adapting import published_vit
from tests.stopping import outcome, stopped_at
from tests.support import QUICK, briskly, checkpoint_of, read_metrics, same_weights, write_classes

pytestmark = pytest.mark.usefixtures("brisk")
FP32 = {**QUICK, "trainer.precision": "32-true"}


class Whole(SimCLR):
    published = PublishedDefaults(train_layers="all", brief=False, slower=8)


@pytest.fixture(scope="module")
def settings(photos, tmp_path_factory):
    encoder = published_vit(tmp_path_factory.mktemp("model"))
    return {**FP32, "data": photos, "encoder": encoder, "image_size": 8, "max_steps": 6}


@pytest.fixture(scope="module")
def helped(settings, tmp_path_factory):
    """Any training helps this model as much as any other, so the first blend is kept."""
    encoder = published_vit(tmp_path_factory.mktemp("blind"), blind=True)
    return settings | {"method": "tests.stopping.Pairs", "encoder": encoder}


@pytest.fixture(scope="module")
@briskly()
def blended(helped, tmp_path_factory):
    return crl.pretrain(out=tmp_path_factory.mktemp("blended"), **helped)


def weights(run):
    return run.encoder().state_dict()


def test_the_best_blend_is_what_every_later_command_gets(blended, tmp_path):
    summary, start = blended.summary, blended.state.encoder.untrained
    assert (summary["kept"], summary["kept/share"], summary["verdict"]) == (
        "blend",
        1 / 3,
        "adapted",
    )
    assert summary["kept/verified"] and "keeps a blend 33%" in summary["verdict/text"]
    assert summary["knn/top1"] > 0.9 > 0.7 > summary["untrained/knn/top1"]
    assert "A blend of the starting weights" in (blended.path / "report.html").read_text()

    end = weights(Run(blended.path / "checkpoints" / "step-00000006.ckpt"))
    expected = {name: (2 * start[name] + end[name]) / 3 for name in start}
    torch.testing.assert_close(weights(blended), expected)
    changed = {name.split(".")[2] for name in start if not torch.equal(start[name], end[name])}
    assert changed == {"1", "weight", "bias"}  # the last block, and the norm after it
    exported = safetensors.torch.load_file(crl.export(blended, out=tmp_path / "a.safetensors"))
    assert same_weights(exported, blended.encoder().backbone.state_dict())


@pytest.mark.slow
def test_without_a_gain_the_start_is_kept_exactly(settings, tmp_path, capsys):
    run = crl.pretrain(out=tmp_path / "a", **settings)
    summary = run.summary
    assert (summary["kept"], summary["verdict"], summary["verdict/gain"]) == (
        "start",
        "start kept",
        0,
    )
    assert same_weights(weights(run), run.state.encoder.untrained)
    assert summary["probe/top1"] == summary["untrained/probe/top1"]
    assert "Start kept: training showed no gain" in capsys.readouterr().out
    assert "Start kept: training showed no gain" in (run.path / "report.html").read_text()
    assert "not moved" not in crl.diagnose(run, out=tmp_path / "b").summary["verdict/text"]
    probed = crl.probe(run, out=tmp_path / "c", label_curve=False, **FP32)
    assert (
        same_weights(weights(probed), weights(run)) and "untrained/probe/top1" not in probed.summary
    )


@pytest.mark.slow
def test_the_test_set_has_no_say(helped, tmp_path):
    choices = []
    for names in ("ant", "bee", "cow"), ("cow", "ant", "bee"):  # the second has wrong labels
        test = write_classes(tmp_path / names[0], dict.fromkeys(names, 10), seed=1)
        run = crl.pretrain(out=tmp_path / f"run-{names[0]}", test=test, **helped)
        choices.append([run.summary[name] for name in ("kept/share", "verdict/gain")])
    assert choices[0] == choices[1] and run.summary["probe/top1"] < 0.2


def test_a_run_stopped_in_training_and_after_its_choice_ends_the_same(
    helped, blended, tmp_path, monkeypatch
):
    with stopped_at(monkeypatch, 3):
        crl.pretrain(out=tmp_path, **helped)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(FinalEvaluator, "__call__", lambda *_: 1 / 0)
        crl.pretrain(out=tmp_path)
    assert same_weights(weights(Run(tmp_path)), weights(blended))
    shutil.rmtree(tmp_path / "checkpoints")
    assert outcome(crl.pretrain(out=tmp_path)) == outcome(blended)


@pytest.mark.slow
def test_two_processes_keep_what_one_does(helped, blended, tmp_path):
    run = crl.pretrain(out=tmp_path, devices=2, **helped)
    assert run.summary["kept/share"] == blended.summary["kept/share"]
    assert run.summary["verdict/gain"] == pytest.approx(blended.summary["verdict/gain"], abs=0.02)
    losses = [
        [row["train/loss"] for row in read_metrics(r) if "train/loss" in row]
        for r in (run, blended)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and losses[0]
    images = run.encoder().samples(8)
    torch.testing.assert_close(
        run.encoder()(images), blended.encoder()(images), atol=1e-3, rtol=1e-3
    )


def test_without_labels_training_is_gentler_and_unverified(settings, blended, photos, tmp_path):
    run = crl.pretrain(out=tmp_path, **settings | {"data": photos / "ant"})
    assert (run.summary["kept"], run.summary["kept/verified"]) == ("end", False)
    assert "unverified" in run.summary["verdict/text"]
    assert run.state.config.optimizer.lr < blended.state.config.optimizer.lr
    assert not same_weights(weights(run), run.state.encoder.untrained)


def test_a_run_stored_before_there_was_a_choice_resumes_as_it_was(helped, tmp_path, monkeypatch):
    earlier = helped | {"train_layers": "all", "keep": "end"}
    with stopped_at(monkeypatch, 3):
        crl.pretrain(out=tmp_path / "a", **earlier)
    stored = checkpoint_of(Run(tmp_path / "a"))
    del stored["config"]["train_layers"], stored["config"]["keep"]
    torch.save(stored, tmp_path / "a" / "last.ckpt")
    run = crl.pretrain(out=tmp_path / "a", **helped)
    assert outcome(run) == outcome(crl.pretrain(out=tmp_path / "b", **earlier))
    assert "kept" not in run.summary
    assert not torch.equal(
        run.encoder().backbone.pos_embed, stored["encoder"]["untrained"]["backbone.pos_embed"]
    )


def resolved(**settings):
    """The config that a run begins with."""
    configs = []

    def note(trainer, module):
        configs.extend(each.writer.config for each in trainer.callbacks if hasattr(each, "writer"))
        raise InterruptedError

    with pytest.raises(InterruptedError):
        crl.pretrain(callbacks=[pl.callbacks.LambdaCallback(on_fit_start=note)], **settings)
    return configs[0]


def test_the_default_length_follows_the_cost_of_a_step(settings, tmp_path, monkeypatch):
    # Two blocks of 10 * 16**2 weights on 5 tokens, and 4 patches of 48 values, for 16 views.
    # Attention adds a twentieth.
    step = 2 * (2 * 10 * 16**2 * 5 + 4 * 48 * 16) * 16
    monkeypatch.setitem(adaptation._OPERATIONS, "cpu", 100 * step)
    open_length = settings | {"max_steps": None}
    config = resolved(out=tmp_path / "a", batch_size=8, **open_length)
    assert config.max_steps == pytest.approx(100, rel=0.06) and config.epochs is None
    assert resolved(out=tmp_path / "b", batch_size=12, **open_length).max_steps == pytest.approx(
        67, rel=0.06
    )


def test_a_method_overrides_the_defaults(settings, tmp_path):
    own = {"method": f"{__name__}.Whole", "max_steps": None}
    config = resolved(out=tmp_path, **settings | own)
    assert (config.train_layers, config.epochs, config.optimizer.lr) == ("all", 100, 5e-4)
    assert config.keep == "best"


def test_a_count_that_covers_the_network_gets_its_gentle_learning_rate(settings, tmp_path):
    assert resolved(out=tmp_path, train_layers=99, **settings).optimizer.lr == 1e-4


@pytest.mark.parametrize("bad", [{"train_layers": 0}, {"train_layers": "most"}, {"keep": "start"}])
def test_bad_settings_are_refused_by_name(settings, bad):
    with pytest.raises(crl.UserError, match=next(iter(bad))):
        crl.pretrain(**settings | bad)
