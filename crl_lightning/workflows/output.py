"""Taking an `--out` folder without harming what it holds, and writing a run's results to it."""

import hashlib
import itertools
import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import yaml
from pytorch_lightning.loggers import Logger

from crl_lightning.callbacks.common import log_verdict
from crl_lightning.data import Corpus
from crl_lightning.data.record import Role
from crl_lightning.errors import Diverged, UserError, require
from crl_lightning.evaluation.verdict import Verdict
from crl_lightning.files import plain, write_text
from crl_lightning.reporting import MetricsCSV, WandbConfig, terminal, tracking
from crl_lightning.reporting.findings import FINDINGS, Findings
from crl_lightning.reporting.page import REPORT, is_report, write_report
from crl_lightning.reporting.record import CONFIG, METRICS, SUMMARY, flat_settings
from crl_lightning.workflows.formats import FORMAT_VERSION, upgrade_settings
from crl_lightning.workflows.hardware import global_rank, launcher_environment
from crl_lightning.workflows.run import CHECKPOINT, Run
from crl_lightning.workflows.settings import read_settings

# Settings that may change between two starts of one run.
_INCIDENTAL = ("out", "devices", "trainer", "monitor", "certificate", "wandb")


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
    facts: dict[str, Any]
    resume_step: int | None = None

    @property
    def finished(self) -> bool:
        """Whether there is nothing left to do."""
        return (self.folder / SUMMARY).exists()

    @contextmanager
    def recording(self) -> Iterator[tuple[list[Logger], Findings]]:
        """The findings and, on rank 0 alone, `metrics.csv` and W&B. A divergence gets a report."""
        findings = Findings(self.folder, self.facts, self.resume_step)
        if global_rank():
            yield [], findings
            return
        config = self.stored["config"]
        with tracking.wandb_logger(
            self.folder,
            WandbConfig(**config["wandb"]),
            settings=config,
            run_id=self.stored["run_id"],
            job_type=self.stored["command"],
            tags=["used labels"] if self.facts["used_labels"] else [],
        ) as logger:
            terminal.print_facts({"W&B": tracking.describe(logger)})
            try:
                yield [MetricsCSV(self.folder / METRICS, self.resume_step), logger], findings
            except Diverged as error:
                findings.add(Verdict.of_divergence(error, findings.step))
                write_report([self.folder], self.folder / REPORT)
                raise

    def finish(
        self,
        loggers: list[Logger],
        step: int,
        scores: Mapping[str, Any],
        logged: Mapping[str, float],
        verdict: Verdict,
        previous: Verdict | None = None,
    ) -> None:
        """Log the final `scores` and `verdict`; with those `logged`, they are the summary."""
        if global_rank():
            return
        final = {**scores, **verdict_scores(verdict), "used_labels": self.facts["used_labels"]}
        numbers = {
            name: float(value) for name, value in final.items() if not isinstance(value, str)
        }
        for logger in loggers:
            logger.log_metrics(numbers, step=step)
        log_verdict(loggers, verdict, previous)
        write_summary(self.folder, {"step": step, **logged, **final})


def verdict_scores(verdict: Verdict) -> dict[str, Any]:
    """The verdict's entries in the summary."""
    return {**verdict.words, **verdict.scores}


def scoring_facts(corpus: Corpus) -> dict[str, Any]:
    """What the report must know from the start. `scored_on` identifies the reported split."""
    reported = np.sort(corpus.labeled.hashes[corpus.rows(Role.REPORTED)])
    return {
        "used_labels": corpus.split.used_labels,
        "scored_on": hashlib.sha256(reported.astype("<i8").tobytes()).hexdigest()[:16],
    }


def write_config(folder: Path, config: Any) -> None:
    """Write the settings."""
    write_text(folder / CONFIG, yaml.safe_dump(plain(config), sort_keys=False, allow_unicode=True))


def write_summary(folder: Path, summary: Mapping[str, Any]) -> None:
    """Write the final values, which marks the run as finished."""
    write_text(folder / SUMMARY, json.dumps(summary, indent=2) + "\n")


@contextmanager
def hold(config: Any) -> Iterator[Path]:
    """Lock `config.out`, unless it holds the results of other settings."""
    folder, settings = Path(config.out), plain(config)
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
        yield folder


@contextmanager
def claim(command: str, config: Any, corpus: Corpus, **stored: Any) -> Iterator[Output]:
    """Hold `config.out` for this run: a new one, or the same one started earlier."""
    settings = plain(config)
    stored |= {
        "format_version": FORMAT_VERSION,
        "command": command,
        "config": settings,
        "run_id": secrets.token_hex(4),
        "classes": corpus.labeled.classes if corpus.has_labels else [],
        "split": corpus.record(pretrained=command == "pretrain").state_dict(),
        "fingerprint": corpus.fingerprint() + stored.get("fingerprint", ""),
    }
    with hold(config) as folder:
        output = Output(folder, stored, scoring_facts(corpus))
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
            write_config(folder, config)
        yield output


def _refuse_other_run(folder: Path, settings: Mapping[str, Any]) -> None:
    require(not folder.is_file(), f"{folder} is a file. Give --out a folder.")
    require(
        not (folder / REPORT).exists() or is_report(folder / REPORT),
        f"{folder} already has a {REPORT}. Choose another --out.",
    )
    if (folder / CONFIG).exists():
        _refuse_other_settings(folder, read_settings(folder / CONFIG), settings)
    else:
        for name in (CHECKPOINT, SUMMARY, METRICS, FINDINGS):
            require(
                not (folder / name).exists(),
                f"{folder} already has a {name}. Choose another --out.",
            )


def _refuse_other_settings(
    folder: Path, stored: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    old, new = _identity(upgrade_settings(stored)), _identity(given)
    for name in new | old:
        require(
            old.get(name) == new.get(name),
            f"{folder} holds a different run: its {name} is {old.get(name)}, not "
            f"{new.get(name)}. Choose another --out.",
        )


def _identity(settings: Mapping[str, Any]) -> dict[str, Any]:
    return flat_settings({k: v for k, v in settings.items() if k not in _INCIDENTAL})


def announce(facts: Mapping[str, Any]) -> None:
    """Print what was chosen, once for all ranks."""
    if global_rank() == 0:
        terminal.print_facts(facts)


def conclude(folder: Path, already: bool = False) -> Run:
    """Write the report and print the results, once for all ranks, and return the finished run."""
    run = Run(folder)
    if global_rank() == 0:
        terminal.print_results(run.summary)
        if not (already and (folder / REPORT).exists()):
            write_report([folder], folder / REPORT)
        terminal.say(f"{'This run had already finished:' if already else 'Saved'} {run.path}")
        terminal.say(f"Open {run.path / REPORT}")
    return run
