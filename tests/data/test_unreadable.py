"""Images that turn out to be unreadable only when they are loaded."""

import shutil

import numpy as np
import pytest

import crl_lightning as crl
from crl_lightning.data import LatentClassDataModule, UnlabeledDataModule
from crl_lightning.data.indexing import scan
from crl_lightning.data.modules.pretraining import _Batches
from tests.support import QUICK, TinyNet, read_metrics, write_classes

SIZE = (70, 130)


def cut(*paths):
    for path in paths:
        path.write_bytes(path.read_bytes()[:2000])


@pytest.mark.parametrize("batch_size", [4, 16])
def test_a_tuple_with_one_gives_way_to_another_on_any_number_of_ranks(tmp_path, batch_size):
    write_classes(tmp_path, {"a": 14, "b": 14}, size=SIZE)
    data = LatentClassDataModule(tmp_path, image_size=8, batch_size=batch_size, preload=False)
    data_index, broken = data.corpus.data, data.sampler.rows[[0, -1]]
    cut(*(tmp_path / data_index.images.name(row) for row in broken))
    skipped = set()
    for epoch in range(8):
        whole = _Batches(data, 0, 1)[epoch, 0]
        rows = whole.rows.view(2, batch_size).numpy()
        assert whole.inputs.shape == (2 * batch_size, 8, 8, 3)
        assert np.isin(rows, np.setdiff1d(data.sampler.rows, broken)).all()
        assert (data_index.labels[rows[0]] == data_index.labels[rows[1]]).all()
        halves = [_Batches(data, rank, 2)[epoch, 0].rows.view(2, -1) for rank in range(2)]
        np.testing.assert_array_equal(np.hstack(halves), rows)
        skipped |= {problem.split()[0] for problem in whole.skipped}
    assert skipped == {data_index.images.name(row) for row in broken}


def test_too_many_stop_training_and_are_listed(tmp_path):
    write_classes(tmp_path, {".": 60}, size=SIZE)
    data = UnlabeledDataModule(tmp_path, image_size=8, batch_size=4, preload=False, workers=1)
    cut(*sorted(tmp_path.iterdir())[:11])
    with pytest.raises(crl.UserError, match=r"11 of the 60 images .*010\.png \(.*truncated"):
        list(data.train_dataloader())
    shutil.rmtree(tmp_path)
    with pytest.raises(crl.UserError, match="have become unreadable"):
        list(data.train_dataloader())


@pytest.mark.slow
def test_a_run_on_two_ranks_skips_names_and_counts_them(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(scan, "DECODED_FILES", 0)  # as in a large source, only headers are checked
    write_classes(tmp_path / "data" / "train", {"a": 12, "b": 12}, size=SIZE)
    write_classes(tmp_path / "data" / "test", {"a": 4, "b": 4}, seed=1, size=SIZE)
    cut(tmp_path / "data/train/a/003.png", tmp_path / "data/test/b/001.png")
    settings = {"encoder": TinyNet(), "image_size": 8, "batch_size": 8, "epochs": 2, "devices": 2}
    run = crl.pretrain(data=tmp_path / "data", out=tmp_path / "run", **settings, **QUICK)
    assert (run.summary["data/unreadable"], run.summary["data/reported"]) == (2, 7)
    assert read_metrics(run.path)[-1]["step"] == 6
    assert "train/a/003.png (image file is truncated" in capfd.readouterr().err
    arrays = np.load(crl.embed(run, data=tmp_path / "data" / "test", out=tmp_path / "e.npz"))
    assert [path[-9:-4] for path in arrays["paths"]][4:] == ["b/000", "b/002", "b/003"]
    assert (len(arrays["embeddings"]), arrays["labels"].tolist()) == (7, [0] * 4 + [1] * 3)
