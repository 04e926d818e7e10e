"""Taking an `--out` folder without harming what it holds, and writing a run's results to it."""

import itertools
import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import yaml
from pytorch_lightning.loggers import Logger

from crl_lightning.data import Corpus
from crl_lightning.errors import UserError, require
from crl_lightning.files import plain, write_text
from crl_lightning.reporting import MetricsCSV, WandbConfig, terminal, tracking
from crl_lightning.workflows.hardware import global_rank, launcher_environment
from crl_lightning.workflows.run import CHECKPOINT, CONFIG, FORMAT_VERSION, METRICS, SUMMARY, Run
from crl_lightning.workflows.settings import read_settings

# Settings that may change between two starts of one run.
_INCIDENTAL = ("out", "devices", "trainer", "monitor", "wandb")


def choose_folder(out: str | None, name: str) -> str:
    """`out` as an absolute path, or else the first free `runs/<name>-<number>`."""
    if out is not None:
        require(out, "--out is empty. Name a folder.")
        return str(Path(out).expanduser().absolute())
    require(
        not launcher_environment(), "Under torchrun or Slurm, name the run's folder with --out."
    )
    candidates = (Path.cwd() / "runs" / f"{name}-{number}" for number in itertools.count(1))
    return str(next(path for path in candidates if not path.exists()))


@dataclass
class Output:
    """A run being written. `stored` holds the entries that every checkpoint of it carries."""

    folder: Path
    stored: dict[str, Any]
    resume_step: int | None = None

    @property
    def finished(self) -> bool:
        """Whether there is nothing left to do."""
        return (self.folder / SUMMARY).exists()

    @contextmanager
    def loggers(self) -> Iterator[list[Logger]]:
        """`metrics.csv` and W&B on rank 0, and nothing on the other ranks."""
        if global_rank():
            yield []
            return
        config = self.stored["config"]
        with tracking.wandb_logger(
            self.folder,
            WandbConfig(**config["wandb"]),
            settings=config,
            run_id=self.stored["run_id"],
            job_type=self.stored["command"],
            tags=["used labels"] if self.stored["split"]["used_labels"] else [],
        ) as logger:
            terminal.print_facts({"W&B": tracking.describe(logger)})
            yield [MetricsCSV(self.folder / METRICS, self.resume_step), logger]

    def finish(
        self,
        loggers: list[Logger],
        step: int,
        scores: Mapping[str, float],
        logged: Mapping[str, float],
    ) -> None:
        """Log the final `scores`; they and the values already `logged` are the summary."""
        if global_rank():
            return
        used_labels = bool(self.stored["split"]["used_labels"])
        for logger in loggers:
            logger.log_metrics({**scores, "used_labels": int(used_labels)}, step=step)
        summary = {"step": step, **logged, **scores, "used_labels": used_labels}
        write_text(self.folder / SUMMARY, json.dumps(summary, indent=2) + "\n")


@contextmanager
def claim(command: str, config: Any, corpus: Corpus, **stored: Any) -> Iterator[Output]:
    """Hold `config.out` for this run: a new one, or the same one started earlier."""
    folder, settings = Path(config.out), plain(config)
    stored |= {
        "format_version": FORMAT_VERSION,
        "command": command,
        "config": settings,
        "run_id": secrets.token_hex(4),
        "classes": corpus.labeled.classes if corpus.has_labels else [],
        "split": corpus.record(pretrained=command == "pretrain").state_dict(),
        "fingerprint": corpus.fingerprint() + stored.get("fingerprint", ""),
    }
    output = Output(folder, stored)
    _refuse_other_run(folder, settings)
    with ExitStack() as stack:
        if global_rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(folder / ".lock", blocking=False))
            except filelock.Timeout:
                raise UserError(
                    f"Another job is writing to {folder}. Choose another --out."
                ) from None
            _refuse_other_run(folder, settings)
        if (folder / CHECKPOINT).exists():
            earlier = Run(folder).checkpoint
            _refuse_other_settings(folder, earlier["config"], settings)  # config.yaml can be edited
            require(
                earlier["fingerprint"] == stored["fingerprint"],
                f"{folder} holds a run whose inputs (images, labels or starting weights) have "
                "since changed. Choose another --out.",
            )
            stored |= {name: earlier[name] for name in ("run_id", "encoder")}
            output.resume_step = earlier["global_step"]
            del earlier
        if global_rank() == 0 and not output.finished:
            write_text(
                folder / CONFIG, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
            )
        yield output


def _refuse_other_run(folder: Path, settings: Mapping[str, Any]) -> None:
    require(not folder.is_file(), f"{folder} is a file. Give --out a folder.")
    if (folder / CONFIG).exists():
        _refuse_other_settings(folder, read_settings(folder / CONFIG), settings)
    else:
        for name in (CHECKPOINT, SUMMARY, METRICS):
            require(
                not (folder / name).exists(),
                f"{folder} already has a {name}. Choose another --out.",
            )


def _refuse_other_settings(
    folder: Path, stored: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    old, new = _identity(stored), _identity(given)
    for name in new | old:
        require(
            old.get(name) == new.get(name),
            f"{folder} holds a different run: its {name} is {old.get(name)}, not "
            f"{new.get(name)}. Choose another --out.",
        )


def _identity(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if name not in _INCIDENTAL:
            inner = value.items() if isinstance(value, Mapping) else [("", value)]
            flat |= {f"{name}.{key}".rstrip("."): item for key, item in inner}
    return flat


def announce(facts: Mapping[str, Any]) -> None:
    """Print what was chosen, once for all ranks."""
    if global_rank() == 0:
        terminal.print_facts(facts)


def conclude(output: Output, already: bool) -> Run:
    """Print the closing table, once for all ranks, and return the finished run."""
    run = Run(output.folder)
    if global_rank() == 0:
        terminal.print_scores(run.summary)
        terminal.say(f"{'This run had already finished:' if already else 'Saved'} {run.path}")
    return run
