"""Starting or resuming a run in its folder, and writing its results there."""

import hashlib
import json
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from pytorch_lightning.loggers import Logger

from crl_lightning.callbacks.common import log_verdict
from crl_lightning.data import Corpus
from crl_lightning.data.record import Role
from crl_lightning.errors import Diverged, UserError, needing_room, require
from crl_lightning.evaluation.saved import delete_saved_scoring
from crl_lightning.evaluation.verdict import Verdict
from crl_lightning.files import plain, write_text
from crl_lightning.reporting import MetricsCSV, WandbConfig, terminal, tracking
from crl_lightning.reporting.findings import Findings
from crl_lightning.reporting.metrics_csv import read_rows
from crl_lightning.reporting.page import REPORT, write_report
from crl_lightning.reporting.record import CONFIG, METRICS, SUMMARY
from crl_lightning.workflows.cluster import global_rank
from crl_lightning.workflows.folder import hold, read_note, write_note
from crl_lightning.workflows.formats import FORMAT_VERSION
from crl_lightning.workflows.inheritance import refuse_other_settings
from crl_lightning.workflows.recovery import is_finished, newest_whole, prepare_to_resume
from crl_lightning.workflows.run import CHECKPOINT, Run

_UNFLUSHED_ROWS = 300  # W&B writes its own log in blocks of 32 KiB, and a kill loses the last


@dataclass
class Output:
    """A run being written. `stored` holds the entries that every checkpoint of it carries."""

    folder: Path
    stored: dict[str, Any]
    facts: dict[str, Any]
    resume_step: int | None = None
    finished: bool = False  # whether there is nothing left to do
    trained_at: float | None = None  # by `time.time`

    @contextmanager
    def recording(self, names: np.ndarray | None = None) -> Iterator[tuple[list[Logger], Findings]]:
        """The findings and, on rank 0 alone, `metrics.csv` and W&B. A divergence gets a report."""
        findings = Findings(self.folder, self.facts, self.resume_step, names)
        if global_rank():
            yield [], findings
            return
        config, table = self.stored["config"], MetricsCSV(self.folder / METRICS, self.resume_step)
        wandb = tracking.wandb_logger(
            self.folder,
            WandbConfig(**config["wandb"]),
            settings=config,
            run_id=self.stored["run_id"],
            job_type=self.stored["command"],
            tags=["used labels"] if self.facts["used_labels"] else [],
            on_finish=self._note_wandb,
        )
        with needing_room(self.folder), wandb as logger:
            terminal.print_facts({"W&B": tracking.describe(logger)})
            self._follow_sweep(logger.experiment)
            self._send_again(logger)
            try:
                yield [table, logger], findings
            except Diverged as error:
                findings.add(Verdict.of_divergence(error, findings.step))
                write_report([self.folder], self.folder / REPORT)
                raise

    def _follow_sweep(self, run: Any) -> None:
        """Keep the id, project and entity that a sweep's agent chose, for a resume by hand."""
        if not run.disabled and run.id != self.stored["run_id"]:
            self.stored["run_id"] = run.id
            place = {"project": run.project, "entity": run.entity or None}
            self.stored["config"]["wandb"] |= place
            write_note(self.folder, run_id=run.id)
            write_config(self.folder, self.stored["config"])

    def _note_wandb(self, step: int, whole: bool) -> None:
        entries = {"wandb_step": step, "wandb_failed": None} if whole else {"wandb_failed": step}
        write_note(self.folder, **entries)

    def _send_again(self, logger: Logger) -> None:
        """Give W&B the rows before the checkpoint that it may have lost to a kill or a failure."""
        if self.resume_step is None or not (self.folder / METRICS).exists():
            return
        note, rows = read_note(self.folder), read_rows(self.folder / METRICS)
        doubtful, failed = (
            range(note["wandb_step"] + 1, self.resume_step + 1),
            note.get("wandb_failed"),
        )
        given = sum(failed is None or int(row["step"]) <= failed for row in rows)
        for row in rows[max(0, given - _UNFLUSHED_ROWS) :]:
            if (step := int(row.pop("step"))) in doubtful:
                logger.log_metrics({name: float(text) for name, text in row.items() if text}, step)

    def finish(
        self,
        loggers: list[Logger],
        step: int,
        scores: Mapping[str, Any],
        logged: Mapping[str, Any],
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
        scoring = {"time/scoring_s": time.time() - self.trained_at} if self.trained_at else {}
        write_summary(self.folder, {"step": step, **logged, **scoring, **final})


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
    delete_saved_scoring(folder)


@contextmanager
def claim(
    command: str, config: Any, corpus: Corpus, earlier: Run | None = None, **stored: Any
) -> Iterator[Output]:
    """Hold `config.out` for this run: a new one, or the same one started `earlier`."""
    settings = plain(config)
    stored |= {
        "format_version": FORMAT_VERSION,
        "literal_layouts": earlier is not None and earlier.reads_literally,
        "command": command,
        "config": settings,
        "classes": corpus.labeled.classes if corpus.has_labels else [],
        "split": corpus.record(pretrained=command != "probe").state_dict(),
        "fingerprint": corpus.fingerprint() + stored.get("fingerprint", ""),
    }
    with hold(config, resuming=earlier is not None) as folder:
        if earlier is None or earlier.replaced:  # by a job that ended while this one was starting
            earlier = newest_whole(folder)
        require(
            (folder / CHECKPOINT).exists() or not (folder / SUMMARY).exists(),
            f"{folder} holds a finished run, but no {CHECKPOINT}. Restore it, or "
            "choose another --out.",
        )
        output = Output(folder, stored, scoring_facts(corpus))
        signature = hashlib.sha256(f"{settings}{stored['fingerprint']}".encode()).hexdigest()
        note = read_note(folder)
        if earlier is None:
            same = note.get("signature") == signature
            stored["run_id"] = note["run_id"] if same else secrets.token_hex(4)
            sent = -1
        else:
            saved = earlier.checkpoint
            refuse_other_settings(folder, saved["config"], settings)
            if saved["fingerprint"] != stored["fingerprint"]:
                raise UserError(_changed_inputs(earlier, corpus, command))
            stored |= {name: saved[name] for name in ("run_id", "encoder")}
            output.resume_step = step = saved["global_step"]
            output.finished = is_finished(earlier)
            sent = min(step, note.get("wandb_step", step))
            del saved
        if global_rank() == 0 and not output.finished:
            with needing_room(folder):
                (folder / REPORT).unlink(missing_ok=True)  # it is made again at the end
                if earlier is not None:
                    prepare_to_resume(earlier)
                write_note(folder, run_id=stored["run_id"], signature=signature, wandb_step=sent)
                write_config(folder, config)
        if earlier is not None:
            earlier.forget()
        yield output


def _changed_inputs(earlier: Run, corpus: Corpus, command: str) -> str:
    old, new = earlier.split.hashes, corpus.split.hashes
    added, removed = len(np.setdiff1d(new, old)), len(np.setdiff1d(old, new))
    detail = f": {added:,} file(s) or name(s) are new, and {removed:,} are gone" * bool(
        added or removed
    )
    start = f", with --init_from {earlier.path} to keep its weights" * (command == "pretrain")
    return (
        f"{earlier.path} holds a run whose inputs (images, their order, labels or starting "
        f"weights) have since changed{detail}.\nRestore them, or choose another --out{start}."
    )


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
