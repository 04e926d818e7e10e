"""Printing that cannot end a job."""

import os
from collections.abc import Iterable

import rich.console
from rich.segment import Segment


class Console(rich.console.Console):
    """Escapes the characters that its stream's encoding lacks.

    It falls silent once its reader has gone, as when a signal to the job also ends `tee`.
    """

    def on_broken_pipe(self) -> None:
        # What the stream still holds would fail again at exit, and change the status.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())

    def _render_buffer(self, buffer: Iterable[Segment]) -> str:
        text = super()._render_buffer(buffer)
        return text.encode(self.encoding, "backslashreplace").decode(self.encoding)

    def _check_buffer(self) -> None:
        try:
            super()._check_buffer()
        except OSError:  # a terminal that was closed, or a log on a full disk
            self.on_broken_pipe()
