import re
import runpy
import shlex

import pytest
import yaml

from crl_lightning import PretrainConfig, Run
from crl_lightning.cli import _parse, main
from crl_lightning.config.parsing import parse_settings
from crl_lightning.config.plugins import build_plugins
from crl_lightning.config.settings import merge
from tests.support import ROOT, write_classes

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", prose(ROOT / "README.md"), re.MULTILINE)
    assert {ROOT / name for name in listed} == set(ROOT.glob("docs/*.md"))


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run docs/make_reference.py"


@pytest.mark.parametrize(
    "page", ["tutorial", "training", "evaluation", "text", "onnx", "published"]
)
def test_the_commands_shown_have_valid_flags(page):
    lines = "".join(blocks(f"docs/{page}.md", "sh")).replace("\\\n", "").splitlines()
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("crl ")]
    assert commands
    for command, *arguments in commands:
        assert _parse(command, arguments)


@pytest.mark.slow
def test_the_python_examples_run(tmp_path, monkeypatch, brisk):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "photos", {".": 40}, seed=1)
    write_classes(tmp_path / "labeled", {"a": 15, "b": 15})
    names = {}
    *examples, resumable, transform, loader, _ = blocks("docs/python.md", "python")
    for example in examples:
        exec(example, names)
    assert names["features"].shape == (4, 512)
    assert names["trainer"].callback_metrics["probe/top1"] > 0.8
    exec(resumable, names)
    assert names["last"].path.exists()
    exec(transform, names)
    assert names["data"].image_size == 32
    exec(loader, names)
    assert "monitor/knn/top1" in names["trainer"].callback_metrics


def test_the_added_method_works_in_every_command_shown(tmp_path, monkeypatch, brisk):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    write_classes(tmp_path / "photos", {".": 40}, seed=1)
    write_classes(tmp_path / "labeled", {"a": 15, "b": 15})
    (tmp_path / "rotation.py").write_text(blocks("docs/python.md", "python")[-1])
    for line in blocks("docs/python.md", "sh")[0].splitlines():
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
    (example,) = blocks("docs/training.md", "yaml")
    assert parse_settings(PretrainConfig, merge(yaml.safe_load(example))).method["block_size"] == 2


def test_the_yaml_example_of_callbacks_and_loggers_is_valid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = blocks("docs/python.md", "yaml")
    config = parse_settings(PretrainConfig, yaml.safe_load(example))
    callbacks, loggers = build_plugins(config, finished=False)
    names = [type(plugin).__name__ for plugin in (*callbacks, *loggers)]
    assert names == ["LearningRateMonitor", "TensorBoardLogger"]
