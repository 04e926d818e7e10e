"""Taking an `--out` folder without harming what it holds."""

import errno
import itertools
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from crl_lightning.cluster import global_rank, launcher_environment
from crl_lightning.config.given import Given
from crl_lightning.config.inheritance import resumed
from crl_lightning.config.schema import RunConfig
from crl_lightning.config.settings import read_settings
from crl_lightning.errors import UserError, require
from crl_lightning.files import delete_partial_files, plain, write_text
from crl_lightning.reporting.findings import FINDINGS
from crl_lightning.reporting.metrics_csv import read_rows
from crl_lightning.reporting.mistakes import CONFUSION, PER_CLASS
from crl_lightning.reporting.page import REPORT, is_report
from crl_lightning.reporting.record import CONFIG, METRICS, SUMMARY
from crl_lightning.runs.checkpoint import CHECKPOINT, restore_config
from crl_lightning.runs.identity import refuse_other_settings

log = logging.getLogger(__name__)

_NOTE = ".run.json"
_MARKS = {"pretrain": "labeled", "probe": "penalty", "finetune": "layer_decay"}  # each one's alone
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_READ_ONLY = (errno.EROFS, errno.EACCES)


def choose_folder(out: str | None, name: str) -> str:
    """Return `out` as an absolute path, or else the first free `runs/<name>-<number>`."""
    if out is not None:
        require(out, "--out is empty. Name a folder.")
        return str(Path(out).expanduser().absolute())
    require(
        not launcher_environment(), "Under torchrun or Slurm, name the run's folder with --out."
    )
    candidates = (Path.cwd() / "runs" / f"{name}-{number}" for number in itertools.count(1))
    return str(next(path for path in candidates if not path.exists()))


@contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Keep other jobs out of `folder`. The system frees the lock however this process ends.

    Yields whether the folder can be written to, which that of a finished run need not be.
    """
    writable = True
    with ExitStack() as stack:
        if global_rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            # A marker file in its place would outlive a job that died on another machine.
            lock = filelock.FileLock(folder / ".lock", blocking=False, fallback_to_soft=False)
            try:
                stack.enter_context(lock)
            except filelock.Timeout:
                raise UserError(
                    f"Another job is writing to {folder}. Choose another --out."
                ) from None
            except OSError as error:
                if error.errno in _NO_LOCKS:
                    log.warning(
                        "%s cannot be locked, so take care that one job writes to it.", folder
                    )
                elif error.errno in _READ_ONLY:
                    require(
                        (folder / SUMMARY).exists(),
                        f"Cannot write to {folder}: {error.strerror}. Choose another --out, or "
                        "copy the run there to resume it.",
                    )
                    writable = False
                else:
                    raise
        yield writable


@contextmanager
def hold(config: Any, resuming: bool = False) -> Iterator[Path]:
    """Lock `config.out`, unless it holds the results of other settings.

    When `resuming`, the caller has compared the settings with a checkpoint's.
    """
    folder, settings = Path(config.out), plain(config)
    _refuse_other_run(folder, settings, resuming)
    with locked(folder) as writable:
        if global_rank() == 0:
            _refuse_other_run(folder, settings, resuming)
            if writable:
                delete_partial_files(folder)
        yield folder


def read_note(folder: Path) -> dict[str, Any]:
    """Return what a run keeps apart from its checkpoints: its W&B id, and what W&B has got."""
    return json.loads((folder / _NOTE).read_bytes()) if (folder / _NOTE).exists() else {}


def write_note(folder: Path, **entries: Any) -> None:
    """Change some of the entries that `read_note` returns."""
    write_text(folder / _NOTE, json.dumps(read_note(folder) | entries))


def _never_got_going(folder: Path) -> bool:
    """Return whether a run ended here in its first step, so that there is nothing to lose."""
    if not read_note(folder) or (folder / CHECKPOINT).exists() or (folder / SUMMARY).exists():
        return False
    rows = read_rows(folder / METRICS) if (folder / METRICS).exists() else []
    return all(row["step"] in ("0", "1") for row in rows)


def with_unsaved_settings[C: RunConfig](given: Given[C]) -> Given[C]:
    """Return `given` over the settings of any such run in `--out` that ended before it saved."""
    out = given.value("out")
    folder = Path(out).expanduser() if isinstance(out, str) else None
    if folder is None or not (folder / CONFIG).exists() or not _never_got_going(folder):
        return given
    begun = read_settings(folder / CONFIG)
    if _MARKS[given.schema.command] not in begun:
        return given
    return replace(given, settings=resumed(restore_config(given.schema, begun), given.settings))


def _refuse_other_run(folder: Path, settings: Mapping[str, Any], resuming: bool) -> None:
    require(not folder.is_file(), f"{folder} is a file. Give --out a folder.")
    require(
        not (folder / REPORT).exists() or is_report(folder / REPORT),
        f"{folder} already has a {REPORT}. Choose another --out.",
    )
    if resuming or _never_got_going(folder):
        return
    if (folder / CONFIG).exists():
        refuse_other_settings(folder, read_settings(folder / CONFIG), settings)
    else:
        for name in (CHECKPOINT, SUMMARY, METRICS, FINDINGS, PER_CLASS, CONFUSION):
            require(
                not (folder / name).exists(),
                f"{folder} already has a {name}. Choose another --out.",
            )
