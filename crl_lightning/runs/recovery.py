"""Finding the checkpoint to resume from, when the latest may be damaged or missing."""

import logging
import os
import shutil
from pathlib import Path

from crl_lightning.callbacks.history import History
from crl_lightning.config.given import Given
from crl_lightning.config.schema import RunConfig
from crl_lightning.errors import UserError, require
from crl_lightning.files import atomic_write
from crl_lightning.reporting.record import SUMMARY
from crl_lightning.runs.checkpoint import CHECKPOINT, Damaged
from crl_lightning.runs.run import Run

log = logging.getLogger(__name__)


def newest_whole(folder: str | os.PathLike[str]) -> Run | None:
    """Return the run in `folder` as of its newest undamaged checkpoint, if it has any."""
    folder = Path(os.path.abspath(os.path.expanduser(folder)))
    paths = [path for path in _newest_first(folder) if path.is_file()]
    for path in paths:
        run = Run(path)
        try:
            run.state  # noqa: B018
        except Damaged:
            continue
        run.path = folder
        return run
    if paths:
        raise UserError(
            f"{paths[0]} is damaged, or is not a checkpoint, and there is no whole one before it. "
            "Restore a copy, or choose another --out."
        )
    return None


def run_to_resume[C: RunConfig](given: Given[C]) -> Run | None:
    """Return the run in the `--out` folder, if there is one. It must be of the same command."""
    out = given.value("out")
    run = newest_whole(out) if out and isinstance(out, str) else None
    if run is not None:
        same = isinstance(run.state.config, given.schema)
        require(same, f"{run.path} holds a different run. Choose another --out.")
    return run


def is_finished(run: Run | None) -> bool:
    """Return whether `newest_whole` gave a run that has nothing left to do."""
    return run is not None and run.checkpoint_path.name == CHECKPOINT and run.finished


def prepare_to_resume(run: Run) -> None:
    """Make the checkpoint of `run` the latest. What came after it is renamed, not deleted."""
    latest, step = run.path / CHECKPOINT, run.state.step
    later = [path for each, path in History(latest).files().items() if each > step]
    for path in [*later, run.path / SUMMARY]:
        if path.exists():
            path.replace(path.with_suffix(".abandoned"))
    if run.checkpoint_path == latest:
        return
    state = "damaged" if latest.exists() else "missing"
    if latest.exists():
        latest.replace(latest.with_suffix(".damaged"))
    with run.checkpoint_path.open("rb") as source, atomic_write(latest) as target:
        shutil.copyfileobj(source, target)
    log.warning(
        "%s was %s. Falling back to %s, from step %s.",
        *(latest, state, run.checkpoint_path.name, f"{step:,}"),
    )


def _newest_first(folder: Path) -> list[Path]:
    return [folder / CHECKPOINT, *reversed(History(folder / CHECKPOINT).files().values())]
