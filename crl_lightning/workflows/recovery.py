"""Finding the checkpoint to resume from, when the latest may be damaged or missing."""

import logging
import os
import shutil
from pathlib import Path

from crl_lightning.callbacks.history import History
from crl_lightning.errors import UserError
from crl_lightning.files import atomic_write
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


def fall_back(run: Run) -> None:
    """Make the earlier checkpoint of `run` the latest. Damaged ones are renamed, not deleted."""
    paths = _newest_first(run.path)
    state = "damaged" if paths[0].exists() else "missing"
    for path in paths[: paths.index(run.checkpoint_path)]:
        if path.exists():
            path.replace(path.with_suffix(".damaged"))
    with run.checkpoint_path.open("rb") as source, atomic_write(paths[0]) as target:
        shutil.copyfileobj(source, target)
    log.warning(
        "%s was %s. Falling back to %s, from step %s.",
        *(paths[0], state, run.checkpoint_path.name, f"{run.checkpoint['global_step']:,}"),
    )


def _newest_first(folder: Path) -> list[Path]:
    return [folder / CHECKPOINT, *reversed(History(folder / CHECKPOINT).files().values())]
