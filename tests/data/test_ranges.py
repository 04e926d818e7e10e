"""The pixel range fits the data, is shown, and is decided only once."""

import numpy as np
import pytest

import crl_lightning as crl
from crl_lightning.data.decoding.levels import UNDECIDED, Levels
from crl_lightning.data.decoding.ranges import settle_levels
from crl_lightning.data.indexing.data_index import open_index
from crl_lightning.data.sources.arrays import Arrays
from tests.support import all_pixels

RAMPS = np.linspace(0, 1, 24 * 16 * 16).reshape(24, 16, 16)


@pytest.mark.parametrize(("top", "white"), [(3000, 4095), (10_000, 10_000), (40_000, 65535)])
def test_values_that_use_little_of_sixteen_bits_are_not_dark(top, white):
    values = (RAMPS * top).astype(np.uint16)
    data_index = open_index(values)
    assert data_index.levels.integers == pytest.approx((0, white), abs=2)
    assert all_pixels(data_index).max() == round(255 * top / white)


def test_inspect_prints_the_range_only_for_more_than_eight_bits(tmp_path, capsys):
    crl.inspect(data=(RAMPS * 4000).astype(np.uint16), out=tmp_path)
    assert "0 is black and 4095 is white" in capsys.readouterr().out
    crl.inspect(data=(RAMPS * 255).astype(np.uint8), out=tmp_path)
    assert "is black" not in capsys.readouterr().out


@pytest.mark.parametrize(("stored", "reads"), [(Levels((0, 65535)), 1), (UNDECIDED, 0)])
def test_a_stored_range_is_not_sampled_again(monkeypatch, stored, reads):
    values, read = (RAMPS * 10_000).astype(np.uint16 if reads else np.uint8), []
    monkeypatch.setattr(Arrays, "stored", lambda _, index: read.append(index) or values[index])
    assert settle_levels("scans", Arrays(values), stored, check=False) == (stored, bool(reads))
    assert len(read) == reads
