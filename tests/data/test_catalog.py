import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from crl_lightning.data.catalog import open_catalog
from crl_lightning.errors import UserError
from tests.support import write_classes, write_image


def entries(catalog, root):
    names = [*catalog.classes, None]
    return [
        (Path(catalog.images.path(row)).relative_to(root).as_posix(), names[label], int(split))
        for row, (label, split) in enumerate(zip(catalog.labels, catalog.splits, strict=True))
    ]


def test_hidden_and_foreign_files_change_neither_classes_nor_counts(tmp_path, caplog):
    write_classes(tmp_path, {"a": 2, "b": 3})
    clean = entries(open_catalog(tmp_path), tmp_path)
    write_classes(tmp_path, {".ipynb_checkpoints": 2, "a/.thumbs": 1, "__MACOSX": 1})
    (tmp_path / "a" / "._000.png").write_bytes(b"resource fork")
    (tmp_path / "a" / "notes.txt").write_text("not an image")
    (tmp_path / "empty").mkdir()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    catalog = open_catalog(tmp_path)
    assert catalog.classes == ["a", "b"]
    assert entries(catalog, tmp_path) == clean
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
    assert entries(open_catalog(tmp_path), tmp_path) == expected


def test_a_class_missing_from_test_does_not_shift_the_others(tmp_path):
    write_classes(tmp_path / "train", {"a": 1, "b": 1, "c": 1})
    write_classes(tmp_path / "test", {"c": 1}, seed=1)
    (tmp_path / "test" / "a").mkdir()
    assert open_catalog(tmp_path).labels.tolist() == [2, 0, 1, 2]


@pytest.mark.parametrize("last_size", [(16, 16), (16, 20), (80, 80)])
def test_unreadable_files_are_named_and_the_rest_keep_their_pixels(tmp_path, caplog, last_size):
    write_classes(tmp_path, {"a": 3, "b": 3})
    write_image(tmp_path / "b" / "last.png", 9, size=last_size)
    whole = write_image(tmp_path / "a" / "001-cut.jpg", 1, size=(64, 64)).read_bytes()
    (tmp_path / "a" / "001-cut.jpg").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "a" / "00.png").touch()
    (tmp_path / "b" / "page.jpg").write_text("<html>")
    catalog = open_catalog(tmp_path)
    assert catalog.labels.tolist() == [0, 0, 0, 1, 1, 1, 1]
    for name in ("3 unreadable", "001-cut.jpg", "00.png (empty)", "page.jpg (not an image)"):
        assert name in caplog.text
    for row in range(len(catalog)):
        with Image.open(catalog.images.path(row)) as expected:
            np.testing.assert_array_equal(catalog.images.open(row), expected)


def test_too_many_unreadable_files_stop_the_run(tmp_path):
    write_classes(tmp_path, {"a": 20})
    for index in range(11):
        (tmp_path / f"broken{index}.png").touch()
    with pytest.raises(UserError, match=r"11 of the 31 images .* broken0.png"):
        open_catalog(tmp_path)


def test_a_scan_in_worker_processes_keeps_the_order(tmp_path):
    write_classes(tmp_path, {"a": 300, "b": 300}, size=(4, 4))
    shutil.copy(tmp_path / "a" / "007.png", tmp_path / "b" / "299.png")
    catalog = open_catalog(tmp_path)
    assert np.flatnonzero(catalog.hashes == catalog.hashes[7]).tolist() == [7, 599]
    with Image.open(tmp_path / "b" / "100.png") as expected:
        np.testing.assert_array_equal(catalog.images.pixels[400], expected)
