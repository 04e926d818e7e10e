"""Finding the checkpoint to resume from, when the latest may be damaged or missing."""

import logging
import os
import shutil
from pathlib import Path

from crl_lightning.callbacks.history import History
from crl_lightning.errors import UserError
from crl_lightning.files import atomic_write
from crl_lightning.reporting.record import SUMMARY
from crl_lightning.workflows.run import CHECKPOINT, Damaged, Run

log = logging.getLogger(__name__)


def newest_whole(folder: str | os.PathLike[str]) -> Run | None:
    """The run in `folder`, loaded from its newest checkpoint that is whole; None if it has none."""
    folder = Path(os.path.abspath(os.path.expanduser(folder)))
    paths = [path for path in _newest_first(folder) if path.is_file()]
    for path in paths:
        run = Run(path)
        try:
            run.checkpoint  # noqa: B018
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


def is_finished(run: Run) -> bool:
    """Whether the run that `newest_whole` gave has nothing left to do."""
    return run.checkpoint_path.name == CHECKPOINT and (run.path / SUMMARY).exists()


def prepare_to_resume(run: Run) -> None:
    """Make the checkpoint of `run` the latest. What came after it is renamed, not deleted."""
    latest, step = run.path / CHECKPOINT, run.checkpoint["global_step"]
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
