"""Progress of the work before training: a bar on a terminal, and a line at times in a log."""

import time
from collections.abc import Iterator

from rich import progress

from crl_lightning.console import Console

_QUIET_SECONDS, _SECONDS_PER_FRAME, _SECONDS_PER_LINE = 2, 0.2, 30


def shown[T](results: Iterator[T], total: int, title: str, always: bool = False) -> Iterator[T]:
    """Pass on `total` results. Quick work shows nothing, unless `always`."""
    console = Console(stderr=True, markup=False, highlight=False)
    bar = progress.Progress(
        progress.TextColumn(title, markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        auto_refresh=False,  # a thread would not survive the workers' forks
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=total)
    quiet = _QUIET_SECONDS if console.is_terminal else _SECONDS_PER_LINE
    due, visible = time.monotonic() + (0 if always else quiet), False
    try:
        for done, result in enumerate(results, 1):
            bar.advance(task)
            if time.monotonic() >= due or (visible and done == total):
                visible = True
                if console.is_terminal:
                    bar.start()
                    bar.refresh()
                else:
                    console.print(bar.get_renderable())
                pause = _SECONDS_PER_FRAME if console.is_terminal else _SECONDS_PER_LINE
                due = time.monotonic() + pause
            yield result
    finally:
        if visible and console.is_terminal:
            bar.stop()
