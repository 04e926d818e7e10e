"""Data sets as their makers lay them out."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crl_lightning.data.sources import list_source
from crl_lightning.data.sources.layouts import interpret, masks_among
from crl_lightning.errors import UserError
from tests.support import write_tar

TRAIN, VAL, TEST = range(3)


def read(source, **options):
    """Each item's name, with its label and its split."""
    listing = list_source(source, **options)
    labels = [[*listing.labels.names, ""][index] for index in listing.labels.ids]
    names = map(listing.items.name, range(len(labels)))
    return list(zip(names, labels, listing.splits.tolist(), strict=True))


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


LAYOUTS = {
    "Intel's scenes": {
        "seg_train/seg_train/sea": ("sea", TRAIN),
        "seg_train/seg_train/wood": ("wood", TRAIN),
        "seg_test/seg_test/sea": ("sea", TEST),
        "seg_pred/seg_pred": ("", TRAIN),
    },
    "sets": {"training_set/cat": ("cat", TRAIN), "test_set/cat": ("cat", TEST)},
    "joined words": {"TrainSet/a": ("a", TRAIN), "valset/a": ("a", VAL), "test1": ("", TEST)},
    "COCO": {"train2017": ("", TRAIN), "val2017": ("", VAL), "unlabeled2017": ("", TRAIN)},
    "dev": {"train/a": ("a", TRAIN), "dev/a": ("a", VAL), "test/a": ("a", TEST)},
    "splits in classes": {"a/train_img": ("a", TRAIN), "a/val": ("a", VAL), "b/val": ("b", VAL)},
    "IMDb": {"train/pos": ("pos", TRAIN), "train/unsup": ("", TRAIN), "test/pos": ("pos", TEST)},
    "wrappers": {"x/Data/train/a/images": ("a", TRAIN), "x/Data/test/images": ("", TEST)},
    "doubled": {"train/train": ("", TRAIN), "test/test": ("", TEST)},
    "ImageNet's classes": {name: (name, TRAIN) for name in ("bullet_train", "test_tube")},
    "departments": {name: (name, TRAIN) for name in ("training", "dev", "legal", "sales")},
    "words that begin alike": {name: (name, TRAIN) for name in ("trainer", "valley", "devil")},
    "one class with years": {"cat/2023": ("cat", TRAIN), "cat/2024": ("cat", TRAIN)},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_folders_mean_what_their_makers_meant(name):
    labels, splits, groups, doubt = interpret([f"{folder}/1.jpg" for folder in LAYOUTS[name]])
    assert list(zip(labels, splits.tolist(), strict=True)) == list(LAYOUTS[name].values())
    assert not any([*groups, doubt])


@given(st.sampled_from(list(LAYOUTS)), st.randoms())
def test_the_order_and_the_number_of_files_change_no_meaning(name, random):
    folders = [folder for folder in LAYOUTS[name] for _ in range(random.randint(1, 3))]
    random.shuffle(folders)
    labels, splits, *_ = interpret([f"{folder}/{n}.jpg" for n, folder in enumerate(folders)])
    assert list(zip(labels, splits.tolist(), strict=True)) == [LAYOUTS[name][f] for f in folders]


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("images/train/1.jpg images/val/2.jpg", "masks/train/1.png masks/val/2.png"),
        ("train_images/1.jpg test_images/2.jpg", "train_masks/1.png"),
        ("train/img/1.jpg", "train/labels/1.png"),
        ("JPEGImages/1.jpg", "SegmentationClass/1.png SegmentationObject/1.png"),
        ("leftImg8bit/train/ulm/1.png", "gtFine/train/ulm/1.png"),
        ("nut/train/good/1.png nut/test/cut/1.png", "nut/ground_truth/cut/1.png"),
        ("benign/a.png benign/b_mask.png", "benign/a_mask.png benign/a_mask_1.png"),
        ("mask/1.jpg no_mask/1.jpg test/1.jpg", ""),
        ("train/mask/1.jpg train/bare/1.jpg test/mask/1.jpg", ""),
    ],
)
def test_masks_are_told_from_images(images, masks):
    assert masks_among([*images.split(), *masks.split()]) == set(masks.split())


def test_masks_are_counted_as_ignored(tmp_path):
    write(tmp_path, dict.fromkeys(["images/1.jpg", "masks/1.png", "notes.md"], ""))
    assert read(tmp_path) == [("images/1.jpg", "", TRAIN)]
    assert list_source(tmp_path).ignored == {"mask": 1, ".md": 1}


def test_folders_below_a_class_are_groups_where_there_are_enough():
    paths = [f"a/p{n // 2}/{n}.jpg" for n in range(10)] + [f"b/p{n}/0.jpg" for n in range(4, 9)]
    paths += [f"c/year{n % 4}/{n}.jpg" for n in range(8)] + ["a/loose.jpg"]
    sizes = Counter(interpret(paths).groups)
    assert sizes.pop("") == 9
    assert sorted(sizes.values()) == [1, 1, 1, 1, 2, 2, 2, 2, 3]  # one patient is in two classes
    assert not any(interpret(paths, literal=True).groups)


TABLES = {
    "LOC_val_solution.csv": "ImageId,PredictionString\nu,b 0 0 9 9 b 1 1 5 5\nv,a 0 0 9 9\n",
    "val/val_annotations.txt": "u.JPEG\tb\t0\t0\t9\t9\n\nv.JPEG\ta\t0\t0\t9\t9\n",
    "val/metadata.csv": "\ufefffile_name,label\r\nimages/u.JPEG,b\r\n./images/v.JPEG,a\r\n",
    "metadata.jsonl": "".join(
        json.dumps({"file_name": f"val/images/{name}.JPEG", "label": label}) + "\n"
        for name, label in ("ub", "va", ("w", -1))
    ),
    "val/images/_classes.csv": "filename, a, b, Unlabeled\nu.JPEG, 0, 1, 0\nv.JPEG, 1, 0, 0\n"
    "w.JPEG, 0, 0, 1\n",
}
FILES = dict.fromkeys(["train/a/1.JPEG", *(f"val/images/{name}.JPEG" for name in "uvw")], "")


@pytest.mark.parametrize("table", TABLES)
def test_a_table_beside_the_images_labels_them(tmp_path, table):
    write(tmp_path, FILES | {table: TABLES[table]})
    assert [label for _, label, _ in read(tmp_path)] == ["a", "b", "a", ""]
    assert [label for _, label, _ in read(tmp_path, literal=True)] == ["a", *["images"] * 3]


@pytest.mark.parametrize(
    ("table", "content"),
    [
        ("metadata.csv", "file_name,text\nval/images/u.JPEG,a caption\n"),
        ("val/images/_classes.csv", "filename,a,b\nu.JPEG,1,1\nv.JPEG,1,0\n"),
    ],
)
def test_captions_and_several_tags_are_no_classes(tmp_path, table, content):
    write(tmp_path, FILES | {table: content})
    assert [label for _, label, _ in read(tmp_path)] == ["a", "", "", ""]
    assert list_source(tmp_path).ignored == {".csv": 1}


def test_a_damaged_table_is_named(tmp_path):
    write(tmp_path, FILES | {"metadata.jsonl": '{"file_name": "val'})
    with pytest.raises(UserError, match=r"metadata\.jsonl cannot be read as a table of labels"):
        list_source(tmp_path)


@pytest.mark.parametrize("key", ["path", "text"])
@pytest.mark.parametrize(
    ("column", "cells", "splits"),
    [
        ("set", ["Train", "dev", "test_set"], [TRAIN, VAL, TEST]),
        ("subset", ["", "val2017", "unsupervised"], [TRAIN, VAL, TRAIN]),
        ("set", ["studio", "outdoors", ""], [TRAIN] * 3),
    ],
)
def test_a_tables_split_may_have_another_name(tmp_path, key, column, cells, splits):
    rows = "".join(f"{n}.jpg,{cell}\n" for n, cell in enumerate(cells))
    lines = "".join(json.dumps({"text": "a", column: cell}) + "\n" for cell in cells)
    write(tmp_path, {"t.csv": f"{key},{column}\n{rows}", "t.jsonl": lines})
    for name in ("t.csv", "t.jsonl"):
        assert [split for *_, split in read(tmp_path / name)] == splits
        assert not list_source(tmp_path / name, literal=True).splits.any()


def test_every_table_has_one_rule_for_a_missing_label(tmp_path):
    cells = ["-1", "-1.0", "NaN", "n/a", "#N/A", "", "NA", "None"]
    rows = "".join(f"{n}.jpg,{cell}\n" for n, cell in enumerate(cells))
    lines = "".join(json.dumps({"text": "a", "label": cell}) + "\n" for cell in cells)
    write(tmp_path, {"a.csv": f"path,label\n{rows}", "b.csv": f"text,label\n{rows}"})
    write(tmp_path, {"c.jsonl": lines})
    members = [((f"{n}.jpg", b""), (f"{n}.cls", cell.encode())) for n, cell in enumerate(cells)]
    write_tar(tmp_path / "d.tar", dict(member for pair in members for member in pair))
    for name in ("a.csv", "b.csv", "c.jsonl", "d.tar"):
        assert [label for _, label, _ in read(tmp_path / name)] == [""] * 6 + ["NA", "None"]


def test_a_fraction_is_refused_as_a_label(tmp_path):
    write(tmp_path, {"t.jsonl": '{"text": "a", "label": 1.0}\n{"text": "b", "label": 0.5}\n'})
    with pytest.raises(UserError, match=r"line 2: the label 0\.5 is not a class"):
        list_source(tmp_path / "t.jsonl")


@pytest.mark.parametrize("key", ["path", "text"])
def test_a_table_reads_the_same_as_a_spreadsheet_or_a_chat_leaves_it(tmp_path, key):
    clean = f"{key},label,split\nTotal,1,train\nb.jpg,0,test\n"
    forms = [f"```csv\n{clean}```\n", f"{clean}Total:,1,\n\n", clean.replace(",1,", ",1.0,")]
    forms += [clean.replace("test", "\uff54\uff45\uff53\uff54")]
    for number, form in enumerate([clean, *forms]):
        rows = read(write(tmp_path, {f"{number}.csv": form}) / f"{number}.csv")
        assert [row[1:] for row in rows] == [("1", TRAIN), ("0", TEST)]
