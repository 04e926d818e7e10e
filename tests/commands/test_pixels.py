"""A run decides once what its stored values mean, for files and arrays alike."""

import json
import struct
import zlib

import cv2
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import crl_lightning as crl
from crl_lightning import cli
from crl_lightning.data import LabeledDataModule
from crl_lightning.data.decoding.levels import Levels
from crl_lightning.data.indexing.data_index import Rules, open_index
from crl_lightning.data.indexing.images import Images
from crl_lightning.errors import UserError
from tests.support import QUICK, all_pixels, encoded, noise, write_classes

pytestmark = pytest.mark.usefixtures("brisk")
JOB = QUICK | {"encoder": "tests.support.TinyNet", "max_steps": 1}
COLOR = np.random.default_rng(0).integers(4096, size=(24, 16, 16, 3)).astype(np.uint16)
GREY = COLOR[..., 0]


def as_eight_bits(values, white):
    scaled = (values / white * 255).clip(0, 255).round()
    return scaled if values.ndim == 4 else scaled[..., None].repeat(3, axis=3)


def write_files(folder, images, suffix):
    folder.mkdir()
    for number, image in enumerate(images):
        cv2.imwrite(folder / f"{number:02}{suffix}", image[..., ::-1] if image.ndim == 3 else image)
    return folder


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("values", [GREY, COLOR], ids=["grey", "colour"])
def test_twelve_bits_in_files_are_as_bright_as_in_an_array(tmp_path, values, suffix):
    folder = write_files(tmp_path / "set", values, suffix)
    for source in (folder, values, list(values)):
        np.testing.assert_array_equal(all_pixels(open_index(source)), as_eight_bits(values, 4095))
    assert all_pixels(open_index(folder, rules=Rules(levels=None))).max() <= 16


def test_a_files_own_depth_is_heeded_and_one_hot_pixel_is_not(tmp_path):
    ten_bits = GREY[0] // 4
    Image.fromarray(ten_bits).save(
        tmp_path / "a.tif", tiffinfo={ExifTags.Base.MaxSampleValue: 1023}
    )
    png, chunk = encoded(ten_bits), b"sBIT\x0a"
    marked = png[:33] + struct.pack(">I5sI", 1, chunk, zlib.crc32(chunk)) + png[33:]
    for source in ([tmp_path / "a.tif"], [marked]):
        assert open_index(source).levels.integers == (0, 1023)
    hot = np.tile(GREY, (4, 1, 1))
    hot[0, 0, 0] = 65535
    assert open_index(hot).levels.integers == (0, 4095)
    assert open_index(GREY * 16).levels.integers == (0, 65535)


def test_every_later_use_takes_the_runs_range(tmp_path, capsys):
    run = crl.pretrain(data=GREY, out=tmp_path / "a", **JOB)
    assert "pixels     0 is black and 4095 is white" in capsys.readouterr().out
    dim, hot = GREY // 17, GREY.copy()
    hot[:, 0, 0] = 9000
    encoder, transform = crl.load(run)
    for number, values in enumerate([dim, hot, dim.astype(np.float32)]):
        images = torch.tensor(as_eight_bits(values, 4095)).permute(0, 3, 1, 2).float() / 255
        folder = write_files(tmp_path / str(number), values, ".tif")
        torch.testing.assert_close(transform(folder / "00.tif"), images[0])
        for source in (values, folder):
            found = np.load(crl.embed(run, data=source, out=tmp_path / "e.npz"))["embeddings"]
            np.testing.assert_allclose(found, encoder(images).detach(), atol=1e-5)
    crl.export(run, out=tmp_path / "e.pt")
    facts = json.loads((tmp_path / "e.pt.json").read_text())
    assert facts["preprocessing"]["pixel_range"] == [0, 4095]

    labeled = list(zip(dim, np.arange(24) % 2, strict=True))
    assert crl.probe(
        run, data=labeled, out=tmp_path / "b", **QUICK
    ).state.split.levels.integers == (
        0,
        4095,
    )
    both = crl.pretrain(data=GREY, labeled=labeled, out=tmp_path / "c", **JOB)
    assert both.state.split.levels.integers == (0, 4095)
    module = LabeledDataModule(labeled, image_size=16)
    module.inherit(encoder.split)
    np.testing.assert_array_equal(all_pixels(module.corpus.labeled), as_eight_bits(dim, 4095))


def test_data_in_other_units_is_refused_until_its_range_is_given(tmp_path, photos):
    np.save(tmp_path / "scans.npy", GREY.astype(np.int16) - 1000)
    flags = f"--data {tmp_path}/scans.npy --out {tmp_path}/a --max_steps 1 --wandb.mode disabled"
    assert cli.main([*flags.split(), "--pixel_range", "-1000", "3095"]) == 0
    run, out = crl.Run(tmp_path / "a"), tmp_path / "e.npz"
    expected = np.load(crl.embed(run, data=tmp_path / "scans.npy", out=out))["embeddings"]
    with pytest.raises(UserError, match=r"-1000 as black and 3095 as white.*--pixel_range"):
        crl.embed(run, data=GREY * 16.0, out=out)
    found = np.load(crl.embed(run, data=GREY * 16.0, out=out, pixel_range=(0, 65520)))
    np.testing.assert_allclose(found["embeddings"], expected, atol=1e-3)
    with pytest.raises(UserError, match="this data has none"):
        crl.embed(run, data=photos, out=out, pixel_range=(0, 100))
    with pytest.raises(UserError, match="value of black, and then the greater"):
        crl.embed(run, data=GREY, out=out, pixel_range=(5, 5))


def test_only_declared_alpha_is_transparency(tmp_path, caplog):
    colors = noise(2, 8, 8, 3)
    bands = np.concatenate([colors, np.zeros((2, 8, 8, 1), np.uint8)], axis=3)
    for source in (bands, np.tile(bands, 2)[..., :7], bands.transpose(0, 3, 1, 2)):
        np.testing.assert_array_equal(all_pixels(open_index(source)), colors)
    assert "7 bands. Using up to three" in caplog.text
    np.testing.assert_array_equal(all_pixels(open_index(bands[..., :2]))[..., :2], colors[..., :2])
    assert all_pixels(open_index(bands, rules=Rules(levels=None))).min() == 255

    overhead = Rules(levels=Levels(tiff_alpha=False))
    tiff, png = ([encoded(image, form) for image in bands] for form in ("TIFF", "PNG"))
    np.testing.assert_array_equal(all_pixels(open_index(tiff, rules=overhead)), colors)
    for source, rules in ((tiff, None), (png, overhead)):
        assert all_pixels(open_index(source, rules=rules)).min() == 255


def test_a_file_that_is_overwritten_during_a_run_stops_it(tmp_path, monkeypatch):
    def overwriting(self, *args):
        write_classes(data, {"a": 10}, seed=9)
        return side(self, *args)

    data, side = write_classes(tmp_path / "set", {"a": 10, "b": 10}), Images.typical_side
    monkeypatch.setattr(Images, "typical_side", overwriting)  # which is asked after the scan
    with pytest.raises(UserError, match=r"a/\d+\.png has changed since this command began"):
        crl.pretrain(data=data, out=tmp_path / "a", **JOB, **{"trainer.cache": False})


@pytest.mark.parametrize(
    ("encoder", "side", "device", "size"),
    [
        ("timm:resnet18.a1_in1k", 32, "cpu", 96),
        ("timm:resnet18.a1_in1k", 500, "cpu", 224),
        ("timm:resnet18.a1_in1k", 32, "cuda", 224),
        ("timm:vit_small_patch14_dinov2.lvd142m", 32, "cpu", 98),
        ("timm:vit_small_patch14_dinov2.lvd142m", 32, "cuda", 224),
        ("timm:vit_small_patch14_dinov2.lvd142m", 600, "cuda", 518),
        ("torchvision:resnet18.IMAGENET1K_V1", 64, "cpu", 128),
        ("torchvision:vit_b_16.IMAGENET1K_V1", 32, "cpu", 224),
    ],
)
def test_a_pretrained_encoders_size_follows_the_data_and_the_device(encoder, side, device, size):
    assert open_index(noise(1, side, side, 3)).images.usual_size(encoder, device, None) == size


def test_tensors_from_0_to_1_and_deep_files_each_get_their_range(tmp_path):
    labeled = list(
        zip(sorted(write_files(tmp_path / "a", GREY, ".png").iterdir()), [0, 1] * 12, strict=True)
    )
    assert crl.data.load_corpus(COLOR / 4095, labeled).split.levels.spans == [(0, 4095), (0, 1)]
