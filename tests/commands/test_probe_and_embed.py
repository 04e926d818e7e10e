import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import linear_model, pipeline, preprocessing

import crl_lightning as crl
from crl_lightning.data.indexing.data_index import open_index
from crl_lightning.data.indexing.embeddings import read_embeddings
from crl_lightning.data.splitting.record import Role
from tests.support import QUICK, checkpoint_of, same_weights, write_classes, write_csv, write_image

FP32 = {**QUICK, "trainer.precision": "32-true"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A short run on digits, which are not all easy."""
    return crl.pretrain(out=tmp_path_factory.mktemp("run"), max_steps=5, split_seed=7, **FP32)


@pytest.mark.slow
def test_a_probe_reuses_the_runs_split_and_serves_as_a_run_itself(run, tmp_path):
    probed = crl.probe(run, out=tmp_path / "a", **FP32)
    again = crl.probe(probed.checkpoint_path, out=tmp_path / "b", **FP32)
    rerun = crl.probe(config=probed.path / "config.yaml", out=tmp_path / "c")
    for name, value in probed.summary.items():
        assert again.summary[name] == rerun.summary[name] == value, name
        assert name == "step" or "labels/" in name or run.summary[name] == value, name
    assert same_weights(again.encoder().state_dict(), run.encoder().state_dict())
    assert same_weights(again.state.history().head, run.state.history().head)
    assert checkpoint_of(again)["pretraining"]["config"] == checkpoint_of(run)["config"]


@pytest.mark.slow
def test_scikit_learn_gets_the_reported_accuracy_from_the_embeddings(run, tmp_path):
    arrays = np.load(crl.embed(run, data="sklearn:digits", out=tmp_path / "e.npz"))
    features, labels = arrays["embeddings"].astype(float), arrays["labels"]
    held = np.isin(
        open_index("sklearn:digits").hashes,
        run.state.split.hashes[run.state.split.roles == Role.TEST],
    )
    strength = 1 / (run.summary["probe/penalty"] * (~held).sum())
    reference = pipeline.make_pipeline(
        preprocessing.StandardScaler(),
        linear_model.LogisticRegression(C=strength, solver="newton-cg", tol=1e-8),
    ).fit(features[~held], labels[~held])
    accuracy = reference.score(features[held], labels[held])
    assert run.summary["probe/top1"] == pytest.approx(accuracy, abs=1.01 / held.sum())
    assert "paths" not in arrays


@pytest.mark.slow
def test_embed_writes_every_readable_input_in_order_without_pickle(run, tmp_path):
    paths = [
        write_image(tmp_path / f"{name}.png", seed) for seed, name in enumerate(["z", "größe", "a"])
    ]
    rows = [
        ("z.png", "b", "test"),
        ("absent.png", "a", ""),
        ("größe.png", "", ""),
        ("a.png", "NA", ""),
    ]
    manifest = write_csv(tmp_path / "m.csv", ["path", "label", "split"], rows)
    arrays = np.load(crl.embed(run, data=manifest, out=tmp_path / "new" / "e.npz", batch_size=2))
    assert arrays["paths"].tolist() == list(map(str, paths))
    assert (arrays["labels"].tolist(), arrays["classes"].tolist()) == ([1, -1, 0], ["NA", "b"])
    images = torch.tensor(np.array([Image.open(path) for path in paths])).permute(0, 3, 1, 2) / 255
    np.testing.assert_allclose(arrays["embeddings"], run.encoder()(images).detach(), atol=1e-5)


@pytest.mark.slow
def test_embed_replaces_embeddings_and_nothing_else(run, photos, tmp_path):
    ours, mine = tmp_path / "ours.npz", tmp_path / "mine.npz"
    for data, count in ((photos / "ant", 30), (photos, 90)):
        assert len(np.load(crl.embed(run, data=data, out=ours))["embeddings"]) == count
    for arrays in ({"embeddings": [[0]], "labels": [1]}, np.load(ours)):
        np.savez(mine, **arrays)
        before = mine.read_bytes()
        with pytest.raises(crl.UserError, match="something other than the output of crl embed"):
            crl.embed(run, data=photos, out=mine)
        assert mine.read_bytes() == before


@pytest.mark.slow
def test_embed_keeps_copies_and_group_mates_of_held_out_images_out_of_train(run, tmp_path, brisk):
    splits = ["train"] * 12 + ["val"] * 2 + ["test"] * 2
    rows = [
        (write_image(tmp_path / f"{n}.png", n), "ab"[n % 2], split, f"group {n}")
        for n, split in enumerate(splits)
    ]
    rows += [
        (write_image(tmp_path / "copy of test.png", 15), "b", "train", ""),
        (write_image(tmp_path / "mate of val.png", 20), "a", "train", "group 12"),
        (write_image(tmp_path / "unlabelled copy of test.png", 14), "", "", ""),
        (write_image(tmp_path / "unlabelled.png", 21), "", "", ""),
    ]
    manifest = write_csv(tmp_path / "m.csv", ["path", "label", "split", "group"], rows)
    file = crl.embed(run, data=manifest, out=tmp_path / "e.npz")
    assert np.load(file)["split"].tolist() == [*splits, *["unused"] * 3, "train"]
    probed = crl.probe(embeddings=file, out=tmp_path / "a", **QUICK)
    assert probed.summary["data/reported"] == 2
    data_index = read_embeddings(file).data_index
    assert data_index.labels.tolist() == [0, 1] * 8 + [-1] * 4


def test_scores_on_images_that_pretraining_saw_say_so(photos, tmp_path, capsys):
    unlabeled = write_csv(tmp_path / "m.csv", ["path"], [[path] for path in photos.rglob("*.png")])
    run = crl.pretrain(data=unlabeled, out=tmp_path / "a", max_steps=1, **QUICK)
    assert (
        crl.probe(run, data=photos, out=tmp_path / "b", **QUICK).summary["data/reported_seen"] == 18
    )
    assert "may be optimistic" in capsys.readouterr().out


@pytest.mark.slow
def test_used_labels_is_inherited_by_a_probe_on_other_data(photos, tmp_path, capsys):
    run = crl.pretrain(data=photos, method="latent_class", out=tmp_path / "a", max_steps=1, **QUICK)
    other = write_classes(tmp_path / "other", {"x": 5, "y": 5}, seed=1)
    assert crl.probe(run, data=other, out=tmp_path / "b", **QUICK).summary["used_labels"] is True
    assert capsys.readouterr().out.count("(used labels)") == 2


@pytest.mark.slow
def test_a_checkpoint_that_is_not_whole_or_not_ours_is_refused(run, tmp_path):
    path, whole = tmp_path / "last.ckpt", run.checkpoint_path.read_bytes()
    renamed = {
        key.replace("backbone", "_orig_mod"): value for key, value in run.state.weights.items()
    }
    for content, message in [
        (whole[: len(whole) // 2], "damaged"),
        (b"", "damaged"),
        (b"some text", "damaged"),
        ({"path": tmp_path}, "damaged"),
        ({"state_dict": {}}, "not written by crl"),
        (checkpoint_of(run) | {"format_version": 99}, "Upgrade"),
        (checkpoint_of(run) | {"state_dict": renamed}, "Missing key"),
    ]:
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
        with pytest.raises(crl.UserError, match=message):
            crl.Run(tmp_path).encoder()
