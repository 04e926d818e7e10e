import re

import yaml

from crl_lightning import PretrainConfig
from crl_lightning.workflows.settings import merge, parse_settings
from tests.support import ROOT, write_classes


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def test_the_python_examples_run(tmp_path, monkeypatch):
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


def test_the_theorys_example_runs():
    (example,) = blocks("docs/bounds.md", "python")
    exec(example, names := {})
    assert names["bounds"]["L_mu"] < names["bounds"]["lemma_bound"] < names["bounds"]["ell0"]


def test_the_yaml_example_is_valid():
    (example,) = blocks("docs/commands.md", "yaml")
    assert parse_settings(PretrainConfig, merge(yaml.safe_load(example))).method["block_size"] == 2
