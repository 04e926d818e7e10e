import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crl_lightning.data import load_corpus
from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.data.near.search import NearCopies
from crl_lightning.data.sources.listing import Groups
from crl_lightning.data.splitting.record import Role, SplitRecord
from crl_lightning.data.splitting.splits import split
from crl_lightning.errors import UserError
from tests.support import write_classes, write_csv


def content(corpus, *roles):
    return set(corpus.labeled.hashes[corpus.rows(*roles)].tolist())


def pretrained_on(corpus):
    return set(corpus.data.hashes[corpus.pretrain_rows].tolist())


def folders(corpus, *roles):
    return {Path(corpus.labeled.images.path(row)).parts[-3] for row in corpus.rows(*roles)}


def test_a_stratified_fifth_is_reported_and_never_trained_on(tmp_path):
    corpus = load_corpus(write_classes(tmp_path, {"a": 50, "b": 10, "c": 2, "d": 1}))
    assert np.bincount(corpus.labeled.labels[corpus.rows(Role.TEST)]).tolist() == [10, 2, 1]
    assert np.bincount(corpus.labeled.labels[corpus.rows(Role.MONITOR)]).tolist() == [8, 2]
    assert pretrained_on(corpus) == content(corpus, Role.TRAIN, Role.MONITOR)
    assert not corpus.split.used_labels


def test_the_split_follows_content_and_seed_not_names(photos, tmp_path):
    for index, path in enumerate(sorted(photos.rglob("*.png"), reverse=True)):
        (tmp_path / path.parent.name).mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / path.parent.name / f"{index}.png")
    test_set = content(load_corpus(photos), Role.TEST)
    assert content(load_corpus(tmp_path), Role.TEST) == test_set
    assert content(load_corpus(photos, split_seed=1), Role.TEST) != test_set


@pytest.mark.slow
@pytest.mark.parametrize(
    ("present", "test_set", "monitored"),
    [(["val", "test"], "test", "val"), (["test"], "test", "train"), (["val"], "val", "train")],
)
def test_declared_splits_and_their_copies_are_held_out(tmp_path, present, test_set, monitored):
    for seed, name in enumerate(["train", *present]):
        write_classes(tmp_path / name, {"a": 10, "b": 10}, seed)
    for name in present:
        shutil.copy(tmp_path / name / "a" / "000.png", tmp_path / "train" / "a" / f"{name}.png")
    corpus = load_corpus(tmp_path)
    assert folders(corpus, Role.TEST) == {test_set}
    assert folders(corpus, Role.MONITOR, Role.VALIDATION) == {monitored}
    assert len(corpus.pretrain_rows) == len(corpus.rows(Role.TRAIN, Role.MONITOR)) == 20
    assert not pretrained_on(corpus) & content(corpus, Role.TEST, Role.VALIDATION)


def test_held_out_labelled_images_are_removed_from_a_separate_folder(photos, tmp_path):
    for index, path in enumerate(photos.rglob("*.png")):
        shutil.copy(path, tmp_path / f"{index}.png")
    write_classes(tmp_path, {"test": 5, "more": 7}, seed=1)
    corpus = load_corpus(tmp_path, photos)
    assert len(corpus.pretrain_rows) == 90 - 18 + 7
    assert not pretrained_on(corpus) & content(corpus, Role.TEST)


@pytest.mark.parametrize("source", ["folders", "column", "copy"])
def test_groups_that_are_the_labels_are_split_within_and_marked(photos, tmp_path, source):
    data = labeled = photos
    if source == "column":
        rows = [
            (path, path.parent.name, path.parent.name.upper()) for path in photos.rglob("*.png")
        ]
        data = labeled = write_csv(tmp_path / "m.csv", ["path", "label", "group"], rows)
    elif source == "copy":
        data = shutil.copytree(photos, tmp_path / "copy")
    corpus = load_corpus(data, labeled, use_groups=True)
    assert corpus.split.used_labels
    assert np.bincount(corpus.labeled.labels[corpus.rows(Role.TEST)]).tolist() == [6, 6, 6]
    assert pretrained_on(corpus) == content(corpus, Role.TRAIN)
    assert not load_corpus(data, labeled).split.used_labels


def test_other_images_of_the_same_classes_count_as_using_labels(photos, tmp_path):
    same = write_classes(tmp_path / "same", {"ant": 3, "bee": 3, "cow": 3}, seed=1)
    clips = write_classes(tmp_path / "clips", {"clip1": 3, "clip2": 3}, seed=1)
    assert load_corpus(same, photos, use_groups=True).split.used_labels
    assert not load_corpus(clips, photos, use_groups=True).split.used_labels


def test_a_held_out_frame_takes_its_whole_clip_with_it(photos, tmp_path):
    rows = [(path, f"{path.parent.name}{int(path.stem) // 3}") for path in photos.rglob("*.png")]
    clips = write_csv(tmp_path / "clips.csv", ["path", "group"], rows)
    first_frames = [(path, path.parent.name) for path, _ in rows if int(path.stem) % 3 == 0]
    labeled = write_csv(tmp_path / "labeled.csv", ["path", "label"], first_frames)
    corpus = load_corpus(clips, labeled, use_groups=True)
    assert len(corpus.rows(Role.TEST)) == 6
    assert len(corpus.pretrain_rows) == 90 - 6 * 3
    assert not corpus.split.used_labels
    # A later command on a plain folder still knows the clips.
    later = load_corpus(photos, photos, inherited=corpus.record(pretrained=True))
    assert len(later.rows(Role.TEST)) == 6 * 3
    assert later.test_examples_seen() == 0


@pytest.mark.parametrize("use_groups", [False, True])
def test_a_group_is_known_by_its_name_in_both_files_and_in_later_runs(photos, tmp_path, use_groups):
    paths = sorted(photos.rglob("*.png"))
    rows = [
        (p, f"patient {int(p.stem) % 5}", p.parent.name, "test" * (int(p.stem) % 5 == 0))
        for p in paths
    ]
    data = write_csv(tmp_path / "data.csv", ["path", "group"], [row[:2] for row in rows[::2]])
    labeled = write_csv(tmp_path / "labeled.csv", ["path", "group", "label", "split"], rows[1::2])
    corpus = load_corpus(data, labeled, use_groups=use_groups)
    assert corpus.pretrain_rows.tolist() == [row for row in range(45) if row % 5]
    blind = load_corpus(data, use_groups=use_groups).record(pretrained=True)
    assert load_corpus(labeled, labeled, inherited=blind).test_examples_seen() == 9


@pytest.mark.parametrize("burst", [8, 29])
def test_the_only_group_of_a_class_is_not_mistaken_for_the_class(photos, tmp_path, burst):
    paths = sorted(photos.rglob("*.png"))
    rows = [(p, p.parent.name, f"burst {p.parent.name}" * (int(p.stem) < burst)) for p in paths]
    corpus = load_corpus(write_csv(tmp_path / "m.csv", ["path", "label", "group"], rows))
    for roles in corpus.roles.reshape(3, 30):
        assert len(set(roles[:burst])) == 1


def test_an_image_in_two_class_folders_does_not_stop_the_classes_being_split(tmp_path):
    write_classes(tmp_path, {"a": 20, "b": 5, "c": 20})
    shutil.copy(tmp_path / "b" / "000.png", tmp_path / "c" / "copy.png")
    corpus = load_corpus(tmp_path, use_groups=True)
    assert corpus.split.used_labels
    assert set(corpus.labeled.labels[corpus.rows(Role.TEST)]) == {0, 1, 2}


def test_a_probe_finds_out_that_the_groups_were_its_labels(photos, tmp_path):
    rows = [(path, path.parent.name) for path in photos.rglob("*.png")]
    groups_only = load_corpus(
        write_csv(tmp_path / "m.csv", ["path", "group"], rows), use_groups=True
    )
    others = write_classes(tmp_path / "others", {"ant": 5, "bee": 5}, seed=1)
    assert not groups_only.split.used_labels
    for labeled, seen in [(photos, 18), (others, 0)]:
        later = load_corpus(labeled, labeled, inherited=groups_only.record(pretrained=True))
        assert (later.split.used_labels, later.test_examples_seen()) == (True, seen)


image = st.tuples(st.integers(0, 39), st.integers(-1, 2), st.sampled_from([0] * 12 + [1, 2]))
membership = st.tuples(st.integers(0, 29), st.integers(0, 14))


@pytest.mark.slow
@given(
    st.lists(image, min_size=30, max_size=30), st.lists(membership, max_size=20), st.integers(0, 9)
)
def test_nothing_tied_to_a_held_out_image_is_trained_on(images, memberships, seed):
    hashes, labels, declared = np.array(images).T
    memberships = [*memberships, (0, 99), (1, 99)]
    labels[:2] = 0, 1  # one group of mixed classes, so that the groups are not the labels
    groups = Groups(*np.array(memberships).T, [str(i) for i in range(100)])
    data_index = DataIndex(
        "", None, hashes, hashes, hashes, labels, ["a", "b", "c"], declared, groups
    )
    empty = SplitRecord.empty()
    result = split(data_index, data_index, labels, None, empty, seed, NearCopies.stored_in(empty))

    held = set(hashes[(declared > 0) | np.isin(result.labeled_roles, [Role.VALIDATION, Role.TEST])])
    for _ in memberships:
        tied = {group for row, group in memberships if hashes[row] in held}
        held |= {hashes[row] for row, group in memberships if group in tied}
    trained = (result.data_roles <= Role.MONITOR) | (result.labeled_roles <= Role.MONITOR)
    assert set(hashes[trained]) == set(hashes) - held


def test_a_later_run_keeps_the_split_and_splits_only_new_data(photos, tmp_path):
    first = load_corpus(photos, use_groups=True)
    record = SplitRecord.from_state_dict(first.record(pretrained=True).state_dict())
    grown = shutil.copytree(photos, tmp_path / "grown")
    write_classes(grown, {"ant/new": 10, "bee/new": 10}, seed=1)
    later = load_corpus(grown, grown, split_seed=5, inherited=record)
    for role in (Role.TRAIN, Role.MONITOR, Role.TEST):
        assert content(later, role) & set(first.labeled.hashes) == content(first, role)
    assert len(later.rows(Role.TEST)) == 18 + 4
    assert later.split.used_labels
    assert later.test_examples_seen() == 0


@pytest.mark.parametrize(("pretrained", "seen"), [(20, 0), (30, 18)])
def test_labels_that_come_later_are_reported_on_unseen_images_if_possible(
    photos, tmp_path, pretrained, seen
):
    rows = [[path] for path in photos.rglob("*.png") if int(path.stem) < pretrained]
    record = load_corpus(write_csv(tmp_path / "m.csv", ["path"], rows)).record(pretrained=True)
    later = load_corpus(photos, photos, inherited=record)
    assert (len(later.rows(Role.TEST)), later.test_examples_seen()) == (18, seen)


def test_a_class_only_in_test_is_an_error(tmp_path):
    write_classes(tmp_path / "train", {"cat": 5, "dog": 5})
    write_classes(tmp_path / "test", {"cat": 2, "dogs": 2}, seed=1)
    with pytest.raises(UserError, match="'dogs' is held out"):
        load_corpus(tmp_path)


@pytest.mark.parametrize("counts", [{"only": 6}, dict.fromkeys("abcdef", 1)])
def test_unusable_labels_are_an_error_only_when_they_were_asked_for(tmp_path, caplog, counts):
    corpus = load_corpus(write_classes(tmp_path, counts))
    assert (corpus.has_labels, len(corpus.pretrain_rows)) == (False, 6)
    assert "will not be scored" in caplog.text
    with pytest.raises(UserError, match=r"only one class|can be held out"):
        load_corpus(tmp_path, tmp_path)
