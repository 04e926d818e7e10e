"""The verdict on real runs of the digits that are broken on purpose."""

import json

import numpy as np
import pytest
from sklearn.datasets import load_digits

import crl_lightning as crl
from crl_lightning.data.sampling.samplers import place_in_class
from tests.stopping import TIMED
from tests.support import QUICK, TinyNet, read_metrics, wandb_folders, wandb_records, write_image

DIGITS = {**QUICK, "max_steps": 120, "batch_size": 64, "monitor.every_n_steps": 60}
DIGITS |= {"encoder": "tests.support.TinyNet", "image_size": 8}


class Constant(TinyNet):
    def forward(self, images):
        return super().forward(0 * images)


def verdicts(folder):
    return json.loads((folder / "findings.json").read_text())["verdicts"]


def alerts(folder):
    return wandb_records(wandb_folders(folder)[0], "alert")


@pytest.mark.slow
def test_a_constant_encoder_has_collapsed_and_raises_one_alert(tmp_path):
    run = crl.pretrain(out=tmp_path, **DIGITS | {"encoder": Constant(), "wandb": {}})
    assert run.summary["verdict"] == "collapsed"
    assert run.summary["bound/best/lemma_bound_vacuous"] == 1
    (alert,) = alerts(tmp_path)
    assert alert["title"] == "Collapsed at step 60"
    assert alert["text"] == verdicts(tmp_path)[1]["sentence"]


def test_a_loss_that_is_not_finite_leaves_a_verdict_an_alert_and_a_report(tmp_path):
    with pytest.raises(crl.UserError, match="diverged"):
        crl.pretrain(out=tmp_path, optimizer={"lr": 1e20}, **DIGITS | {"wandb": {}})
    assert [verdict["state"] for verdict in verdicts(tmp_path)] == ["too early to tell", "diverged"]
    assert alerts(tmp_path)[0]["title"].startswith("Diverged")
    assert "Diverged: the" in (tmp_path / "report.html").read_text("utf-8")
    assert not (tmp_path / "summary.json").exists()


@pytest.mark.slow
def test_a_zero_rate_plateaus_and_may_end_the_run(tmp_path, capsys):
    settings = {"optimizer.lr": 0, "monitor.stop_on_plateau": True, "monitor.every_n_steps": 10}
    run = crl.pretrain(out=tmp_path, **DIGITS | settings)
    assert "have not moved" in run.summary["verdict/text"]
    states = [(verdict["step"], verdict["state"]) for verdict in verdicts(tmp_path)]
    assert states[1:3] == [(10, "too early to tell"), (20, "plateaued")]  # the warm-up is 12 steps
    assert run.summary["step"] == run.state.step == 44
    assert read_metrics(tmp_path)[-1]["step"] == 44
    assert "at step 44 of 120" in capsys.readouterr().out


@pytest.mark.slow
def test_no_augmentation_is_a_shortcut(tmp_path):
    settings = DIGITS | {"encoder": "small_cnn", "image_size": 16, "views.enabled": False}
    run = crl.pretrain(out=tmp_path, **settings)
    assert run.summary["verdict"] == "shortcut"


@pytest.mark.slow
def test_without_checks_the_final_verdict_is_the_same(tmp_path):
    watched, unwatched = (
        crl.pretrain(out=tmp_path / str(on), **DIGITS | {"max_steps": 30, "monitor.enabled": on})
        for on in (True, False)
    )
    assert not [name for name in unwatched.summary if name.startswith("monitor/")]
    for name in (name for name in unwatched.summary if not name.startswith(TIMED)):
        assert unwatched.summary[name] == watched.summary[name], name


@pytest.mark.slow
def test_the_last_line_states_a_test_result_that_few_labels_could_not_foresee(tmp_path, brisk):
    images, labels = (load_digits().images * 15).astype(np.uint8), load_digits().target
    split = np.where(place_in_class(labels) < 3, "train", "test")
    np.savez(tmp_path / "a.npz", images=images, labels=labels, split=split)
    settings = {**QUICK, "data": tmp_path / "a.npz", "encoder": "small_cnn", "max_steps": 20}
    run = crl.pretrain(out=tmp_path / "a", **settings)
    tuned = crl.finetune(run, out=tmp_path / "b", max_steps=2, **QUICK)
    for each, title, after, before in (
        (run, "kNN", "knn/top1", "untrained/knn/top1"),
        (tuned, "fine-tuning", "finetune/top1", "frozen/top1"),
    ):
        change, text = each.summary[after] - each.summary[before], each.summary["verdict/text"]
        assert abs(change) > 0.03 and text.startswith("Too early to tell")
        assert f"{title} {100 * change:+.1f} points" in text.partition("the test set shows")[2]
        assert verdicts(each.path)[-1]["sentence"] == text


def test_copies_of_two_images_cannot_rule_out_a_collapse(tmp_path, brisk):
    for number in range(60):
        write_image(tmp_path / "data" / f"{number}.png", number % 2)
    run = crl.pretrain(data=tmp_path / "data", out=tmp_path / "a", max_steps=2, **QUICK)
    file = crl.embed(run, data=tmp_path / "data", out=tmp_path / "e.npz")
    for summary in (run.summary, crl.diagnose(embeddings=file, out=tmp_path / "b").summary):
        assert summary["verdict/text"].startswith("Too early to tell: the data has 2 distinct")
