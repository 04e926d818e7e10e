import shutil

import numpy as np
import pytest

import crl_lightning as crl
from crl_lightning.cli import main
from crl_lightning.data import LabeledDataModule, UnlabeledDataModule, load_corpus
from crl_lightning.data.splitting.record import Role
from crl_lightning.methods import LinearProbe, SimCLR
from tests.stopping import outcome, stopped_at
from tests.support import QUICK, checkpoint_of, plain_trainer, same_weights, write_classes

pytestmark = pytest.mark.usefixtures("brisk")


@pytest.fixture(scope="module")
def first(photos, tmp_path_factory):
    settings = {"encoder": "small_cnn", "max_steps": 3, "method.temperature": 0.4}
    settings |= {"views.flip": 0.25, "optimizer.lr": 0.002, "split_seed": 5}
    return crl.pretrain(data=photos, out=tmp_path_factory.mktemp("first"), **settings, **QUICK)


def held_out(run):
    return set(run.state.split.hashes[run.state.split.roles == Role.TEST])


@pytest.mark.slow
def test_it_starts_from_the_weights_and_the_settings_of_the_run(first, tmp_path, capsys):
    copy = crl.pretrain(init_from=first, epochs=0, out=tmp_path / "a", **QUICK)
    assert same_weights(copy.state.weights, first.state.weights)
    longer = crl.pretrain(init_from=first.checkpoint_path, epochs=2, out=tmp_path / "b", **QUICK)
    old, new = checkpoint_of(first)["config"], checkpoint_of(longer)["config"]
    changed = {name for name in new if new[name] != old[name]}
    assert changed == {"out", "init_from", "epochs", "max_steps", "seed"}
    assert longer.summary["untrained/knn/top1"] == first.summary["knn/top1"]
    assert "at the start" in longer.summary["verdict/text"]
    assert "certificate/top1_error" in longer.summary
    assert "the trained weights that this run started from" in capsys.readouterr().out
    again = crl.pretrain(longer.path / "config.yaml", out=tmp_path / "c")
    assert outcome(again) == outcome(longer)


def test_other_kinds_of_settings_take_their_own_defaults(first, tmp_path, capsys):
    changes = {"method.name": "latent_class", "method.output_dim": 4, "optimizer.name": "lars"}
    changes |= {"views.preset": "grey", "image_size": 24, "epochs": 0}
    run = crl.pretrain(init_from=first, out=tmp_path, **changes, **QUICK)
    config = checkpoint_of(run)["config"]
    assert (config["method"]["temperature"], config["optimizer"]["lr"]) == (0.2, 0.3)
    assert (config["views"]["flip"], config["views"]["grayscale"]) == (0.25, 0)
    assert same_weights(run.encoder().state_dict(), first.encoder().state_dict())
    assert "with a new head" in capsys.readouterr().out


@pytest.mark.slow
def test_more_data_keeps_the_split_and_resumes_without_the_first_run(
    first, photos, tmp_path, monkeypatch
):
    more = shutil.copytree(photos, tmp_path / "more")
    for name in ("ant", "bee"):
        write_classes(more / name, {"new": 10}, seed=len(name) + ord(name[0]))
    parent = shutil.copytree(first, tmp_path / "parent")
    settings = {**QUICK, "init_from": parent / "last.ckpt", "data": more, "split_seed": 9}
    settings |= {"method": "tests.stopping.Pairs"}
    straight = crl.pretrain(out=tmp_path / "a", **settings)
    assert held_out(first) < held_out(straight)
    assert straight.summary["data/reported_seen"] == 0
    with stopped_at(monkeypatch, 2):
        crl.pretrain(out=tmp_path / "b", **settings)
    with pytest.raises(crl.UserError, match="its init_from is"):
        crl.pretrain(out=tmp_path / "b", init_from=straight)
    with stopped_at(monkeypatch, 3):
        crl.pretrain(out=tmp_path / "b", init_from=first, **QUICK)  # the same run in another place
    shutil.rmtree(parent)
    assert outcome(crl.pretrain(out=tmp_path / "b", **settings)) == outcome(straight)


@pytest.mark.slow
def test_used_labels_and_an_unknown_history_are_handed_down(first, tmp_path):
    own = crl.pretrain(init_from=first, out=tmp_path / "a", method="tests.stopping.Groups", **QUICK)
    probe = crl.probe(own, out=tmp_path / "b", **QUICK)
    child = crl.pretrain(init_from=probe, out=tmp_path / "c", method="simclr", **QUICK)
    for run in (child, crl.probe(child, out=tmp_path / "d", **QUICK)):
        assert run.summary["used_labels"]
        assert "the method that you supplied" in run.summary["certificate/withheld"]


def test_flags_and_config_objects_know_the_inherited_method(first, tmp_path):
    groups = crl.pretrain(
        init_from=first, method="latent_class", epochs=0, out=tmp_path / "a", **QUICK
    )
    flags = ["--init_from", groups.path, "--method.block_size", 2, "--out", tmp_path / "b"]
    assert main([*map(str, flags), "--wandb.mode", "disabled"]) == 0
    config = crl.PretrainConfig(init_from=str(tmp_path / "b"), out=str(tmp_path / "c"))
    stored = checkpoint_of(crl.pretrain(config, **QUICK))["config"]
    assert (stored["method"]["block_size"], stored["seed"]) == (2, 3)


def test_mistakes_are_named(first, tmp_path):
    with pytest.raises(crl.UserError, match="brings its own encoder, small_cnn"):
        crl.pretrain(init_from=first, encoder="resnet18", out=tmp_path)
    with pytest.raises(crl.UserError, match=r"absent\.ckpt does not exist"):
        crl.pretrain(init_from=tmp_path / "absent.ckpt", out=tmp_path)
    with pytest.raises(crl.UserError, match="its init_from is None"):
        crl.pretrain(init_from=first, out=first.path)


def test_under_a_users_trainer_an_encoder_remembers_both_trainings(first, photos, tmp_path):
    encoder, other = first.encoder().train(), write_classes(tmp_path, {".": 8}, seed=7)
    data = UnlabeledDataModule(other, image_size=16)
    plain_trainer(max_steps=1).fit(SimCLR(encoder), data)
    assert encoder.split.trained.sum() == first.state.split.trained.sum() + 8
    labeled = LabeledDataModule(photos, image_size=16)
    plain_trainer(max_epochs=1).fit(LinearProbe(encoder, 3), labeled)
    np.testing.assert_array_equal(labeled.corpus.roles, load_corpus(photos, split_seed=5).roles)
