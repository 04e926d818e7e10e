import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml

from crl_lightning.cli import COMMANDS, main
from crl_lightning.config.settings import read_settings
from tests.support import ROOT, crl, read_metrics, read_wandb, wandb_folders, write_classes

SENTINEL = "sentinel_7f3a"
SCORES = ["probe/top1", "probe/top5", "knn/top1", "fewshot/1", "fewshot/5"]
BOUNDS = [f"bound/{name}" for name in ("tau", "L_un_1", "L_mu", "lemma_bound", "err_binary")]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The three commands, on two processes, with the sentinel in every name that a user chooses."""
    home = tmp_path_factory.mktemp(SENTINEL)
    labeled = write_classes(home / f"{SENTINEL}-labeled", {f"{SENTINEL}-a": 20, "[red]b": 20})
    photos = write_classes(home / f"{SENTINEL}-photos", {".": 30}, seed=1)
    for index, path in enumerate(labeled.rglob("*.png")):
        shutil.copy(path, photos / f"{SENTINEL}-{index}.png")
    (photos / f"{SENTINEL}-broken.png").touch()
    git = f"git init -q && git remote add origin /{SENTINEL}.git"
    subprocess.run(git, shell=True, cwd=home, check=True)
    out, cpu = f"{SENTINEL}-run", ["--devices", "2", "--trainer.accelerator", "cpu"]
    commands = [
        ["pretrain", "--data", photos.name, "--labeled", labeled.name, "--out", out, "--epochs", 3],
        ["probe", out, "--data", labeled.name, "--out", f"{out}-probe"],
        ["embed", f"{out}-probe", "--data", photos.name, "--out", "photos.npz"],
    ]
    results = [crl(*command, *cpu, cwd=home, stdin=subprocess.DEVNULL) for command in commands]
    for result in results:
        assert result.returncode == 0, result.stderr
    return home / out, home / f"{out}-probe", results


@pytest.mark.slow
def test_the_main_job_leaves_its_files_and_prints_trained_beside_untrained(job):
    run, probe, results = job
    summary, probed = (json.loads((folder / "summary.json").read_text()) for folder in (run, probe))
    for name in [*SCORES, *(f"untrained/{score}" for score in SCORES)]:
        assert 0 <= summary[name] == probed[name] <= 1
    assert {
        *BOUNDS,
        *(f"monitor/{name}" for name in SCORES + BOUNDS),
        "train/images_per_s",
    } <= summary.keys()
    assert "62 of 70 images" in results[0].stdout
    assert len(re.findall(r"1-shot +\d+\.\d% +[\d.]+-[\d.]+ +\d+\.\d%", results[0].stdout)) == 1
    notices = [line.split()[0] for line in results[0].stderr.splitlines()]
    assert notices == ["Skipping", "step"]
    assert results[1].stderr == ""
    assert np.load(run.parent / "photos.npz")["embeddings"].shape == (70, 512)


@pytest.mark.slow
def test_each_command_is_one_wandb_run_with_the_rows_of_the_csv(job):
    ids = set()
    for folder in job[:2]:
        (offline_run,) = wandb_folders(folder)
        ids.add(offline_run.name.split("-")[-1])
        rows = [
            {
                name.replace("trainer/global_", ""): value
                for name, value in row.items()
                if name[0] != "_"
            }
            for row in read_wandb(offline_run)
        ]
        assert rows == read_metrics(folder)
    assert len(ids) == 2
    assert read_metrics(job[0])[0].keys() >= {f"monitor/{name}" for name in BOUNDS}


@pytest.mark.slow
def test_no_file_or_folder_name_is_in_what_wandb_would_upload(job):
    for folder in job[:2]:
        (offline_run,) = wandb_folders(folder)
        uploaded = [*offline_run.glob("*.wandb"), *(offline_run / "files").rglob("*")]
        content = b"".join(
            os.fsencode(path.name) + path.read_bytes() for path in uploaded if path.is_file()
        )
        assert b"untrained/probe/top1" in content
        assert SENTINEL.encode() not in content


def test_help_lists_the_commands_without_importing_torch():
    command = [sys.executable, "-X", "importtime", ROOT / "train.py", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in ("pretrain", "probe", "embed"))
    assert "torch" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [("pretrain --method latent_class", "--method.block_size"), ("probe", "--penalty")],
)
def test_a_commands_help_lists_its_flags(capsys, arguments, flag):
    with pytest.raises(SystemExit) as stop:
        main([*arguments.split(), "--help"])
    assert stop.value.code == 0
    assert flag in capsys.readouterr().out


@pytest.mark.slow
def test_flags_override_a_file_wherever_they_stand(photos, tmp_path):
    text = "method: latent_class\nmethod.negatives: 2\nseed: 1\noptimizer:\n  lr: 1e-3\nviews:\n"
    (tmp_path / "job.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    flags = f"--seed 2 --method.loss=hinge --config {tmp_path}/job.yaml"
    flags += " --epochs 0 --wandb.mode disabled"
    assert main([*flags.split(), "--data", str(photos), "--out", str(tmp_path / "a")]) == 0
    config = yaml.safe_load((tmp_path / "a" / "config.yaml").read_text())
    assert (config["seed"], config["optimizer"]["lr"]) == (2, 0.001)
    assert {"name": "latent_class", "negatives": 2, "loss": "hinge"}.items() <= config[
        "method"
    ].items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data absent", "absent does not exist"),
        ("--data empty", "holds no images"),
        ("--data job.yaml", "is not a folder of images"),
        ("--data {photos} --labeled one", "only one class, 'only'"),
        ("--data {photos} --labeled one/only", "has no labels"),
        ("--data one/only --method latent_class", "two groups or more"),
        ("--data {photos} --batch_size 73", "larger than the 72 training images"),
        (
            "--data {photos} --batch_size 9 --devices 2 --trainer.accelerator cpu",
            "Use --batch_size 8",
        ),
        ("--data {photos} --out job.yaml", "is a file"),
        ("--data {photos} --out job.yaml/a", "Not a directory"),
        ("--labeled {photos}", "Give --data"),
        ("--config cifar10_cpu", "Give --data"),
        ("--config cifar11", "The recipes are cifar100_latent"),
        ("--config job.yaml", "'epocs' is not accepted"),
        ("--config empty.yaml", "must hold settings"),
        ("--config broken.yaml", "not valid YAML"),
        ("--epoch 3", "unrecognized arguments: --epoch"),
        ("--epochs", "expected one argument"),
        ("--epochs many", "Expected type: int"),
        ("--epochs -1", "epochs is -1; use 0 or more"),
        ("--method absent", "Unknown method absent"),
        ("--method.negatives 2", "unrecognized arguments"),
        ("--method.temperature 0", "use a positive number"),
        ("--views.flip 2", "views.flip is 2.0; use 0 to 1"),
        ("--optimizer.name adam", "adamw"),
        ("--encoder vgg", "Unknown encoder"),
        ("--trainer.num_nodes 2", "need a launcher"),
        ("--trainer.accelerator cuda --devices 99", "99 GPU"),
        ("train", "Unknown command"),
        ("probe --data one", "Give either the --out folder of an earlier run, or --encoder"),
        ("probe empty --data one", "last.ckpt does not exist"),
        ("embed empty --out a.npz", "Give --data"),
        ("embed empty --data one --out one/only/000.png", "ends in .npz"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_nothing(
    photos, tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "one", {"only": 4})
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty.yaml").touch()
    (tmp_path / "job.yaml").write_text("data: one\nepocs: 3")
    (tmp_path / "broken.yaml").write_text("views: [flip")
    before = sorted(tmp_path.rglob("*"))
    assert main(arguments.format(photos=photos).split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_a_non_finite_loss_is_a_short_message(photos, tmp_path, capfd, devices):
    flags = f"--data {photos} --out {tmp_path} --devices {devices}"
    flags += " --optimizer.name sgd --optimizer.lr 1e30"
    assert main([*flags.split(), "--wandb.mode=disabled", "--trainer.accelerator=cpu"]) == 2
    lines = capfd.readouterr().err.splitlines()
    assert re.match(r"crl: Training diverged: .* Lower --optimizer.lr", lines[-1])
    assert len(lines) <= 2


def test_every_command_runs_from_the_command_line(photos, tmp_path, monkeypatch, capsys, brisk):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").symlink_to(photos)
    cpu = "--trainer.accelerator cpu"
    logged = f"{cpu} --wandb.mode disabled"
    lines = {
        "inspect": ("--data photos", "inspect.html"),
        "pretrain": (f"--data photos --max_steps 2 --out a {logged}", "a/report.html"),
        "probe": (f"a --label_curve false --out b {logged}", "b/per_class.csv"),
        "finetune": (f"a --max_steps 2 --out c {logged}", "c/summary.json"),
        "embed": (f"a --data photos --out e.npz {cpu}", "e.npz"),
        "predict": (f"b --data photos --out p.csv {cpu}", "p.csv"),
        "export": ("c --out c.safetensors", "c.safetensors.json"),
        "diagnose": (f"a --out d {cpu}", "d/summary.json"),
        "report": ("a c --out both.html", "both.html"),
    }
    for command, (flags, written) in lines.items():
        assert main([command, *flags.split()]) == 0
        assert (tmp_path / written).stat().st_size
    assert main(["doctor", "--devices", "1", "--image_size", "8", *cpu.split()]) == 0
    assert "all is well" in capsys.readouterr().out
    assert main(["workspace"]) == 2
    assert "wandb login" in capsys.readouterr().err
    assert {*lines, "doctor", "workspace"} == COMMANDS.keys()


@pytest.mark.parametrize("space", ["\t", "\xa0\xa0"])
def test_yaml_that_was_pasted_reads_as_the_clean_file(tmp_path, space):
    text = f"```yaml\ndata: my\xa0photos\nmethod:\n{space}span:{space}3\n{space}gather: no\n```\n"
    (tmp_path / "job.yaml").write_text(text, "utf-8")
    expected = {"data": "my\xa0photos", "method": {"span": 3, "gather": False}}
    assert read_settings(tmp_path / "job.yaml") == expected
