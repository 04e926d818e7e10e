"""A stored run of format 1 that has no verdicts, findings or report must open in every command."""

import shutil

import numpy as np
import pytest

import crl_lightning as crl
from tests.support import QUICK, ROOT

CPU = {"trainer": {"accelerator": "cpu", "precision": "32-true"}}


@pytest.fixture
def stored(tmp_path):
    return crl.Run(shutil.copytree(ROOT / "tests" / "fixtures" / "first_run", tmp_path / "run"))


def test_it_scores_as_it_did(stored, tmp_path):
    summary = crl.diagnose(stored, out=tmp_path / "diagnosis", **CPU).summary
    for name in ("knn/top1", "untrained/knn/top1", "bound/L_mu", "bound/err_binary"):
        assert summary[name] == pytest.approx(stored.summary[name], abs=1e-4)
    embeddings = np.load(crl.embed(stored, data="sklearn:digits", out=tmp_path / "e.npz"))
    assert embeddings["embeddings"].shape == (1797, 32)
    assert f"{stored.summary['knn/top1']:.1%}" in crl.report(stored).read_text("utf-8")


def test_it_resumes_and_gains_a_verdict(stored):
    before = stored.summary
    (stored.path / "summary.json").unlink()
    assert "Not finished" in crl.report(stored).read_text("utf-8")
    summary = crl.pretrain(stored.path / "config.yaml", out=stored.path, **QUICK | CPU).summary
    assert summary["knn/top1"] == pytest.approx(before["knn/top1"])
    assert "untrained" in summary["verdict/text"]
