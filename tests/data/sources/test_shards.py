import json
import shutil
import tarfile

import numpy as np
import pytest
import webdataset

from crl_lightning.data import load_corpus
from crl_lightning.data.indexing.data_index import Rules, open_index
from crl_lightning.data.sources import shards
from crl_lightning.data.sources.parts import Parts
from crl_lightning.errors import UserError
from tests.support import all_pixels, encoded, label_names, noise, write_classes, write_tar

IMAGES = noise(12, 8, 8, 3)
A, B, C = map(encoded, IMAGES[:3])


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Three shards from WebDataset's own writer."""
    folder = tmp_path_factory.mktemp("shards")
    with webdataset.ShardWriter(f"{folder}/part-%03d.tar", maxcount=4, verbose=0) as writer:
        for index, image in enumerate(IMAGES):
            sample = {"png": encoded(image), "cls": index, "json": {"group": index // 2}}
            writer.write({"__key__": f"x/{index:04}", "txt": "a caption", "pyd": object, **sample})
    return folder


@pytest.mark.parametrize("given", ["", "part-*.tar", "part-{000..002}.tar"])
def test_webdatasets_shards_are_read_in_place(written, given, cache_dir):
    data_index = open_index(written / given)
    np.testing.assert_array_equal(all_pixels(data_index), IMAGES)
    assert (data_index.labels.tolist(), data_index.classes[10]) == (list(range(12)), "10")
    assert [data_index.groups.names[i] for i in data_index.groups.ids] == list("001122334455")
    assert data_index.images.path(5) == f"{written}/part-001.tar/x/0005.png"
    assert data_index.ignored == {".txt": 12, ".pyd": 12}
    assert (len(list(written.iterdir())), list(cache_dir.iterdir())) == (3, [])


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "tar.xz"])
def test_an_archive_of_a_folder_means_what_the_folder_does(tmp_path, suffix):
    write_classes(tmp_path / "set" / "train", {"NA": 2, "größe 1": 2, ".hidden": 1})
    write_classes(tmp_path / "set" / "test", {"NA": 1}, seed=1)
    (tmp_path / "set" / "test" / "NA" / "link.png").hardlink_to(tmp_path / "set/test/NA/000.png")
    with tarfile.open(tmp_path / f"set.{suffix}", f"w:{suffix[4:]}") as archive:
        archive.add(tmp_path / "set", "./set")
    packed, folder = open_index(tmp_path / f"set.{suffix}"), open_index(tmp_path / "set")
    assert label_names(packed) == label_names(folder)
    assert packed.splits.tolist() == folder.splits.tolist() == [2, 2, 0, 0, 0, 0]
    assert packed.hashes.tolist() == folder.hashes.tolist()


def test_splits_come_from_the_folder_the_shards_name_or_the_sample(tmp_path):
    write_tar(tmp_path / "test" / "0.tar", {"a.png": A, "a.cls": b"cat\n"})
    write_tar(tmp_path / "set-val-01.tar", {"a.png": B})
    notes = json.dumps({"label": "007", "split": "Test"}).encode()
    write_tar(tmp_path / "latest.tar", {"a.PNG": C, "a.json": notes, "b.png": A, "b.cls": b"-1"})
    data_index = open_index(tmp_path)
    assert (data_index.splits.tolist(), label_names(data_index)) == (
        [2, 0, 1, 2],
        ["007", None, None, "cat"],
    )


def test_samples_with_several_images(tmp_path):
    members = {"a.png": A, "a.mask.png": B, "b.left.png": B, "b.right.png": C, "b.cls": b"1"}
    data_index = open_index(
        write_tar(tmp_path / "a.tar", members | {"cat.1.png": A, "cat.2.png": B})
    )
    assert names(data_index) == ["a.png", "b.left.png", "b.right.png", "cat.1.png", "cat.2.png"]
    assert (data_index.groups.rows.tolist(), data_index.groups.ids.tolist()) == ([1, 2], [0, 0])


def names(data_index):
    return [data_index.images.name(row).partition(".tar/")[2] for row in range(len(data_index))]


def test_masks_are_left_out_with_a_warning_and_images_with_dots_are_not(tmp_path, caplog):
    for members, kept in [
        (["0.jpg", "0.png", "1.jpg", "1.png"], ["0.jpg", "1.jpg"]),
        (["0.image.png", "0.seg.png", "0.Depth.png"], ["0.image.png"]),
        (["cat.png", "cat.0.png", "cat.jpg"], ["cat.png", "cat.0.png", "cat.jpg"]),
    ]:
        caplog.clear()
        assert names(open_index(write_tar(tmp_path / "a.tar", dict.fromkeys(members, A)))) == kept
        assert ("Ignoring 2 .png" in caplog.text) == (kept != members)


def test_shards_of_one_name_in_two_folders_share_no_group(tmp_path):
    for folder in ("train", "val"):
        write_tar(
            tmp_path / folder / "drug_test-0.tar", {"0.a.png": A, "0.b.png": B, "0.cls": b"1"}
        )
    data_index = open_index(tmp_path)
    assert data_index.groups.ids.tolist() == data_index.splits.tolist() == [0, 0, 1, 1]


def test_each_split_may_have_a_wrapper_of_its_own(tmp_path):
    write_tar(tmp_path / "train.tar", {"data_train/cat/a.png": A, "data_train/dog/a.png": B})
    write_tar(tmp_path / "test.tar", {"data_test/dog/a.png": C})
    data_index = open_index(tmp_path)
    assert (label_names(data_index), data_index.splits.tolist()) == (
        ["dog", "cat", "dog"],
        [2, 0, 0],
    )
    assert open_index(tmp_path / "test.tar").splits.tolist() == [0]


def test_members_that_point_outside_are_only_names(tmp_path, caplog):
    path = write_tar(
        tmp_path / "in" / "a.tar", {"../up.png": A, f"{tmp_path}/b.png": B, "c.png": b"?"}
    )
    (tmp_path / "private.png").write_bytes(C)
    with tarfile.open(path, "a") as archive:
        link = tarfile.TarInfo("link.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "private.png")
        archive.addfile(link)
    np.testing.assert_array_equal(all_pixels(open_index(path)), IMAGES[:2])
    assert "a.tar/c.png (not an image), a.tar/link.png" in caplog.text
    assert sorted(file.name for file in tmp_path.rglob("*")) == ["a.tar", "in", "private.png"]


@pytest.mark.parametrize(
    ("mode", "length"), [("w", 0), ("w", 700), ("w", 1024), ("w", 1100), ("w:gz", 400)]
)
def test_a_shard_that_is_cut_short_is_named(tmp_path, mode, length):
    path = write_tar(tmp_path / "a.tar", {"a.png": A, "b.png": B, "c.png": C}, mode)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match=r"a\.tar is not a whole tar file"):
        open_index(tmp_path)


def test_a_missing_shard_is_named(written):
    with pytest.raises(UserError, match=r"part-003\.tar does not exist"):
        open_index(written / "part-{000..009}.tar")


def test_a_changed_shard_is_read_again_and_a_full_disk_is_a_clear_error(
    tmp_path, cache_dir, monkeypatch
):
    monkeypatch.setattr(shards, "_REMEMBERED_BYTES", 0)
    for count in (2, 3):
        members = {f"{index}.png": encoded(IMAGES[index + count]) for index in range(count)}
        path = write_tar(tmp_path / "a.tgz", members, "w:gz")
        for _ in range(2):
            np.testing.assert_array_equal(all_pixels(open_index(path)), IMAGES[count : 2 * count])
    assert len([file for file in cache_dir.glob("*/*") if file.name != "lock"]) == 2
    usage = shutil.disk_usage(tmp_path)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match="CRL_CACHE_DIR"):
        open_index(write_tar(tmp_path / "a.tgz", {"a.png": A}, "w:gz"))


def test_keys_that_start_again_give_webdatasets_samples(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "0.tar")) as writer:
        for index, image in enumerate(IMAGES):
            writer.write({"__key__": str(index % 4), "png": encoded(image), "CLS": b"%d" % index})
    theirs = webdataset.WebDataset(str(tmp_path / "0.tar"), shardshuffle=False)
    data_index = open_index(tmp_path)
    assert label_names(data_index) == [sample["cls"].decode() for sample in theirs]
    np.testing.assert_array_equal(all_pixels(data_index), IMAGES)
    assert len(open_index(tmp_path, rules=Rules(literal=True))) == 4


@pytest.mark.parametrize(
    ("layout", "classes"),
    [
        ("shard{shard}/{kind}/1.png", ["cat", "dog"]),
        ("all/{shard}/{kind}/1.png", ["cat", "dog"]),
        ("part-{shard}/{kind}.png", []),
        ("n0{shard}/{kind}.png", ["n00", "n01"]),
        ("n0{shard}/images/{kind}.png", ["n00", "n01"]),
    ],
)
def test_a_folder_around_each_shards_files_is_no_class(tmp_path, layout, classes):
    for shard in range(2):
        names = [layout.format(shard=shard, kind=kind) for kind in ("cat", "dog")]
        write_tar(tmp_path / f"{shard}.tar", dict(zip(names, (A, B), strict=True)))
    assert open_index(tmp_path).classes == classes


@pytest.mark.parametrize(
    ("data", "test"),
    [("files", "files/holdout"), ("tars", "tars/hold*.tar"), ("tars/*.tar", "tars/holdout.tar")],
)
def test_a_possible_test_set_is_refused_until_it_is_the_one_named(tmp_path, data, test):
    (tmp_path / "tars").mkdir()
    for seed, name in enumerate(["train", "holdout"]):
        folder = write_classes(tmp_path / "files" / name, {"a": 5, "b": 5 - seed}, seed=seed)
        with tarfile.open(tmp_path / "tars" / f"{name}.tar", "w") as archive:
            archive.add(folder, name)
    data, other = tmp_path / data, write_classes(tmp_path / "other", {"a": 2, "b": 2}, seed=2)
    for source in (data, Parts(data, val=other), Parts(other, test=data)):
        with pytest.raises(UserError, match="same folders in train/ and holdout/"):
            load_corpus(source)
    labeled = load_corpus(Parts(data, test=tmp_path / test)).labeled
    assert (labeled.classes, np.bincount(labeled.splits).tolist()) == (["a", "b"], [10, 0, 9])
