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
def reading(path: Path, cure: str, name: str = "it") -> Iterator[None]:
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
        raise UserError(f"{path} is damaged, or is not an {path.suffix} file. {cure}") from error


@contextmanager
def open_npz(path: Path, cure: str) -> Iterator[np.lib.npyio.NpzFile]:
    """The file's arrays, which are read when they are asked for."""
    with (
        reading(path, cure),
        path.open("rb") as stream,
        np.lib.npyio.NpzFile(stream, allow_pickle=False) as file,
    ):
        yield file


def load_member(path: Path, file: np.lib.npyio.NpzFile, name: str, cure: str) -> np.ndarray:
    """One array of an `.npz` file, in memory."""
    with reading(path, cure, name):
        return np.asarray(file[name])


def map_member(
    path: Path, file: np.lib.npyio.NpzFile, name: str, cure: str, most: float | None = None
) -> np.ndarray | cache.Mapped:
    """The same, left on disk if it has over `most` bytes: in the cache, if it is compressed."""
    archive = file.zip
    assert archive is not None
    member = archive.getinfo(name if name in archive.namelist() else f"{name}.npy")
    if member.file_size <= (most or _LOADED_BYTES):
        return load_member(path, file, name, cure)
    with reading(path, cure, name):
        if member.compress_type != zipfile.ZIP_STORED:
            with archive.open(member) as stream:
                return map_npy(cache.unpacked(path, name, stream))
        with path.open("rb") as stream:
            stream.seek(member.header_offset)
            lengths = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))
            return map_npy(path, stream.tell() + sum(lengths))


def map_npy(path: Path, start: int = 0) -> cache.Mapped:
    """The array stored at `start` in NumPy's `.npy` format."""
    form = np.lib.format
    with path.open("rb") as stream:
        stream.seek(start)
        first = form.read_magic(stream) == (1, 0)
        read_header = form.read_array_header_1_0 if first else form.read_array_header_2_0
        shape, by_column, dtype = read_header(stream)
        if dtype.hasobject:
            raise ValueError("Object arrays cannot be mapped")
        return cache.Mapped(path, stream.tell(), dtype, shape, "F" if by_column else "C")
