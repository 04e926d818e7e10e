"""Printing that cannot end a job."""

import os

import rich.console


class Console(rich.console.Console):
    """Falls silent once its reader has gone, as when a signal to the job also ends `tee`."""

    def on_broken_pipe(self) -> None:
        # What the stream still holds would fail again at exit, and change the status.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())

    def _check_buffer(self) -> None:
        try:
            super()._check_buffer()
        except OSError:  # a terminal that was closed, or a log on a full disk
            self.on_broken_pipe()
