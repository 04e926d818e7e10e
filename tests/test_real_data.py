"""Default settings must learn something from real images."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import crl_lightning
from crl_lightning.networks import build_encoder, to_float
from tests.support import QUICK, crl, wandb_folders, wandb_records

pytestmark = pytest.mark.slow


def test_the_default_job_learns_digits_with_no_arguments(tmp_path):
    result = crl(cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert [line for line in result.stderr.splitlines() if not line.startswith("step ")] == []
    summary = json.loads((tmp_path / "runs" / "simclr-1" / "summary.json").read_text())
    assert summary["fewshot/1"] >= 0.8
    assert summary["bound/L_mu"] <= summary["bound/lemma_bound"] < summary["bound/ell0"]
    assert summary["verdict"] in ("learning", "plateaued")
    assert summary["verdict/gain"] > summary["verdict/noise"] > 0
    assert summary["health/retrieval"] > 5 * summary["untrained/health/retrieval"]
    assert summary["certificate/top1_error"] < 0.05
    assert not wandb_records(wandb_folders(tmp_path / "runs" / "simclr-1")[0], "alert")


def test_flowers_on_two_processes(real_data, tmp_path):
    flowers, two = real_data("flowers"), {**QUICK, "devices": 2}
    run = crl_lightning.pretrain(data=flowers, out=tmp_path / "a", epochs=5, **two)
    assert run.summary["fewshot/5"] > run.summary["untrained/fewshot/5"] + 0.04
    probed = crl_lightning.probe(run, out=tmp_path / "b", **QUICK)
    assert abs(probed.summary["probe/top1"] - run.summary["probe/top1"]) <= 2.01 / 90
    arrays = np.load(crl_lightning.embed(run, data=flowers, out=tmp_path / "e.npz"))
    assert arrays["embeddings"].shape == (450, 512)
    assert all(
        arrays["classes"][i] in path
        for i, path in zip(arrays["labels"], arrays["paths"], strict=True)
    )


def test_cifar10(real_data, tmp_path):
    run = crl_lightning.pretrain(
        "cifar10_cpu", data=real_data("cifar10") / "test", out=tmp_path, epochs=2, **QUICK
    )
    for name in ("probe/top1", "knn/top1", "fewshot/5"):
        assert run.summary[name] > run.summary[f"untrained/{name}"] + 0.04
    assert run.summary["verdict"] == "learning"
    assert run.summary["bound/best/L_mu"] < run.summary["bound/best/lemma_bound"] < 0.69
    assert run.summary["bound/best/CE"] < run.summary["bound/best/CE_bound"] < 2.3


def test_the_fixed_first_layer_nearly_whitens_photos(real_data):
    paths = sorted(real_data("flowers").glob("*/*.jpg"))[::5]
    pixels = np.stack([Image.open(path).convert("RGB").resize((32, 32)) for path in paths])
    encoder = build_encoder("whitened_cnn", 32)
    images, filters = (
        encoder.normalized(to_float(torch.from_numpy(pixels))),
        encoder.backbone[0].weight,
    )
    strongest, negated = filters.chunk(2)
    assert torch.equal(strongest, -negated)

    def condition(filters):
        outputs = torch.nn.functional.conv2d(images, filters).transpose(0, 1).flatten(1)
        return torch.linalg.cond(outputs.cov())

    drawn = torch.randn(strongest.shape, generator=torch.Generator().manual_seed(0))
    assert condition(strongest) < 30 < 300 < condition(drawn)
