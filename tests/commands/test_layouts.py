"""What the commands make of a data set's layout, in new runs and in stored ones."""

import csv
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import crl_lightning as crl
from crl_lightning.data import load_corpus
from crl_lightning.data.indexing import data_index
from crl_lightning.data.near import search
from crl_lightning.data.splitting.record import Role
from crl_lightning.errors import UserError
from tests.data.test_near_copies import write_scenes
from tests.support import QUICK, label_names, write_classes, write_topics

pytestmark = pytest.mark.usefixtures("brisk")
JOB = QUICK | {"encoder": "tests.support.TinyNet", "max_steps": 1}


@pytest.fixture
def clips(tmp_path):
    """Two classes of ten clips, each of four frames."""
    for seed, kind in enumerate(("run", "walk")):
        write_classes(tmp_path / "clips" / kind, {f"{kind}{n}": 4 for n in range(10)}, seed=seed)
    return tmp_path / "clips"


@contextmanager
def as_format_5(monkeypatch, *folders):
    """Runs that are made meanwhile read their data, and are stored, as in version 0.5.0."""
    listing = data_index.list_source
    with monkeypatch.context() as patch:
        patch.setattr(search, "_signatures", lambda _, rows: np.zeros((len(rows), 48), np.int8))
        patch.setattr(
            data_index, "list_source", lambda name, coding, _: listing(name, coding, True)
        )
        yield
    for folder in folders:
        saved = torch.load(folder / "last.ckpt", weights_only=True)
        del saved["literal_layouts"]
        for name in ("signatures", "near", "joined", "levels"):
            del saved["split"][name]
        torch.save(saved | {"format_version": 5}, folder / "last.ckpt")
        (folder / "summary.json").unlink()


@pytest.mark.parametrize("use_groups", [False, True])
def test_no_split_divides_a_clip_and_pairs_still_come_from_the_classes(clips, use_groups):
    corpus = load_corpus(clips, use_groups=use_groups)
    assert (corpus.roles.reshape(20, 4) == corpus.roles[::4, None]).all()
    assert len(corpus.rows(Role.TEST)) == 16
    assert (corpus.groups and corpus.groups.names) == (["run", "walk"] if use_groups else None)


def test_a_command_prints_how_it_read_the_data(tmp_path, capsys):
    write_classes(tmp_path / "set" / "seg_train", {"sea": 10, "wood": 12})
    write_classes(tmp_path / "set" / "seg_test", {"sea": 3, "wood": 3}, seed=1)
    write_classes(tmp_path / "set", {"seg_pred": 5}, seed=2)
    (tmp_path / "set" / "notes.pdf").touch()
    run = crl.pretrain(data=tmp_path / "set", out=tmp_path / "a", **JOB)
    probe = crl.probe(run, out=tmp_path / "b", **QUICK)
    printed = capsys.readouterr().out
    assert "data       27 of 33 images" in printed
    lines = "classes    sea (13), wood (15)\nsplits     train (27), test (6)\nignored    1 .pdf\n"
    assert printed.count(lines) == 2
    assert run.summary["data/reported"] == probe.summary["data/reported"] == 6


def test_predictions_read_as_a_manifest(tmp_path):
    data = write_classes(tmp_path / "set", {"=a": 10, "b": 10})
    probe = crl.probe(encoder="small_cnn", data=data, out=tmp_path / "a", **QUICK)
    table = crl.predict(probe, data=data, out=tmp_path / "p.csv", top=2)
    with table.open() as file:
        predicted = [row["class"].lstrip("'") for row in csv.DictReader(file)]
    assert label_names(data_index.open_index(table)) == predicted
    assert set(predicted) == {"=a", "b"}


@pytest.mark.slow
def test_stored_runs_resume_on_their_own_split_but_earn_no_new_certificate(
    clips, tmp_path, monkeypatch
):
    first, tuned = tmp_path / "a", tmp_path / "b"
    with as_format_5(monkeypatch, first, tuned):
        run = crl.pretrain(data=clips, out=first, **JOB)
        crl.finetune(run, unlabeled=clips, out=tuned, max_steps=1, **QUICK)
        roles = run.state.split.roles
    assert (roles == Role.TEST).sum() == 16
    for _ in range(2):
        np.testing.assert_array_equal(crl.pretrain(out=first, **QUICK).state.split.roles, roles)
    assert crl.finetune(out=tuned, **QUICK).summary["data/reported"] == 16

    probe = crl.probe(first, out=tmp_path / "c", **QUICK)
    assert probe.summary["data/reported"] == probe.summary["data/reported_seen"] == 16
    assert "were trained or selected on" in probe.summary["certificate/withheld"]


@pytest.mark.slow
@pytest.mark.parametrize("apart", [False, True])
def test_a_stored_runs_near_copies_cost_it_its_certificate_but_not_its_split(
    tmp_path, monkeypatch, apart
):
    data = write_scenes(tmp_path / "data", range(30), ["half"])
    labeled = write_scenes(tmp_path / "labeled" if apart else data, range(30), ["whole"])
    with as_format_5(monkeypatch, out := tmp_path / "a"):
        run = crl.pretrain(data=data, labeled=labeled, out=out, **JOB | {"encoder": "small_cnn"})
        roles, before = run.state.split.roles, run.summary
    assert "certificate/top1_error" in before
    later = [crl.diagnose(out, out=tmp_path / "b"), crl.probe(out, out=tmp_path / "c", **QUICK)]
    for each in [*later, crl.pretrain(out=out, **QUICK)]:
        assert "near copies" in each.summary["certificate/withheld"]
        assert each.summary["knn/top1"] == before["knn/top1"]
    np.testing.assert_array_equal(crl.Run(out).state.split.roles, roles)


def test_a_folder_that_may_be_the_test_set_is_refused_until_it_is_named(tmp_path):
    data = tmp_path / "set"
    write_classes(data / "train", {"a": 10, "b": 10})
    write_classes(data / "holdout", {"a": 3, "b": 4}, seed=1)
    write_classes(tmp_path / "tuning", {"a": 2, "b": 3}, seed=2)
    with pytest.raises(UserError, match=r"same folders in train/ and holdout/.*--test or --val"):
        crl.pretrain(data=data, out=tmp_path / "a", **JOB)
    named = {"val": tmp_path / "tuning", "test": data / "holdout"}
    run = crl.pretrain(data=data, out=tmp_path / "a", **named, **JOB)
    counts = np.bincount(run.state.split.roles[run.state.split.settled], minlength=4).tolist()
    assert (counts, run.state.split.encoded.sum()) == ([20, 0, 5, 7], 20)
    (run.path / "summary.json").unlink()
    later = [
        crl.pretrain(out=run.path, **QUICK),
        crl.probe(run, out=tmp_path / "b", **QUICK),
        crl.diagnose(run, out=tmp_path / "c"),
        crl.pretrain(init_from=run, out=tmp_path / "d", **QUICK),
        crl.finetune(
            encoder="small_cnn", data=data, max_steps=1, **named, **QUICK, out=tmp_path / "e"
        ),
    ]
    assert [each.summary["data/reported"] for each in later] == [7] * 5


def test_text_takes_a_test_set_too_and_one_without_labels_is_refused(articles, tmp_path):
    test = write_topics(tmp_path / "more", {"ant": 2, "bee": 3, "cow": 4}, seed=5)
    job = QUICK | {"data": articles, "method": "quick_thoughts", "max_steps": 1}
    assert crl.pretrain(test=test, out=tmp_path / "a", **job).summary["data/reported"] == 9
    with pytest.raises(UserError, match="--test has no labels"):
        crl.pretrain(test=test / "ant", out=tmp_path / "b", **job)
