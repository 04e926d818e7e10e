"""A console whose printing cannot crash a job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

import rich.console


class Console(rich.console.Console):
    """Escapes characters that the stream cannot encode, and falls silent if the stream fails."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.file = cast(IO[str], _SafeStream(self.file, self.encoding))


class _SafeStream:
    def __init__(self, stream: IO[str], encoding: str) -> None:
        self._stream, self.encoding = stream, encoding

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        with self._silent_after_failure():
            self._stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))

    def flush(self) -> None:
        with self._silent_after_failure():
            self._stream.flush()

    @contextmanager
    def _silent_after_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError:  # a closed pipe or terminal, or a log on a full disk
            # What the stream still holds would fail again at exit, and change the exit status.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
