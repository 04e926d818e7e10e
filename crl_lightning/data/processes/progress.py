"""Progress of the work before training: a bar on a terminal, and a line at times in a log."""

import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar

from rich import progress

from crl_lightning.console import Console
from crl_lightning.distributed import rank

_QUIET_SECONDS, _SECONDS_PER_FRAME, _SECONDS_PER_LINE = 2, 0.2, 30
_hidden = ContextVar("hidden", default=False)


def hidden_unless(wanted: bool) -> AbstractContextManager[object]:
    """Return a context in which `shown_once` shows nothing, unless progress is `wanted`."""
    return _hidden.set(not wanted)


def shown_once[T](items: Iterable[T], total: int, title: str) -> Iterator[T]:
    """Show the progress of work that all ranks do together, on the first rank only."""
    return iter(items) if rank() or _hidden.get() else shown(items, total, title)


def shown[T](results: Iterable[T], total: int, title: str, always: bool = False) -> Iterator[T]:
    """Yield `total` results and show progress. Quick work shows nothing, unless `always`."""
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
