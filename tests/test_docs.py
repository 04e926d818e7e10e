import re

import pytest
import yaml

from crl_lightning import PretrainConfig, Run
from crl_lightning.cli import main
from crl_lightning.config.parsing import parse_settings
from crl_lightning.config.settings import merge
from tests.support import ROOT, write_classes


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.slow
def test_the_python_examples_run(tmp_path, monkeypatch, brisk):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "photos", {".": 40}, seed=1)
    write_classes(tmp_path / "labeled", {"a": 15, "b": 15})
    names = {}
    *examples, resumable = blocks("docs/python.md", "python")
    for example in examples:
        exec(example, names)
    assert names["features"].shape == (4, 512)
    assert names["trainer"].callback_metrics["probe/top1"] > 0.8
    exec(resumable, names)
    assert names["last"].path.exists()


def test_the_added_method_works_in_every_command_shown(tmp_path, monkeypatch, brisk):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    write_classes(tmp_path / "photos", {".": 40}, seed=1)
    write_classes(tmp_path / "labeled", {"a": 15, "b": 15})
    (tmp_path / "rotation.py").write_text(blocks("docs/extending.md", "python")[0])
    for line in blocks("docs/extending.md", "sh")[0].splitlines():
        assert main(line.split()[1:]) == 0
    summary = Run("runs/r").summary
    assert {"bound/lemma_bound", "monitor/probe/top1", "verdict"} <= summary.keys()
    assert Run("runs/r-joint").summary["regularization/held_out"] == pytest.approx(1.39, abs=0.3)
    assert (tmp_path / "rotation.safetensors").exists()


def test_the_text_example_runs(articles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "articles").symlink_to(articles)
    exec(*blocks("docs/text.md", "python"), names := {})
    assert names["method"].trainer.callback_metrics["train/loss"] > 0


def test_the_theorys_example_runs():
    (example,) = blocks("docs/bounds.md", "python")
    exec(example, names := {})
    assert names["bounds"]["L_mu"] < names["bounds"]["lemma_bound"] < names["bounds"]["ell0"]


def test_the_yaml_example_is_valid():
    (example,) = blocks("docs/commands.md", "yaml")
    assert parse_settings(PretrainConfig, merge(yaml.safe_load(example))).method["block_size"] == 2
