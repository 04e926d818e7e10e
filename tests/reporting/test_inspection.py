"""`crl inspect`, and its page in a real browser."""

import shutil

import numpy as np
import pytest
from PIL import Image

import crl_lightning as crl
from crl_lightning.cli import main
from tests.support import HOSTILE, noise, write_classes, write_image


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root, (first, second, _) = tmp_path_factory.mktemp("data"), HOSTILE
    write_classes(root / "train", dict.fromkeys(HOSTILE, 6), size=(20, 30))
    write_classes(root / "test", {first: 2}, seed=1, size=(40, 24))
    Image.open(root / "test" / first / "000.png").save(root / "train" / first / "<i>leak.bmp")
    shutil.copy(root / "train" / first / "001.png", root / "train" / second / "misfiled.png")
    write_image(root / "train" / "loose.png", 5, size=(99, 99))
    for index in range(12):
        (root / "train" / second / f"<b>{index}.jpg").touch()
    (root / "notes.txt").touch()
    return root


def test_the_counts_are_right_even_where_a_run_would_stop(data, tmp_path, capsys):
    found = crl.inspect(data=data, out=tmp_path)
    survey, duplicates = found.data, found.duplicates
    assert (survey.images, survey.splits) == (23, {"train": 21, "val": 0, "test": 2})
    counts = [[7, 0, 2], [7, 0, 0], [6, 0, 0], [1, 0, 0]]
    assert survey.classes == dict(zip([*HOSTILE, None], counts, strict=True))
    assert (survey.shorter_side, survey.sizes[0]) == ((20, 20, 99), (20, 30, 19))
    assert (len(survey.unreadable), survey.ignored) == (12, {".txt": 1})
    assert [[copy.split for copy in copies] for copies in duplicates.across_splits] == [
        ["test", "train"]
    ]
    assert [[copy.label for copy in copies] for copies in duplicates.across_classes] == [
        HOSTILE[:2]
    ]
    assert found.training["training"] == "on 20 of 23 images"
    printed = capsys.readouterr().out
    for text in (
        "23 (21 train, 2 test), 1 with no label",
        "<i>leak.bmp (train)",
        "A run would stop",
    ):
        assert text in printed


@pytest.mark.parametrize("width", [1200, 400])
def test_the_page_lists_everything_as_text(data, tmp_path, visit, width):
    assert main(["inspect", "--data", str(data), "--out", str(tmp_path / "a.html")]) == 0
    page = visit(tmp_path / "a.html", width)
    assert page.locator(".source ol li").count() == 12
    assert page.locator("img").count() == 1
    assert page.locator("b, ol i").count() == 0
    for name in HOSTILE:
        assert name in page.locator(".source").inner_text()
    assert "<i>leak.bmp" in page.locator(".duplicates").inner_text()


def test_the_picture_has_training_images_beside_the_views_that_were_asked_for(tmp_path):
    images = noise(10, 8, 8, 3)
    data = {"train": images[:8], "test": images[8:]}
    views = {"crop_scale": [1, 1], "crop_ratio": [1, 1], "flip": 1, "jitter": 0, "grayscale": 0}
    path = crl.inspect(data=data, image_size=8, views=views, out=tmp_path / "a.png").path
    with Image.open(path) as picture:
        sheet = np.asarray(picture)
    rows = [sheet[132 * row : 132 * row + 128 : 16] for row in range(8)]
    assert sorted(row[:, :128:16].tolist() for row in rows) == sorted(images[:8].tolist())
    for row in rows:
        np.testing.assert_array_equal(row[:, -128::16], row[:, :128:16][:, ::-1])


def test_copies_between_the_two_sources_and_a_split_that_cannot_be_made(photos, tmp_path):
    found = crl.inspect(
        data=shutil.copytree(photos / "ant", tmp_path / "x"), labeled=photos, out=tmp_path
    )
    assert (len(found.duplicates.across_splits), len(found.duplicates.others)) == (6, 24)
    assert found.training["training"] == "on 24 of 30 images"
    write_classes(tmp_path / "y" / "train", {"a": 3, "b": 3})
    write_classes(tmp_path / "y" / "test", {"c": 1}, seed=1)
    (problem,) = crl.inspect(data=tmp_path / "y", out=tmp_path).problems
    assert "A run would stop" in problem
    assert "class 'c'" in problem


def test_grey_and_nearly_black_images_are_pointed_out(tmp_path):
    for index, image in enumerate(noise(4, 8, 8).astype(np.uint16) * 16):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    (grey,) = crl.inspect(data=tmp_path, out=tmp_path).problems
    dark, _ = crl.inspect(data=tmp_path, out=tmp_path, pixel_range=(0, 65535)).problems
    assert "almost black" in dark
    assert "--views.preset grey" in grey


def test_it_replaces_only_its_own_files_and_adds_no_image_to_the_data(photos, tmp_path):
    for name in ("a.html", "a.png"):
        for _ in range(2):
            assert crl.inspect(data=photos, out=tmp_path / name).path == tmp_path / name
    (tmp_path / "mine.html").write_text("<p>mine</p>")
    for out, message in [
        (tmp_path / "mine.html", "exists"),
        (write_image(tmp_path / "mine.png", 0), "exists"),
        (photos / "ant" / "views.png", "would become one of the images"),
        (tmp_path / "a.txt", "ends in .html or .png"),
    ]:
        with pytest.raises(crl.UserError, match=message):
            crl.inspect(data=photos, out=out)
