import pickle

import numpy as np
import pytest

from crl_lightning.data.indexing.data_index import open_index
from crl_lightning.data.sources import npz
from crl_lightning.errors import UserError
from tests.support import all_pixels, label_names, noise

COLOR = noise(6, 9, 7, 3)
GREY = COLOR[..., :1].repeat(3, axis=3)
OPAQUE = np.full_like(COLOR[..., :1], 255)
FORMS = {
    "uint8": (COLOR, COLOR),
    "int64": (COLOR.astype(np.int64), COLOR),
    "floats to 1": (COLOR / 255, COLOR),
    "half floats": ((COLOR / 255).astype(np.float16), COLOR),
    "floats to 255": (COLOR.astype(np.float32), COLOR),
    "floats from -1": (COLOR / 127.5 - 1, COLOR),
    "12 bits": (np.round(COLOR * (4095 / 255)).astype(np.uint16), COLOR),
    "16 bits, big-endian": ((COLOR.astype(int) * 257).astype(">u2"), COLOR),
    "channels first": (COLOR.transpose(0, 3, 1, 2), COLOR),
    "by column": (np.asfortranarray(COLOR), COLOR),
    "alpha": (np.concatenate([COLOR, OPAQUE], axis=3), COLOR),
    "a dark fourth band": (np.concatenate([COLOR, OPAQUE * 0], axis=3), COLOR),
    "grey": (COLOR[..., 0], GREY),
    "one channel": (COLOR[..., :1], GREY),
    "black and white": (COLOR[..., 0] > 127, (GREY > 127) * 255),
}


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("form", FORMS)
def test_arrays_of_any_type_give_the_picture(tmp_path, form, save, monkeypatch):
    monkeypatch.setattr(npz, "_LOADED_BYTES", 0)  # as if they were large
    stored, expected = FORMS[form]
    save(tmp_path / "a", stored) if save is np.save else save(
        tmp_path / "a", other=1, images=stored
    )
    np.testing.assert_array_equal(all_pixels(open_index(next(tmp_path.iterdir()))), expected)


def test_one_range_serves_the_whole_array():
    dark = np.concatenate([COLOR, COLOR[:1] % 2])
    np.testing.assert_array_equal(all_pixels(open_index(dark.astype(float))), dark)


@pytest.mark.parametrize(
    ("columns", "names"),
    [
        ({"labels": [10, 2, -1, 2, 0, 0]}, ["10", "2", None, "2", "0", "0"]),
        (
            {"labels": ["NA", "007", "", "größe 1", "7", "7"]},
            ["NA", "007", None, "größe 1", "7", "7"],
        ),
        (
            {"labels": [[1], [0], [-1], [1], [1], [1]], "classes": ["z", "a"]},
            ["a", "z", None, *"aaa"],
        ),
    ],
)
def test_labels_keep_their_names(tmp_path, columns, names):
    np.savez(tmp_path / "a.npz", images=COLOR, **columns)
    data_index = open_index(tmp_path / "a.npz")
    assert label_names(data_index) == names
    assert set(data_index.classes) == set(names) - {None}


def test_labels_beside_an_npy_file_and_numbers_keep_their_order(tmp_path):
    np.save(tmp_path / "train_images.npy", noise(12, 5, 5))
    np.save(tmp_path / "train_labels.npy", np.arange(12))
    assert open_index(tmp_path / "train_images.npy").labels.tolist() == list(range(12))


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": COLOR, "labels": [0, 1, 0, 1, 1, 1], "split": ["train"] * 4 + ["test"] * 2},
        {"x_test": COLOR[4:], "y_test": [1, 1], "x_train": COLOR[:4], "y_train": [0, 1, 0, 1]},
        {
            "train_images": COLOR[:4],
            "train_labels": [0, 1, 0, 1],
            "test_images": COLOR[4:],
            "test_labels": [1, 1],
        },
    ],
)
def test_declared_splits(tmp_path, arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    data_index = open_index(tmp_path / "a.npz")
    assert (data_index.splits.tolist(), label_names(data_index)) == (
        [0] * 4 + [2] * 2,
        list("010111"),
    )
    np.testing.assert_array_equal(all_pixels(data_index), COLOR)


def test_splits_share_one_range_and_equal_values_are_copies_in_any_file(tmp_path):
    train = COLOR.astype(np.uint16) * 15
    test = np.concatenate([train[:1], train[1:2] * 17])
    np.savez(tmp_path / "a.npz", x_train=train, x_test=test)
    both, alone = open_index(tmp_path / "a.npz"), open_index(train)
    np.testing.assert_array_equal(both.images.open(0), both.images.open(6))
    assert both.hashes[6] == alone.hashes[0]
    assert both.pictures[6] != alone.pictures[0]


def test_other_common_layouts(tmp_path, caplog):
    np.save(tmp_path / "X_train.npy", COLOR)
    np.save(tmp_path / "y_train.npy", np.eye(3)[[2, 1, 0, 0, 1, 2]])
    assert label_names(open_index(tmp_path / "X_train.npy")) == list("210012")
    np.savez(
        tmp_path / "a.npz", images=COLOR, label=np.ones((6, 14), int), group=[5, 5, 6, 6, 7, -1]
    )
    data_index = open_index(tmp_path / "a.npz")
    assert (data_index.classes, data_index.groups.ids.tolist()) == ([], [0, 0, 1, 1, 2])
    assert "several labels" in caplog.text


def test_a_mapped_array_reaches_another_process_by_its_path(tmp_path):
    np.save(tmp_path / "a.npy", images := noise(50, 100, 100, 3))
    sent = pickle.dumps(open_index(tmp_path / "a.npy"))
    assert len(sent) < images.nbytes / 100
    np.testing.assert_array_equal(all_pixels(pickle.loads(sent)), images)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.array([Trap()])}, "images is a pickled array"),
        ({"images": COLOR, "labels": np.array([Trap()] * 6)}, "labels is a pickled array"),
        ({"pictures": COLOR}, r"no images array, only \['pictures'\]"),
        ({"images": COLOR[0]}, r"shape \[9, 7, 3\]"),
        ({"images": noise(4, 9, 9, 13)}, "1 to 16 channels"),
        ({"images": noise(4, 784)}, r"shape \[4, 784\]"),
        ({"images": COLOR[:0]}, r"shape \[0, "),
        ({"images": COLOR, "labels": [1, 2]}, "6 images, and labels of shape"),
        ({"images": COLOR, "labels": [0.5] * 6}, "whole numbers or text"),
    ],
)
def test_bad_arrays_are_refused_with_their_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=message):
        open_index(tmp_path / "a.npz")


def test_pickled_and_cut_files_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([Trap()]))
    (tmp_path / "b.npy").write_bytes(pickle.dumps(Trap()))
    np.save(tmp_path / "c.npy", COLOR)
    np.savez(tmp_path / "d.npz", images=COLOR)
    for name in ("c.npy", "d.npz"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:600])
    for path in tmp_path.iterdir():
        with pytest.raises(UserError, match="pickled" if path.stem == "a" else "damaged"):
            open_index(path)
