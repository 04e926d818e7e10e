import functools
import gzip
import hashlib
import inspect
import os
import struct
import threading
import uuid
from collections import namedtuple
from dataclasses import make_dataclass
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset
from torchvision import datasets
from torchvision.transforms import v2

import crl_lightning as crl
from crl_lightning.data import UnlabeledDataModule, load_corpus
from crl_lightning.data.indexing import scan
from crl_lightning.data.indexing.data_index import open_index
from crl_lightning.data.sources import datasets as our_datasets
from crl_lightning.data.sources.named import SETS
from crl_lightning.data.splitting.record import Role
from crl_lightning.errors import UserError
from tests.support import QUICK, all_pixels, encoded, label_names, noise

IMAGES, LABELS = noise(6, 8, 10, 3), [10, 2, 2, -1, 10, 2]
TENSORS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)
PAIRS = list(zip(IMAGES, LABELS, strict=True))


class Stream(IterableDataset):
    def __init__(self, times=1):
        self.times = times

    def __iter__(self):
        return (pair for _ in range(self.times) for pair in PAIRS)


KINDS = {
    "arrays": PAIRS,
    "uint8 tensors": TensorDataset(TENSORS, torch.tensor(LABELS)),
    "float tensors": TensorDataset(TENSORS / 255, torch.tensor(LABELS).float()),
    "Pillow images": [(Image.fromarray(image), label) for image, label in PAIRS],
    "encoded files": [(encoded(image), str(label)) for image, label in PAIRS],
    "dicts": [{"label": label, "image": image, "caption": "x"} for image, label in PAIRS],
    "named tuples": [namedtuple("Item", "image id label")(i, 5, label) for i, label in PAIRS],
    "dataclasses": [make_dataclass("Item", ["labels", "img"])(label, i) for i, label in PAIRS],
    "a stream": Stream(),
    "a dict of splits": {"train": PAIRS[:5], "test": PAIRS[5:]},
}


@pytest.mark.parametrize("kind", KINDS)
def test_any_dataset_gives_its_images_and_labels(kind):
    data_index = open_index(KINDS[kind])
    np.testing.assert_array_equal(all_pixels(data_index), IMAGES)
    assert (data_index.classes, data_index.labels.tolist()) == (["2", "10"], [1, 0, 0, -1, 1, 0])
    assert data_index.splits.tolist() == [0] * 5 + [2 * (kind == "a dict of splits")]


def test_an_image_folder_keeps_its_class_names_however_it_is_wrapped(photos):
    expected = open_index(photos)
    plain, converted = (datasets.ImageFolder(photos, f) for f in (None, v2.PILToTensor()))
    assert open_index(plain).images.path(3) == expected.images.path(3)
    for dataset in (
        plain,
        converted,
        ConcatDataset([Subset(plain, range(i, i + 45)) for i in (0, 45)]),
    ):
        data_index = open_index(dataset)
        assert label_names(data_index) == label_names(expected)
        assert data_index.pictures.tolist() == expected.pictures.tolist()


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Files that torchvision's loader reads otherwise than a viewer does."""
    root, exif = tmp_path_factory.mktemp("awkward"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for seed in range(10):
        for name, content in {
            f"turned/{seed}.jpg": encoded(noise(8, 12, 3, seed=seed), "JPEG", exif=exif),
            f"alpha/{seed}.png": encoded(noise(8, 12, 4, seed=seed)),
            f"deep/{seed}.png": encoded(noise(8, 12, seed=seed).astype(np.uint16) * 257),
        }.items():
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_bytes(content)
    return root


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(
    "steps",
    [
        None,
        [
            v2.Resize((6, 6)),
            v2.ToImage(),
            v2.ToDtype(torch.float32, True),
            v2.Normalize([0.4], [0.2]),
        ],
    ],
)
def test_an_image_folders_files_are_recognised_whatever_is_done_to_them(
    awkward, steps, large, monkeypatch
):
    monkeypatch.setattr(scan, "DECODED_FILES", 0 if large else 99)
    folder = datasets.ImageFolder(awkward, steps and v2.Compose(steps))
    corpus = load_corpus(Subset(folder, range(29, -1, -1)), awkward)
    held_out = {corpus.labeled.images.path(row) for row in corpus.rows(Role.TEST)}
    trained = {corpus.data.images.path(row) for row in corpus.pretrain_rows}
    assert (len(held_out), len(trained), len(held_out | trained)) == (6, 24, 30)
    same = np.array_equal(corpus.data.images.open(19), corpus.labeled.images.open(10))  # 16 bits
    assert same == (corpus.data.contents[19] == corpus.labeled.contents[10]) == (steps is None)


def test_photos_with_colour_profiles_are_recognised_as_pillow_images(real_data):
    folder = open_index(real_data("flowers") / "tulips")
    opened = [Image.open(folder.images.path(row)).convert("RGB") for row in range(len(folder))]
    data_index = open_index(opened)
    assert data_index.pictures.tolist() == folder.pictures.tolist()
    assert (data_index.contents != data_index.pictures).any()


def test_items_give_their_split_and_any_kind_of_group():
    groups = [uuid.UUID(int=1), (1, "a"), 0.5, torch.tensor([1, 2]), None, float("nan")]
    splits = ["train", None, "Test", "val", "", "train"]
    data_index = open_index(
        [
            {"image": i, "group": g, "split": s}
            for i, g, s in zip(IMAGES, groups, splits, strict=True)
        ]
    )
    assert data_index.splits.tolist() == [0, 0, 2, 1, 0, 0]
    assert (data_index.groups.rows.tolist(), len(data_index.groups.names)) == ([0, 1, 2, 3], 4)


@pytest.mark.parametrize(
    ("labels", "classes", "names"),
    [
        ([1, 0], np.array(["a", "b"]), ["b", "a"]),
        ([1, 0], 2, ["1", "0"]),
        ("10", ["1", "0"], ["1", "0"]),
    ],
)
def test_only_numbers_index_the_classes(labels, classes, names):
    dataset = type("Named", (list,), {"classes": classes})(zip(IMAGES, labels, strict=False))
    assert label_names(open_index(dataset)) == names


def test_every_item_of_every_split_decides_the_one_range():
    dim = [image.astype(np.uint16) * 15 for image in noise(100, 8, 8, 3)]
    bright = dim[0] * 17
    pixels = all_pixels(open_index({"train": dim, "test": [dim[0], bright, *dim]}))
    np.testing.assert_array_equal(pixels[0], pixels[100])
    np.testing.assert_allclose(pixels[101], bright / 257, atol=0.5)


def test_a_dataset_with_an_open_file_is_never_read_by_two_processes(tmp_path):
    images = noise(3000, 4, 6, 3)
    (tmp_path / "raw").write_bytes(images.tobytes())

    class Raw:
        def __init__(self, file):
            self.file, self.owner = file, os.getpid()

        def __len__(self):
            return len(images)

        def __getitem__(self, index):
            assert os.getpid() == self.owner
            self.file.seek(72 * index)
            return np.frombuffer(self.file.read(72), np.uint8).reshape(4, 6, 3)

    with (tmp_path / "raw").open("rb") as file:
        data = UnlabeledDataModule(Raw(file), image_size=4, workers=2)
        np.testing.assert_array_equal(all_pixels(data.corpus.data), images)
        assert data.train_dataloader().num_workers == 0
        with pytest.raises(UserError, match="start your script with torchrun"):
            crl.pretrain(data=Raw(file), out=tmp_path / "run", devices=2, **QUICK)


def test_two_datasets_of_one_class_are_two_sources():
    labeled = [(image, index % 2) for index, image in enumerate(noise(20, 8, 8, 3, seed=1))]
    corpus = load_corpus(list(IMAGES), labeled)
    assert (len(corpus.data), len(corpus.labeled)) == (6, 20)


def test_an_item_that_fails_is_named_and_skipped(caplog):
    class Failing(list):
        def __getitem__(self, index):
            return 1 / (index - 2) and super().__getitem__(index)

    assert label_names(open_index(Failing(PAIRS))) == ["10", "2", None, "10", "2"]
    assert "row 2 (division by zero)" in caplog.text


def test_datasets_that_cannot_serve_are_refused(photos, monkeypatch):
    monkeypatch.setattr(our_datasets, "MEMORY_BUDGET", 10**5)
    for source, message in [
        (datasets.ImageFolder(photos, v2.RandomHorizontalFlip()), "Remove its random transforms"),
        ([(0.5, 1)], "a float is not an image"),
        (Stream(times=10**12), "can only be iterated"),
        ({"holdout": PAIRS}, "use train, val, test"),
        (5, "is not data"),
        (DataLoader(PAIRS), "Give its .dataset"),
        (iter([{"picture": IMAGES[0]}]), r"no `image`, only \['picture'\]"),
        ([{"image": IMAGES[0], "split": "holdout"}], "has the splits"),
        ([], "holds no images"),
        ("torchvision:cifar11", "Unknown data set .* CIFAR10"),
        ("object:my.Dataset", "Pass it again"),
    ]:
        with pytest.raises(UserError, match=message):
            open_index(source)


def test_a_torchvision_set_is_downloaded_once_and_keeps_its_splits(tmp_path, monkeypatch):
    grey, resources = IMAGES[..., 0], []
    for part, rows in (("train", slice(4)), ("t10k", slice(4, 6))):
        labels = np.array([0, 9, 0, 9, 9, 0], np.uint8)[rows]
        for kind, values in (("images-idx3", grey[rows]), ("labels-idx1", labels)):
            header = struct.pack(f">{values.ndim + 1}I", 0x800 + values.ndim, *values.shape)
            content = gzip.compress(header + values.tobytes())
            (tmp_path / f"{part}-{kind}-ubyte.gz").write_bytes(content)
            resources.append((f"{part}-{kind}-ubyte.gz", hashlib.md5(content).hexdigest()))
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(datasets.FashionMNIST, "resources", resources)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setattr(
            datasets.FashionMNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"]
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        downloaded = open_index("torchvision:fashion_mnist")
        server.shutdown()
    for data_index in (
        downloaded,
        open_index(f"torchvision:FashionMNIST:{tmp_path}/home/datasets"),
    ):
        np.testing.assert_array_equal(all_pixels(data_index)[..., 0], grey)
        assert label_names(data_index)[3:] == ["Ankle boot", "Ankle boot", "T-shirt/top"]
        assert data_index.splits.tolist() == [0, 0, 0, 0, 2, 2]
    with pytest.raises(UserError, match="cannot be downloaded"):
        open_index(f"torchvision:FashionMNIST:{tmp_path}/elsewhere")


@pytest.mark.parametrize("name", SETS)
def test_torchvision_takes_the_arguments_of_each_named_split(name, tmp_path):
    kind = getattr(datasets, name)
    assert "download" in inspect.signature(kind).parameters
    for options in SETS[name].values():
        with pytest.raises((RuntimeError, FileNotFoundError)):  # a bad split is a ValueError
            kind(tmp_path, **options)
