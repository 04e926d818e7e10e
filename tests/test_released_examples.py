"""A program that follows the docs of version 0.5.0 keeps working."""

import re
import shlex

import pytest
import yaml

import crl_lightning as crl
from crl_lightning import cli
from crl_lightning.config.parsing import parse_settings
from crl_lightning.config.settings import merge
from tests.support import ROOT, write_classes

EXAMPLES = (ROOT / "tests" / "fixtures" / "examples_0_5_0.md").read_text("utf-8")
PAGES = {page.split()[0]: page for page in EXAMPLES.split("\n## ")[1:]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True)[1:] or ["pretrain"] for line in lines]


@pytest.fixture
def folder(articles, tmp_path, monkeypatch, brisk):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    write_classes(tmp_path / "photos", {".": 40}, seed=1)
    write_classes(tmp_path / "labeled", {"a": 15, "b": 15})
    (tmp_path / "articles").symlink_to(articles)
    (tmp_path / "rotation.py").write_text(blocks("extending.md", "python")[0])
    return tmp_path


@pytest.mark.slow
def test_its_python_runs(folder):
    names = {}
    for page in ("python.md", "text.md", "bounds.md"):
        for example in blocks(page, "python"):
            exec(example, names)
    assert names["features"].shape == (4, 512)
    assert names["probe"].trainer.callback_metrics["probe/top1"] > 0.8
    assert names["last"].path.exists()
    assert names["method"].trainer.callback_metrics["train/loss"] > 0
    assert names["bounds"]["L_mu"] < names["bounds"]["lemma_bound"]


@pytest.mark.slow
def test_its_added_method_trains_regularises_and_exports(folder):
    assert [cli.main(command) for command in commands("extending.md")] == [0, 0, 0]
    held_out = crl.Run("runs/r-joint").summary["regularization/held_out"]
    assert held_out == pytest.approx(1.39, abs=0.3)  # the logarithm of four


def test_its_flags_and_its_yaml_are_accepted(folder):
    for command, *flags in (each for page in PAGES for each in commands(page)):
        keywords = cli._parse(command, flags)
        named = {flag[2:].partition(".")[0] for flag in flags if flag.startswith("--")}
        assert named <= keywords.keys()
    settings = merge(yaml.safe_load(*blocks("commands.md", "yaml")))
    assert parse_settings(crl.PretrainConfig, settings).method["block_size"] == 2
