import io
import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms

from crl_lightning.data.decoding.decode import decode, explain, measure
from crl_lightning.data.indexing.data_index import open_index
from tests.support import encoded, noise, write_classes

RAMP = np.linspace(0, 1, 256)[None].repeat(4, axis=0)
EXPECTED = np.round(RAMP * 255)[..., None].repeat(3, axis=2)
T = Image.Transpose
# How a camera stores an upright picture under each EXIF orientation.
STORED = [None, T.FLIP_LEFT_RIGHT, T.ROTATE_180, T.FLIP_TOP_BOTTOM]
STORED += [T.TRANSPOSE, T.ROTATE_90, T.TRANSVERSE, T.ROTATE_270]


def round_trip(image, form, **options):
    content = encoded(image, form, **options)
    decoded = decode(content)
    assert measure(content) == decoded.shape[:2]
    return decoded


@pytest.mark.parametrize(
    ("values", "mode", "form"),
    [
        ((RAMP * 65535).astype(np.uint16), None, "PNG"),
        ((RAMP * 65535).astype(np.uint16), None, "TIFF"),
        ((RAMP * 65535).astype(np.uint16), None, "PPM"),
        ((RAMP * 65535).astype(">u2"), None, "TIFF"),
        (np.round(RAMP * 255).astype(np.int32), None, "TIFF"),
        (RAMP.astype(np.float32), None, "TIFF"),
        ((RAMP * 900 - 300).astype(np.float32), None, "TIFF"),
        *(
            (np.round(RAMP * 255).astype(np.uint8), mode, "TIFF")
            for mode in ("L", "P", "CMYK", "RGBA")
        ),
    ],
)
def test_a_ramp_stays_a_ramp(values, mode, form):
    image = Image.fromarray(values)
    np.testing.assert_allclose(
        round_trip(image.convert(mode) if mode else image, form), EXPECTED, atol=1
    )


def test_colour_hidden_by_transparency_stays_hidden():
    assert (round_trip(Image.new("RGBA", (4, 4), (255, 0, 0, 0)), "PNG") == 255).all()


@pytest.mark.parametrize("form", ["PNG", "TIFF", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_upright(orientation, form):
    upright = np.arange(0, 240, 40, np.uint8).reshape(2, 3).repeat(8, axis=0).repeat(8, axis=1)
    image, turn = Image.fromarray(upright), STORED[orientation - 1]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    decoded = round_trip(
        image if turn is None else image.transpose(turn), form, exif=exif, lossless=True
    )
    np.testing.assert_allclose(decoded[..., 0], upright, atol=2)


@pytest.mark.parametrize("top", [1, 255])
def test_floats_that_do_not_fill_their_range_are_not_stretched(top):
    picture = noise(8, 8, 3) // 2 + 20
    floats = (picture * (top / 255)).astype(np.float32)
    np.testing.assert_array_equal(
        decode(cv2.imencode(".tiff", floats[..., ::-1])[1].tobytes()), picture
    )
    np.testing.assert_array_equal(round_trip(floats[..., 0], "TIFF")[..., 0], picture[..., 0])


def test_a_colour_profile_is_applied(real_data):
    for path in sorted(real_data("flowers").rglob("*.jpg")):
        with Image.open(path) as image:
            if b"Adobe RGB (1998)" in (profile := image.info.get("icc_profile", b"")):
                break
    stored = noise(16, 16, 3)
    # Adobe RGB's published exponent and primaries, and sRGB's curve.
    linear = (stored / 255) ** (563 / 256) @ [[1.3984, 0, 0], [-0.3984, 1, -0.0429], [0, 0, 1.0429]]
    linear = linear.clip(0, 1)
    shown = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    np.testing.assert_allclose(round_trip(stored, "PNG", icc_profile=profile), shown * 255, atol=2)
    jpeg = encoded(stored, "JPEG", icc_profile=profile)
    as_png = encoded(decode(jpeg, profile=False), icc_profile=profile)
    np.testing.assert_array_equal(decode(jpeg), decode(as_png))
    np.testing.assert_array_equal(round_trip(stored, "PNG", icc_profile=profile[:99]), stored)


def test_every_real_profile_gives_littlecmss_colours(real_data):
    modes = {}
    for path in (
        path for name in ("flowers", "formats") for path in real_data(name).rglob("*.jpg")
    ):
        with Image.open(path) as image:
            modes[image.info.get("icc_profile")] = image.mode
    profiles = {key: mode for key, mode in modes.items() if key and mode in ("RGB", "CMYK")}
    assert len(profiles) > 10
    for profile, mode in profiles.items():
        image = Image.frombytes(mode, (90, 100), noise(100, 90, len(mode)).tobytes())
        srgb = ImageCms.createProfile("sRGB")
        expected = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
        ours = round_trip(image, "TIFF", icc_profile=profile)
        np.testing.assert_allclose(ours, np.asarray(expected, int), atol=3)


@given(st.integers(1, 150), st.integers(1, 150), st.integers(1, 40), st.sampled_from(["L", "RGB"]))
def test_jpegs_at_any_reduction_have_pillows_pixels(height, width, side, mode):
    content = encoded(Image.fromarray(noise(height, width, 3)).convert(mode), "JPEG")
    with Image.open(io.BytesIO(content)) as image:
        image.draft(None, (side, side + 3))
        np.testing.assert_array_equal(decode(content, (side + 3, side)), image.convert("RGB"))


def test_a_turned_jpeg_is_never_reduced_below_what_was_asked():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    assert decode(encoded(noise(64, 256, 3), "JPEG", exif=exif), (128, 16)).shape == (128, 32, 3)


def test_flaws_that_a_viewer_forgives_are_forgiven():
    clean = encoded(noise(32, 32, 3), "JPEG")
    bad_exif = encoded(noise(32, 32, 3), "JPEG", exif=b"Exif\0\0nonsense")
    for content in (bad_exif, clean + b"trailer", clean[:-2] + bytes(30) + clean[-2:]):
        np.testing.assert_array_equal(decode(content), decode(clean))


def test_postscript_is_never_run():
    with pytest.raises(ValueError, match="PostScript"):
        decode(encoded(noise(8, 8, 3), "EPS"))


def blank_png(side):
    """A small file of a huge picture."""
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0)
    chunks = header, b"IDAT" + zlib.compress(bytes((side // 8 + 1) * side), 1), b"IEND"
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_the_pixel_limit_holds_when_pillows_is_lifted(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    with pytest.raises(Image.DecompressionBombError) as caught:
        decode(blank_png(16_000))
    assert explain(caught.value) == "over the limit of 179 million pixels"


CAPPED = """
import resource, sys
from crl_lightning.data.indexing.data_index import open_index
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**28,) * 2)
print(len(open_index(sys.argv[1])))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_huge_images_are_refused_under_a_memory_cap(tmp_path):
    write_classes(tmp_path, {".": 3})
    (tmp_path / "small_file.png").write_bytes(blank_png(24_000))
    with (tmp_path / "large_file.ppm").open("wb") as file:
        file.write(b"P6 20000 20000 255\n")
        file.truncate(file.tell() + 3 * 20_000**2)
    result = subprocess.run(
        [sys.executable, "-c", CAPPED, tmp_path], capture_output=True, text=True
    )
    assert result.stdout == "3\n", result.stderr
    for name in ("small_file.png", "large_file.ppm"):
        assert f"{name} (over the limit of 179 million pixels)" in result.stderr


def by_opencv(path):
    """What another library makes of a file, laid over white."""
    if path.lower().endswith(".jpg"):
        return cv2.imread(path, cv2.IMREAD_COLOR_RGB)  # upright, and from CMYK
    values = np.atleast_3d(cv2.imread(path, cv2.IMREAD_UNCHANGED))
    values = values / (1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max)
    if values.shape[2] == 4:
        color, alpha = values[..., :3], values[..., 3:]
        values = 1 - alpha + color * (1 if path.endswith(".tiff") else alpha)  # premultiplied
    return np.broadcast_to(values[..., ::-1].clip(0, 1) * 255, (*values.shape[:2], 3))


def test_real_files_of_many_formats_decode_as_in_opencv_or_are_named(real_data, caplog):
    data_index = open_index(real_data("formats"))
    assert "1 unreadable of 205 images: misc/image-rs/hpredict_cmyk.tiff" in caplog.text
    differing = {}
    for row, size in enumerate(data_index.images.sizes):
        ours = decode(data_index.images.items.read(data_index.images.indices[row]), profile=False)
        assert ours.shape == (*size, 3)
        error = np.abs(ours - by_opencv(data_index.images.path(row)).astype(np.float32)).mean()
        if error > 1.1:  # the two libraries round CMYK and 16 bits differently
            differing[data_index.images.name(row)] = error
    assert not differing
