"""A stored run of format 1 that has no verdicts, findings or report must open in every command."""

import shutil

import numpy as np
import pytest
import torch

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


def test_its_split_is_kept_by_a_run_in_todays_format(stored, tmp_path):
    assert torch.load(stored.checkpoint_path, weights_only=True)["format_version"] == 1
    probed = crl.probe(stored, out=tmp_path / "probe", **QUICK | CPU)
    assert torch.load(probed.checkpoint_path, weights_only=True)["format_version"] == 2
    np.testing.assert_array_equal(probed.split.hashes, stored.split.hashes)
    np.testing.assert_array_equal(probed.split.roles, stored.split.roles)
    with pytest.raises(crl.UserError, match=r"views\.preset is natural, not grey"):
        crl.pretrain(stored.path / "config.yaml", out=stored.path, views={"preset": "grey"})
