import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from crl_lightning.data.catalog import open_catalog
from crl_lightning.data.decode import decode

RAMP = np.linspace(0, 1, 256)[None].repeat(4, axis=0)
EXPECTED = np.round(RAMP * 255)[..., None].repeat(3, axis=2)
T = Image.Transpose
# How a camera stores an upright picture under each EXIF orientation.
STORED = [None, T.FLIP_LEFT_RIGHT, T.ROTATE_180, T.FLIP_TOP_BOTTOM]
STORED += [T.TRANSPOSE, T.ROTATE_90, T.TRANSVERSE, T.ROTATE_270]


def round_trip(image, form, **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    decoded, size = decode(file)
    assert size == (decoded.height, decoded.width)
    return np.asarray(decoded)


@pytest.mark.parametrize(
    ("values", "mode", "form"),
    [
        ((RAMP * 65535).astype(np.uint16), None, "PNG"),
        ((RAMP * 65535).astype(np.uint16), None, "TIFF"),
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


@pytest.mark.parametrize("form", ["PNG", "TIFF", "JPEG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_upright(orientation, form):
    upright = np.arange(0, 240, 40, np.uint8).reshape(2, 3).repeat(8, axis=0).repeat(8, axis=1)
    image, turn = Image.fromarray(upright), STORED[orientation - 1]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    decoded = round_trip(image if turn is None else image.transpose(turn), form, exif=exif)
    np.testing.assert_allclose(decoded[..., 0], upright, atol=2)


def test_real_files_of_many_formats_decode_or_are_named(real_data, caplog):
    catalog = open_catalog(real_data("formats"))
    assert "Skipping 3 unreadable" in caplog.text
    assert len(catalog) > 150
    for row, (height, width) in enumerate(catalog.images.sizes):
        assert np.asarray(catalog.images.open(row)).shape == (height, width, 3)
