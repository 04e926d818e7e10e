"""Which recipe a job gets, and what recipes and small views do."""

from types import SimpleNamespace

import pytest
import torch

import crl_lightning as crl
from crl_lightning.commands.pretrain_start import PretrainStart
from crl_lightning.config import defaults
from crl_lightning.config.hardware import Hardware
from crl_lightning.config.resolve import resolve_config
from crl_lightning.data import load_corpus
from crl_lightning.reporting.speed import PARTS
from tests.stopping import outcome, stopped_at
from tests.support import QUICK, checkpoint_of

pytestmark = pytest.mark.usefixtures("brisk")


@pytest.fixture(scope="module")
def choose(photos):
    data = load_corpus(photos).data

    def chosen(images=50_000, device="cpu", config=None, **settings):
        request = PretrainStart.read(config, {"data": photos, "image_size": 32} | settings)
        corpus = SimpleNamespace(data=data, pretrain_rows=range(images))
        return resolve_config(request.given, None, corpus, Hardware(device, 1, 1, "32-true"))

    return chosen


@pytest.mark.parametrize(
    ("settings", "encoder", "optimizer"),
    [
        ({}, "whitened_cnn", "muon"),
        ({"config": crl.PretrainConfig(), "max_steps": 600}, "whitened_cnn", "muon"),
        ({"optimizer": {"name": None, "lr": None}, "encoder": None}, "whitened_cnn", "muon"),
        ({"epochs": 0}, "small_cnn", None),
        ({"epochs": 10, "max_steps": 100}, "small_cnn", None),
        ({"epochs": 50}, "small_cnn", None),
        ({"images": 5000}, "small_cnn", None),
        ({"image_size": 64}, "small_cnn", None),
        ({"encoder": "small_cnn"}, "small_cnn", None),
        ({"method": "latent_class"}, "small_cnn", None),
        ({"views.enabled": False}, "small_cnn", None),
        ({"optimizer.lr": 0.001}, "small_cnn", None),
        ({"optimizer.name": "adamw"}, "small_cnn", "adamw"),
        ({"device": "cuda"}, "resnet18", None),
        ({"device": "cuda", "epochs": 200}, "resnet18", "lars"),
        ({"device": "cuda", "epochs": 200, "images": 5000}, "resnet18", None),
        ({"device": "cuda", "image_size": 224, "images": 10**6}, "resnet18", "lars"),
        ({"encoder": "convnext_tiny", "epochs": 200}, "convnext_tiny", None),
        (
            {
                "encoder": "timm:resnet18.a1_in1k",
                "stem": "standard",
                "epochs": 200,
                "images": 10**6,
            },
            "timm:resnet18.a1_in1k",
            None,
        ),
    ],
)
def test_a_recipe_is_the_default_only_for_the_jobs_that_it_was_made_for(
    choose, settings, encoder, optimizer
):
    chosen = choose(**settings)
    assert (chosen.encoder, chosen.optimizer.name) == (encoder, optimizer)
    assert (chosen.views.size is not None) == (optimizer == "muon")


def test_what_the_user_states_overrides_a_default_recipe(choose):
    long = {"device": "cuda", "epochs": 200}
    published = choose(**long)
    assert (published.method["temperature"], published.views.crop_scale) == (0.5, (0.08, 1))
    own = choose(**long, method={"temperature": 0.2}, views={"preset": "overhead"})
    assert (own.method["temperature"], own.views.crop_scale) == (0.2, (0.3, 1))
    assert (own.optimizer.name, own.epochs, own.batch_size) == ("lars", 200, None)


@pytest.mark.slow
def test_the_quick_recipe_trains_on_small_views_resumes_and_is_used_at_full_size(
    photos, tmp_path, monkeypatch
):
    settings = {**QUICK, "data": photos, "method": "tests.stopping.Pairs", "batch_size": 16}
    settings |= {"max_steps": 6, "image_size": 16, "views.size": 12}
    with monkeypatch.context() as patch:
        patch.setenv("VIEWS", str(tmp_path))
        run = crl.pretrain("cifar10_cpu", out=tmp_path / "a", **settings)
    assert torch.load(tmp_path / "0-0").shape[-2:] == (12, 12)
    with stopped_at(monkeypatch, 3):
        crl.pretrain("cifar10_cpu", out=tmp_path / "b", **settings)
    resumed = crl.pretrain(out=tmp_path / "b", **QUICK)
    assert outcome(resumed) == outcome(run)
    encoder, start = run.encoder(), run.state.encoder.untrained
    assert encoder.image_size == 16
    assert torch.equal(encoder.backbone[0].weight, start["backbone.0.weight"])
    assert crl.export(run, out=tmp_path / "e.safetensors").exists()  # which checks itself

    times = {k: v for k, v in resumed.summary.items() if k.startswith("time/") and k.endswith("_s")}
    assert times.keys() == {f"time/{part}_s" for part in PARTS}
    assert resumed.summary["time/advice"] in (resumed.path / "report.html").read_text("utf-8")

    tuned = crl.finetune(run, max_steps=1, out=tmp_path / "c", **QUICK)
    assert checkpoint_of(tuned)["config"]["views"]["size"] is None
    for change, size in (({}, 12), ({"image_size": 32}, None), ({"method": "autoencoder"}, None)):
        assert PretrainStart.read(None, {"init_from": run, **change}).config.views.size == size


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"views.size": 20}, "above the image size. Use 16 or less"),
        ({"views.size": 8, "encoder": "linear"}, "Leave views.size out"),
        ({"views.size": 8, "method": "autoencoder"}, "restores whole images"),
    ],
)
def test_a_view_size_that_cannot_work_is_refused_before_a_run_begins(
    photos, tmp_path, settings, message
):
    with pytest.raises(crl.UserError, match=message):
        crl.pretrain(data=photos, out=tmp_path / "run", **QUICK, **settings)
    assert not (tmp_path / "run").exists()


def test_a_rate_that_names_no_optimiser_is_adamws_after_a_default_recipe_too(
    photos, tmp_path, monkeypatch
):
    monkeypatch.setattr(defaults, "_FEWEST_IMAGES", 0)
    monkeypatch.setattr(defaults, "_QUICK_EXAMPLES", range(1000))
    settings = {"data": photos, "image_size": 32, "batch_size": 16, "epochs": 0, **QUICK}
    chosen = crl.pretrain(out=tmp_path / "a", **settings)
    child = crl.pretrain(init_from=chosen, out=tmp_path / "b", **QUICK)
    named = crl.pretrain("cifar10_cpu", out=tmp_path / "c", **settings)
    assert crl.pretrain(out=chosen.path, **settings).summary == chosen.summary

    def after(parent, **change):
        return (
            PretrainStart.read(None, {"init_from": parent, **change})
            .config.optimizer.completed()
            .name
        )

    for parent in (chosen, child):
        assert after(parent, optimizer={"warmup": 0.2}) == "muon"
        assert after(parent, optimizer={"name": "muon", "lr": 0.01}) == "muon"
        assert (
            after(parent, optimizer={"lr": 0.001}) == after(parent, method="autoencoder") == "adamw"
        )
    assert after(named, optimizer={"lr": 0.001}) == "muon"
