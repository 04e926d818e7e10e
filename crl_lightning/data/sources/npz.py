"""NumPy's files, read without unpickling, and mapped to memory where they are large."""

import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from crl_lightning.data.decoding import cache
from crl_lightning.errors import UserError

_LOADED_BYTES = 2**27
_ZIP_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and of the extra field


@contextmanager
def reading(path: Path, advice: str, name: str = "it") -> Iterator[None]:
    """Turn NumPy's complaints about the array `name` into messages."""
    try:
        yield
    except UserError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        if "Object arrays" in str(error):
            raise UserError(
                f"{path}: {name} is a pickled array, and reading it could run code. Save numbers "
                "or text of one shape instead, as in numpy.array(list(values))."
            ) from error
        raise UserError(f"{path} is damaged, or is not an {path.suffix} file. {advice}") from error


@contextmanager
def open_npz(path: Path, advice: str) -> Iterator[np.lib.npyio.NpzFile]:
    """Open an `.npz` file, whose arrays are read on demand."""
    with (
        reading(path, advice),
        path.open("rb") as stream,
        np.lib.npyio.NpzFile(stream, allow_pickle=False) as file,
    ):
        yield file


def load_member(path: Path, file: np.lib.npyio.NpzFile, name: str, advice: str) -> np.ndarray:
    """Read one array of an `.npz` file into memory."""
    with reading(path, advice, name):
        return np.asarray(file[name])


def map_member(
    path: Path, file: np.lib.npyio.NpzFile, name: str, advice: str, most: float | None = None
) -> np.ndarray | cache.Mapped:
    """Read one array, or map it if it has over `most` bytes: from the cache, if compressed."""
    archive = file.zip
    assert archive is not None
    member = archive.getinfo(name if name in archive.namelist() else f"{name}.npy")
    if member.file_size <= (most or _LOADED_BYTES):
        return load_member(path, file, name, advice)
    with reading(path, advice, name):
        if member.compress_type != zipfile.ZIP_STORED:
            with archive.open(member) as stream:
                return map_npy(cache.unpacked(path, name, stream))
        with path.open("rb") as stream:
            stream.seek(member.header_offset)
            lengths = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))
            return map_npy(path, stream.tell() + sum(lengths))


def map_npy(path: Path, start: int = 0) -> cache.Mapped:
    """Map the array stored at `start` in NumPy's `.npy` format."""
    form = np.lib.format
    with path.open("rb") as stream:
        stream.seek(start)
        first = form.read_magic(stream) == (1, 0)
        read_header = form.read_array_header_1_0 if first else form.read_array_header_2_0
        shape, by_column, dtype = read_header(stream)
        if dtype.hasobject:
            raise ValueError("Object arrays cannot be mapped")
        return cache.Mapped(path, stream.tell(), dtype, shape, "F" if by_column else "C")
