"""Runs that earlier releases stored must open in every command.

`first_run` is of format 1, with no verdicts, findings or report. `stopped_run` is of format 2,
`probe_run` of format 3, and `stopped_tuning`, which uses LARS, of format 4. `stopped_on_3_11` is of
format 5, and its `expected.json` holds what that release computed from it, on Python 3.11.
"""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import crl_lightning as crl
from crl_lightning.data.indexing import scan
from crl_lightning.data.near import search
from tests.support import QUICK, ROOT, checkpoint_of, read_metrics, same_weights, write_classes

CPU = {"trainer": {"accelerator": "cpu", "precision": "32-true"}}


@pytest.fixture
def stored(tmp_path):
    return crl.Run(shutil.copytree(ROOT / "tests" / "fixtures" / "first_run", tmp_path / "run"))


@pytest.mark.slow
def test_it_scores_as_it_did(stored, tmp_path):
    summary = crl.diagnose(stored, out=tmp_path / "diagnosis", **CPU).summary
    for name in ("knn/top1", "untrained/knn/top1", "bound/L_mu", "bound/err_binary"):
        assert summary[name] == pytest.approx(stored.summary[name], abs=1e-4)
    embeddings = np.load(crl.embed(stored, data="sklearn:digits", out=tmp_path / "e.npz"))
    assert embeddings["embeddings"].shape == (1797, 32)
    assert f"{stored.summary['knn/top1']:.1%}" in crl.report(stored).read_text("utf-8")


@pytest.mark.slow
def test_it_resumes_and_gains_a_verdict(stored):
    before = stored.summary
    (stored.path / "summary.json").unlink()
    assert "Not finished" in crl.report(stored).read_text("utf-8")
    summary = crl.pretrain(stored.path / "config.yaml", out=stored.path, **QUICK | CPU).summary
    assert summary["knn/top1"] == pytest.approx(before["knn/top1"])
    assert "untrained" in summary["verdict/text"]


def test_its_split_is_kept_by_a_run_in_todays_format(stored, tmp_path):
    assert torch.load(stored.checkpoint_path, weights_only=True)["format_version"] == 1
    probed = crl.probe(stored, out=tmp_path / "probe", **QUICK | CPU)
    assert torch.load(probed.checkpoint_path, weights_only=True)["format_version"] == 6
    np.testing.assert_array_equal(probed.state.split.hashes, stored.state.split.hashes)
    np.testing.assert_array_equal(probed.state.split.roles, stored.state.split.roles)
    with pytest.raises(crl.UserError, match=r"views\.preset is natural, not grey"):
        crl.pretrain(stored.path / "config.yaml", out=stored.path, views={"preset": "grey"})


@pytest.mark.slow
def test_a_run_that_knew_copies_by_their_bytes_resumes_with_its_own_split(tmp_path, monkeypatch):
    data = write_classes(tmp_path / "data", {"a": 10, "b": 10})
    for path in list(data.rglob("*.png")):
        Image.open(path).save(path.with_suffix(".bmp"))
    settings = {**QUICK, "data": data, "encoder": "tests.support.TinyNet", "max_steps": 1}
    with monkeypatch.context() as patch:
        patch.setattr(scan, "DECODED_FILES", 0)
        patch.setattr(search, "_signatures", lambda _, rows: np.zeros((len(rows), 48), np.int8))
        first = crl.pretrain(out=tmp_path / "a", **settings)
    roles, before = first.state.split.roles, first.summary
    (first.path / "summary.json").unlink()
    assert crl.pretrain(out=first.path, **settings).summary["knn/top1"] == before["knn/top1"]
    assert (crl.pretrain(out=tmp_path / "b", **settings).state.split.roles != roles).any()


@pytest.mark.slow
def test_an_unfinished_run_of_format_2_ends_as_a_straight_one(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "stopped_run", tmp_path / "run")
    saved = torch.load(folder / "last.ckpt", weights_only=True)
    assert (saved["format_version"], saved["global_step"]) == (2, 5)
    straight = crl.pretrain(folder / "config.yaml", out=tmp_path / "straight")
    resumed = crl.pretrain(out=folder, **QUICK)
    states = [run.state.weights for run in (resumed, straight)]
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)
    assert [row["step"] for row in read_metrics(resumed)] == [0, 1, 10, 12, 12, 12]
    # Its checks go on scoring the monitoring split alone, which its first check is of.
    for run, scored in ((resumed, 287), (straight, 575)):
        judge = checkpoint_of(run)["callbacks"]["Monitor"]["judge"]
        assert [len(entry["accuracy"]) for entry in judge["history"]] == [scored, scored]
        assert judge["cross_validated"] is (run is straight)


@pytest.mark.slow
def test_it_can_start_a_new_run(stored, tmp_path):
    run = crl.pretrain(init_from=stored, epochs=0, out=tmp_path / "new", **QUICK)
    assert same_weights(run.state.weights, stored.state.weights)
    np.testing.assert_array_equal(run.state.split.roles, stored.state.split.roles)


def test_a_probe_of_format_3_keeps_its_classifier_and_its_scores(tmp_path, capsys):
    run = crl.Run(shutil.copytree(ROOT / "tests" / "fixtures" / "probe_run", tmp_path / "run"))
    saved = torch.load(run.checkpoint_path, weights_only=True)
    assert saved["format_version"] == 3
    assert torch.equal(run.classifier.head.weight, saved["state_dict"]["head.weight"])
    assert f"{run.summary['probe/top1']:.1%}" in crl.report(run).read_text("utf-8")
    again = crl.probe(run, out=tmp_path / "again", **QUICK | CPU).summary
    for name in ("probe/top1", "knn/top1", "fewshot/5"):
        assert again[name] == pytest.approx(run.summary[name], abs=0.01)


def test_an_unfinished_fine_tuning_of_format_4_ends_as_a_straight_one(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "stopped_tuning", tmp_path / "run")
    saved = torch.load(folder / "last.ckpt", weights_only=True)
    assert (saved["format_version"], saved["global_step"]) == (4, 3)
    straight = crl.finetune(config=folder / "config.yaml", out=tmp_path / "straight")
    resumed = crl.finetune(out=folder, **QUICK)
    states = [run.state.weights for run in (resumed, straight)]
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_a_run_of_format_5_keeps_its_numbers_on_todays_python_and_libraries(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "stopped_on_3_11", tmp_path / "run")
    expected = json.loads((folder / "expected.json").read_text())
    assert crl.Run(folder).state.step == 5
    arrays = np.load(crl.embed(folder, data="sklearn:digits", out=tmp_path / "e.npz", **CPU))
    np.testing.assert_allclose(arrays["embeddings"][:2], expected.pop("embeddings"), atol=1e-6)
    summary = crl.pretrain(out=folder, **QUICK).summary
    assert {name: summary[name] for name in expected} == pytest.approx(expected, abs=1e-4)
