"""Images that are files of their own."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, cast

from PIL.ContainerIO import ContainerIO

from crl_lightning.data.decoding.decode import open_image
from crl_lightning.data.sources.listing import Items, Stamp, Texts

MAX_BYTES = 2**31
_LARGE_BYTES = 2**25


class Files(Items):
    """The files at `paths`, which are absolute or start at `root`."""

    def __init__(self, root: str | os.PathLike[str], paths: Iterable[str]) -> None:
        self._root, self._paths = os.path.join(os.fsencode(root), b""), Texts(paths)

    def __len__(self) -> int:
        return len(self._paths)

    def read(self, index: int) -> bytes:
        return read_file(*self._span(index))

    def announce(self, indices: Iterable[int]) -> None:
        for index in indices if hasattr(os, "posix_fadvise") else ():
            path, start, size = self._span(index)
            with suppress(OSError, ValueError):  # reading it will say why
                file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                try:
                    length = size if size > 0 else _LARGE_BYTES
                    os.posix_fadvise(file, start, length, os.POSIX_FADV_WILLNEED)
                finally:
                    os.close(file)

    def name(self, index: int) -> str:
        return os.fsdecode(self._paths[index])

    def path(self, index: int) -> str:
        return os.path.normpath(os.fsdecode(os.path.join(self._root, self._paths[index])))

    def stamp(self, index: int) -> Stamp:
        location = self._span(index)[0]
        return Stamp.of(location, os.stat(location))

    def _span(self, index: int) -> tuple[bytes, int, int]:
        """Return an item's file, and its start and size there. A size of -1 is the whole file."""
        path = self._paths[index]
        plain = path[:1].isalnum() and os.sep == "/"  # joining takes as long as a small read
        return self._root + path if plain else os.path.join(self._root, path), 0, -1


def read_file(path: str | bytes | os.PathLike[str], start: int = 0, size: int = -1) -> bytes:
    """Read an image file, or `size` bytes at `start`. A large one's header is checked first."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # a pipe or a device might never end
        raise ValueError("not a file")
    size = status.st_size if size < 0 else size
    if size >= MAX_BYTES:
        raise ValueError(f"over the limit of {MAX_BYTES // 2**30} GiB")
    with open(path, "rb", buffering=0) as file:
        if size > _LARGE_BYTES:
            open_image(cast(IO[bytes], ContainerIO(file, start, size)))
        if start or size > _LARGE_BYTES:
            file.seek(start)
        content = file.read(size)
        while len(content) < size and (rest := file.read(size - len(content))):
            content += rest
        return content
