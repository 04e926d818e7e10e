import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from crl_lightning.data.indexing import scan
from crl_lightning.data.indexing.data_index import open_index
from crl_lightning.data.sources.files import Files
from crl_lightning.errors import UserError
from tests.support import write_classes, write_image


def entries(data_index, root):
    names = [*data_index.classes, None]
    return [
        (Path(data_index.images.path(row)).relative_to(root).as_posix(), names[label], int(split))
        for row, (label, split) in enumerate(zip(data_index.labels, data_index.splits, strict=True))
    ]


def test_hidden_and_foreign_files_change_neither_classes_nor_counts(tmp_path, caplog):
    write_classes(tmp_path, {"a": 2, "b": 3})
    clean = entries(open_index(tmp_path), tmp_path)
    write_classes(tmp_path, {".ipynb_checkpoints": 2, "a/.thumbs": 1, "__MACOSX": 1})
    (tmp_path / "a" / "._000.png").write_bytes(b"resource fork")
    (tmp_path / "a" / "notes.txt").write_text("not an image")
    (tmp_path / "empty").mkdir()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    (tmp_path / "b" / "above").symlink_to(tmp_path.parent)
    (tmp_path / "b" / "itself").symlink_to(tmp_path / "b" / "itself")
    data_index = open_index(tmp_path)
    assert data_index.classes == ["a", "b"]
    assert entries(data_index, tmp_path) == clean
    assert not caplog.text


@pytest.mark.parametrize(
    "expected",
    [
        [("a.png", None, 0), ("b.JPG", None, 0)],
        [("007/x/a.png", "007", 0), ("größe 1/a.png", "größe 1", 0), ("z.png", None, 0)],
        [("bus/a.png", "bus", 0), ("train/a.png", "train", 0)],
        [("train/cat/a.png", "cat", 0), ("unlabeled/a.png", None, 0)],
        [("Test/a.png", None, 2), ("extra/a.png", None, 0), ("train/cat/a.png", "cat", 0)],
        [("forged/a.png", "forged", 0), ("valid/a.png", "valid", 0)],
        [("test/valid/a.png", "valid", 2), ("train/test/a.png", "test", 0)],
        [("cat/test/a.png", "cat", 2), ("cat/train/a.png", "cat", 0), ("dog/val/a.png", "dog", 1)],
        [("cat/a.png", "cat", 0), ("valid/cat/a.png", "cat", 1)],
    ],
)
def test_folder_layouts(tmp_path, expected):
    for seed, (path, _, _) in enumerate(expected):
        write_image(tmp_path / path, seed)
    assert entries(open_index(tmp_path), tmp_path) == expected


def test_a_class_missing_from_test_does_not_shift_the_others(tmp_path):
    write_classes(tmp_path / "train", {"a": 1, "b": 1, "c": 1})
    write_classes(tmp_path / "test", {"c": 1}, seed=1)
    (tmp_path / "test" / "a").mkdir()
    assert open_index(tmp_path).labels.tolist() == [2, 0, 1, 2]


@pytest.mark.parametrize("last_size", [(16, 16), (16, 20), (80, 80)])
def test_unreadable_files_are_named_and_the_rest_keep_their_pixels(tmp_path, caplog, last_size):
    write_classes(tmp_path, {"a": 3, "b": 3})
    write_image(tmp_path / "b" / "last.png", 9, size=last_size)
    whole = write_image(tmp_path / "a" / "001-cut.jpg", 1, size=(64, 64)).read_bytes()
    (tmp_path / "a" / "001-cut.jpg").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "a" / "00.png").touch()
    (tmp_path / "b" / "page.jpg").write_text("<html>")
    data_index = open_index(tmp_path)
    assert data_index.labels.tolist() == [0, 0, 0, 1, 1, 1, 1]
    for name in ("3 unreadable", "001-cut.jpg", "00.png (empty)", "page.jpg (not an image)"):
        assert name in caplog.text
    for row in range(len(data_index)):
        with Image.open(data_index.images.path(row)) as expected:
            np.testing.assert_array_equal(data_index.images.open(row), expected)


def test_too_many_unreadable_files_stop_the_run(tmp_path):
    write_classes(tmp_path, {"a": 20})
    for index in range(11):
        (tmp_path / f"broken{index}.png").touch()
    with pytest.raises(UserError, match=r"11 of the 31 images .* broken0.png"):
        open_index(tmp_path)


def test_a_scan_in_worker_processes_keeps_the_order(tmp_path, monkeypatch):
    write_classes(tmp_path, {"a": 300, "b": 300}, size=(4, 4))
    monkeypatch.setattr(scan, "_CHUNK", 100)
    shutil.copy(tmp_path / "a" / "007.png", tmp_path / "b" / "299.png")
    data_index = open_index(tmp_path)
    assert np.flatnonzero(data_index.hashes == data_index.hashes[7]).tolist() == [7, 599]
    with Image.open(tmp_path / "b" / "100.png") as expected:
        np.testing.assert_array_equal(data_index.images.pixels[400], expected)


def test_things_that_are_not_files_are_named_and_never_opened(tmp_path, caplog):
    write_classes(tmp_path, {".": 3})
    os.mkfifo(tmp_path / "pipe.png")
    (tmp_path / "dangling.png").symlink_to(tmp_path / "gone")
    (tmp_path / "loop.png").symlink_to(tmp_path / "loop.png")
    (tmp_path / "IMG_1.HEIC").touch()
    assert len(open_index(tmp_path)) == 3
    for text in ("pipe.png (not a file)", "dangling.png (No such", "loop.png (Too many", "1 .heic"):
        assert text in caplog.text


@pytest.fixture
def reads(monkeypatch, cache_dir):
    """The names of the files that are read, of sources that all count as worth remembering."""
    names, read = [], Files.read
    monkeypatch.setattr(scan, "REMEMBERED_FILES", 0)
    monkeypatch.setattr(scan, "_SETTLED_NS", 0)
    monkeypatch.setattr(Files, "read", lambda self, i: names.append(self.name(i)) or read(self, i))
    return names


def test_a_second_scan_reads_only_what_changed_even_with_its_size_and_time_kept(tmp_path, reads):
    paths = [write_image(tmp_path / f"{seed}.bmp", seed, size=(80, 80)) for seed in range(4)]
    first = open_index(tmp_path)
    assert len(reads) == 4
    reads.clear()
    assert open_index(tmp_path).hashes.tolist() == first.hashes.tolist()
    assert not reads

    before = paths[1].stat()
    time.sleep(0.02)  # the file system's clock ticks this slowly
    paths[1].write_bytes(paths[2].read_bytes())
    os.utime(paths[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert open_index(tmp_path).hashes.tolist() == first.hashes[[0, 2, 2, 3]].tolist()
    assert reads == ["1.bmp"]


def test_a_damaged_or_unusable_cache_changes_nothing(
    tmp_path, reads, cache_dir, monkeypatch, caplog
):
    data = write_classes(tmp_path / "data", {".": 3}, size=(80, 80))
    expected = open_index(data).hashes.tolist()
    for file in cache_dir.glob("*/*"):
        file.write_bytes(file.read_bytes()[:150])
    assert open_index(data).hashes.tolist() == expected
    for place, cause in ((data / "cache", "inside the data"), (data.parent / "a", "Cannot write")):
        (tmp_path / "a").touch()
        monkeypatch.setenv("CRL_CACHE_DIR", str(place))
        assert open_index(data).hashes.tolist() == expected
        assert cause in caplog.text
    assert len(list(data.iterdir())) == 3


def test_links_to_one_file_are_read_once_and_are_copies(tmp_path, reads):
    original = write_image(tmp_path / "a.bmp", 0, size=(80, 80))
    (tmp_path / "b.bmp").symlink_to(original)
    (tmp_path / "c.bmp").hardlink_to(original)
    data_index = open_index(tmp_path)
    assert (len(data_index), len(set(data_index.hashes)), reads) == (3, 1, ["a.bmp"])


def test_a_scan_of_headers_finds_the_same_sizes_and_hashes(real_data, monkeypatch):
    whole = open_index(real_data("formats"))
    monkeypatch.setattr(scan, "DECODED_FILES", 0)
    quick = open_index(real_data("formats"))
    assert (whole.decoded, quick.decoded) == (True, False)
    np.testing.assert_array_equal(quick.images.sizes, whole.images.sizes)
    np.testing.assert_array_equal(quick.hashes, whole.hashes)
