"""Every kind of source and of encoder, through the commands."""

import json
import shutil

import cv2
import numpy as np
import pytest
import timm
import torch
from PIL import ExifTags, Image
from torchvision.transforms.v2 import functional as TF

import crl_lightning as crl
from crl_lightning.data.indexing.data_index import open_index
from crl_lightning.data.modules import pretraining
from crl_lightning.methods import SimCLR
from tests.support import (
    QUICK,
    checkpoint_of,
    encoded,
    noise,
    same_weights,
    write_classes,
    write_csv,
    write_tar,
)

pytestmark = pytest.mark.usefixtures("brisk")
TINY = {**QUICK, "encoder": "tests.support.TinyNet", "image_size": 8, "batch_size": 4, "epochs": 1}
TINY |= {"monitor.enabled": False}
NAMES = ["007", "NA", "größe 1"]
IMAGES = noise(36, 8, 8, 3)
IMAGES[20] = IMAGES[0]
ROWS = [
    {"label": NAMES[i % 3] * (i < 28), "group": "clip" * (i in (1, 22, 30)), "split": split}
    for i, split in enumerate(["test"] * 6 + ["train"] * 30)
]
ALLOWED = sorted(set(range(6, 36)) - {20, 22, 30})


def write(kind, folder):
    """The same rows as a source of any kind. Row 20 has row 0's pixels, in another format."""
    names = [f"{i:02}.{'bmp' if i == 20 else 'png'}" for i in range(36)]
    files = [encoded(image, name[3:]) for image, name in zip(IMAGES, names, strict=True)]
    if kind == "manifest":
        for name, content in zip(names, files, strict=True):
            (folder / name).write_bytes(content)
        rows = [[name, *row.values()] for name, row in zip(names, ROWS, strict=True)]
        return write_csv(folder / "all.csv", ["path", *ROWS[0]], rows)
    if kind == "shards":
        members = dict(zip(names, files, strict=True))
        members |= {f"{i:02}.json": json.dumps(row).encode() for i, row in enumerate(ROWS)}
        return write_tar(folder / "all.tar", members)
    if kind == "arrays":
        columns = {"labels": "label", "groups": "group", "split": "split"}
        arrays = {name: [row[key] for row in ROWS] for name, key in columns.items()}
        np.savez(folder / "all.npz", images=IMAGES / 255, **arrays)
        return folder / "all.npz"
    items = [{"image": image, **row} for image, row in zip(IMAGES, ROWS, strict=True)]
    return {"test": items[:6], "train": items[6:]}


class Watching(SimCLR):
    """Notes the images that reach the training step."""

    def compute_loss(self, views):
        for view in (views[0] * 255).round().permute(0, 2, 3, 1).numpy():
            SEEN.extend(np.flatnonzero((view == IMAGES).all(axis=(1, 2, 3))).tolist())
        return super().compute_loss(views)


SEEN = []
WATCHED = {**TINY, "method": f"{__name__}.Watching", "views.enabled": False, "batch_size": 3}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["manifest", "shards", "arrays", "dataset"])
def test_every_command_takes_it_and_nothing_held_out_reaches_training(kind, tmp_path):
    data = write(kind, tmp_path)
    SEEN.clear()
    run = crl.pretrain(data=data, out=tmp_path / "run", **WATCHED)
    assert sorted(SEEN) == ALLOWED
    assert run.state.classes == NAMES
    probed = crl.probe(run, data=data, out=tmp_path / "probe", **QUICK)
    diagnosis = crl.diagnose(run, data=data, out=tmp_path / "diagnosis")
    assert probed.summary["knn/top1"] == diagnosis.summary["knn/top1"] == run.summary["knn/top1"]
    arrays = np.load(crl.embed(run, data=data, out=tmp_path / "e.npz"))
    expected = run.encoder()(torch.from_numpy(IMAGES).permute(0, 3, 1, 2) / 255)
    np.testing.assert_allclose(arrays["embeddings"], expected.detach(), atol=1e-5)
    assert [[*arrays["classes"], ""][i] for i in arrays["labels"]] == [r["label"] for r in ROWS]
    assert len(crl.inspect(data=data, out=tmp_path / "a.html").duplicates.across_splits) == 1


def test_a_held_out_file_is_recognised_in_an_array_now_and_in_later_runs(tmp_path):
    labeled = write("manifest", tmp_path)
    SEEN.clear()
    run = crl.pretrain(data=IMAGES, labeled=labeled, out=tmp_path / "a", **WATCHED)
    assert sorted(SEEN) == ALLOWED
    as_bmp = tmp_path / "later"
    for row in [*range(6), *ALLOWED[:12]]:  # now the test images are for training, and the reverse
        path = as_bmp / ("train" if row < 12 else "test") / NAMES[row % 3] / f"{row}.bmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGES[row]).save(path)
    summary = crl.probe(run, data=as_bmp, out=tmp_path / "b", **QUICK).summary
    assert summary["data/reported"] == summary["data/reported_seen"] == 6


@pytest.mark.slow
def test_a_dataset_serves_two_processes_and_must_be_given_again(tmp_path):
    run = crl.pretrain(data=write("dataset", tmp_path), out=tmp_path / "a", devices=2, **TINY)
    assert run.summary["data/reported"] == 6
    with pytest.raises(crl.UserError, match="Pass it again"):
        crl.probe(run, out=tmp_path / "b", **QUICK)
    arrays = np.load(crl.embed(run, data=[IMAGES[0], b"?", IMAGES[1]], out=tmp_path / "e.npz"))
    assert arrays["rows"].tolist() == [0, 2]


def test_the_cache_changes_nothing_in_a_run(tmp_path, cache_dir, monkeypatch, capsys):
    data = write_classes(tmp_path / "data", {".": 12}, size=(90, 140))
    monkeypatch.setattr(pretraining, "MEMORY_BUDGET", 0)
    first, second = (
        crl.pretrain(
            data=data, out=tmp_path / str(cache), **TINY | {"epochs": 3, "trainer.cache": cache}
        )
        for cache in (None, False)
    )
    printed = capsys.readouterr().out
    assert f"images cached in {cache_dir}" in printed
    assert "images read from their source" in printed
    assert same_weights(first.encoder().state_dict(), second.encoder().state_dict())


def test_a_photo_has_one_embedding_however_it_was_saved(real_data, tmp_path):
    photo = next(iter(sorted(real_data("flowers").glob("roses/*.jpg"))))
    pixels = open_index([photo]).images.open(0)
    image, folder, exif = Image.fromarray(pixels), tmp_path / "saved", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    folder.mkdir()
    shutil.copy(photo, folder / "original.JPG")
    for name in ("a.png", "b.BMP", "c.Tiff", "d.ppm", "e.webp"):
        image.save(folder / name, lossless=True)
    image.transpose(Image.Transpose.ROTATE_90).save(folder / "turned.png", exif=exif)
    image.convert("RGBA").save(folder / "alpha.png")
    image.convert("CMYK").save(folder / "cmyk.tif")
    cv2.imwrite(str(folder / "deep.png"), pixels[..., ::-1].astype(np.uint16) * 257)
    cv2.imwrite(str(folder / "float.tif"), pixels[..., ::-1].astype(np.float32) / 255)
    run = crl.pretrain(data=folder, out=tmp_path / "run", epochs=0, **QUICK)
    values = np.load(crl.embed(run, data=folder, out=tmp_path / "e.npz"))["embeddings"]
    assert len(values) == 11
    np.testing.assert_allclose(values, values[[0] * 11], rtol=0, atol=0.01 * values.max())


def test_a_pretrained_vit_keeps_its_normalisation_and_opens_without_its_source(
    photos, tmp_path, capsys
):
    model = timm.create_model("test_vit", depth=1).eval()
    model.pretrained_cfg |= {"mean": (0.2, 0.3, 0.4), "std": (0.5, 0.6, 0.7)}
    timm.models._hub.save_for_hf(
        model, tmp_path / "model", model_args={"depth": 1}, safe_serialization=True
    )
    name = f"timm:local-dir:{tmp_path}/model"
    run = crl.pretrain(
        data=photos, out=tmp_path / "run", encoder=name, max_steps=2, image_size=160, **QUICK
    )
    shutil.rmtree(tmp_path / "model")

    config, images = checkpoint_of(run)["config"], torch.rand(2, 3, 160, 160)
    assert (config["image_size"], config["optimizer"]["lr"]) == (160, 2e-3)
    features = model.forward_features(TF.normalize(images, (0.2, 0.3, 0.4), (0.5, 0.6, 0.7)))
    expected = model.forward_head(features, pre_logits=True)
    torch.testing.assert_close(
        run.source().encoders().untrained(images), expected, rtol=1e-4, atol=1e-4
    )
    assert "the pretrained start" in run.summary["certificate/withheld"]
    assert "means the trained weights" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [None, False])
def test_a_pretrained_resnet_trains_with_its_own_statistics(photos, tmp_path, published, frozen):
    name = f"timm:{published('resnet18.a1_in1k')}"
    settings = {
        **TINY,
        "encoder": name,
        "image_size": 32,
        "max_steps": 2,
        "freeze_batchnorm": frozen,
        "train_layers": "all",
        "keep": "end",
    }
    trained, start = crl.pretrain(data=photos, out=tmp_path, **settings).source().encoders()
    assert same_weights(dict(trained.named_buffers()), dict(start.named_buffers())) == (
        frozen is None
    )
    assert not any(
        map(
            torch.equal,
            trained.backbone.bn1.parameters(),
            start.backbone.bn1.parameters(),
            strict=True,
        )
    )
