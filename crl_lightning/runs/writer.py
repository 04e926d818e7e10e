"""The locked folder of a command, and all writing to it."""

import hashlib
import json
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from pytorch_lightning.loggers import Logger

from crl_lightning.callbacks.common import log_verdict
from crl_lightning.cluster import global_rank
from crl_lightning.data import Corpus
from crl_lightning.data.splitting.record import Role
from crl_lightning.errors import Diverged, UserError, needing_room, require
from crl_lightning.evaluation.saved import delete_saved_scoring
from crl_lightning.evaluation.verdict import Verdict
from crl_lightning.files import plain, write_text
from crl_lightning.reporting import MetricsCSV, terminal, tracking
from crl_lightning.reporting.findings import Findings
from crl_lightning.reporting.metrics_csv import read_rows
from crl_lightning.reporting.page import REPORT, write_report
from crl_lightning.reporting.record import CONFIG, METRICS, SUMMARY
from crl_lightning.runs.checkpoint import CHECKPOINT, checkpoint_entries
from crl_lightning.runs.folder import hold, read_note, write_note
from crl_lightning.runs.identity import refuse_other_settings, storable
from crl_lightning.runs.recovery import is_finished, newest_whole, prepare_to_resume
from crl_lightning.runs.run import Run
from crl_lightning.runs.state import RunState

_UNFLUSHED_ROWS = 300  # W&B writes its own log in blocks of 32 KiB, and a kill loses the last


class ReportFacts(NamedTuple):
    """What the report must know from the start: whether labels were used, and a test set's hash."""

    used_labels: bool
    scored_on: str

    @classmethod
    def of(cls, corpus: Corpus) -> ReportFacts:
        """Return the facts of `corpus`."""
        hashes = np.sort(corpus.labeled.hashes[corpus.rows(Role.TEST)]).astype("<i8")
        return cls(corpus.split.used_labels, hashlib.sha256(hashes.tobytes()).hexdigest()[:16])


@dataclass
class ResultWriter:
    """Writes a command's config, metrics, findings and summary. Only rank 0 writes."""

    folder: Path
    config: Any
    facts: ReportFacts
    run_id: str = field(default_factory=lambda: secrets.token_hex(4))
    resume_step: int | None = None
    finished: bool = False  # whether there was nothing left to do when it was opened
    trained_at: float | None = None  # by `time.time`

    @classmethod
    @contextmanager
    def open(cls, config: Any, corpus: Corpus) -> Iterator[ResultWriter]:
        """Hold `config.out` for a command that saves no checkpoint."""
        with hold(config) as folder:
            writer = ResultWriter(folder, config, ReportFacts.of(corpus))
            writer.write_config()
            yield writer

    def write_config(self, **changes: Any) -> None:
        """Write the config, after any changes to it."""
        self.config = replace(self.config, **changes)
        if global_rank() == 0:
            text = yaml.safe_dump(plain(self.config), sort_keys=False, allow_unicode=True)
            write_text(self.folder / CONFIG, text)

    def findings(self, names: np.ndarray | None = None) -> Findings:
        """Return the record of verdicts and pictures. `names` stand in for missing paths."""
        return Findings(self.folder, self.facts._asdict(), self.resume_step, names)

    @contextmanager
    def logging(self, findings: Findings) -> Iterator[list[Logger]]:
        """Yield `metrics.csv` and W&B, on rank 0 alone. A divergence meanwhile gets a report."""
        if global_rank():
            yield []
            return
        wandb = tracking.wandb_logger(
            self.folder,
            self.config.wandb,
            settings=plain(self.config),
            run_id=self.run_id,
            job_type=self.config.command,
            tags=["used labels"] if self.facts.used_labels else [],
            on_finish=self._note_wandb,
        )
        with needing_room(self.folder), wandb as logger:
            terminal.announce({"W&B": tracking.describe(logger)})
            self._follow_sweep(logger.experiment)
            self._send_again(logger)
            try:
                yield [MetricsCSV(self.folder / METRICS, self.resume_step), logger]
            except Diverged as error:
                findings.add(Verdict.of_divergence(error, findings.step))
                write_report([self.folder], self.folder / REPORT)
                raise

    def _follow_sweep(self, run: Any) -> None:
        """Keep the id, project and entity that a sweep's agent chose, for a resume by hand."""
        if not run.disabled and run.id != self.run_id:
            self.run_id = run.id
            write_note(self.folder, run_id=run.id)
            wandb = replace(self.config.wandb, project=run.project, entity=run.entity or None)
            self.write_config(wandb=wandb)

    def _note_wandb(self, step: int, whole: bool) -> None:
        entries = {"wandb_step": step, "wandb_failed": None} if whole else {"wandb_failed": step}
        write_note(self.folder, **entries)

    def _send_again(self, logger: Logger) -> None:
        """Give W&B the rows before the checkpoint that it may have lost to a kill or a failure."""
        if self.resume_step is None or not (self.folder / METRICS).exists():
            return
        note, rows = read_note(self.folder), read_rows(self.folder / METRICS)
        doubtful = range(note["wandb_step"] + 1, self.resume_step + 1)
        failed = note.get("wandb_failed")
        given = sum(failed is None or int(row["step"]) <= failed for row in rows)
        for row in rows[max(0, given - _UNFLUSHED_ROWS) :]:
            if (step := int(row.pop("step"))) in doubtful:
                logger.log_metrics({name: float(text) for name, text in row.items() if text}, step)

    def finish(
        self,
        loggers: Sequence[Logger],
        step: int,
        scores: Mapping[str, Any],
        verdict: Verdict,
        logged: Mapping[str, Any] = {},
        previous: Verdict | None = None,
    ) -> None:
        """Log the final `scores` and `verdict`, and write them to the summary with those `logged`.

        `previous` is the last verdict of training, so that W&B gets no second alert of it.
        """
        if global_rank():
            return
        final = {**scores, **verdict.words, **verdict.scores}
        final["used_labels"] = self.facts.used_labels
        numbers = {k: float(value) for k, value in final.items() if not isinstance(value, str)}
        for logger in loggers:
            logger.log_metrics(numbers, step=step)
        log_verdict(loggers, verdict, previous)
        scoring = {"time/scoring_s": time.time() - self.trained_at} if self.trained_at else {}
        self.write_summary({"step": step, **logged, **scoring, **final})

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Write the final values, which marks the run as finished."""
        if global_rank() == 0:
            write_text(self.folder / SUMMARY, json.dumps(summary, indent=2) + "\n")
            delete_saved_scoring(self.folder)


@dataclass
class RunWriter(ResultWriter):
    """Writes a run that has checkpoints too, each of which holds its `state`."""

    state: RunState = field(kw_only=True)

    @classmethod
    @contextmanager
    def open_run(cls, state: RunState, corpus: Corpus, earlier: Run | None) -> Iterator[RunWriter]:
        """Hold the folder of a run: a new one, or the same one that was started `earlier`."""
        config = storable(state.config)
        with hold(config, resuming=earlier is not None) as folder:
            if earlier is None or earlier.replaced:  # by a job that ended while this one started
                earlier = newest_whole(folder)
            require(
                (folder / CHECKPOINT).exists() or not (folder / SUMMARY).exists(),
                f"{folder} holds a finished run, but no {CHECKPOINT}. Restore it, or "
                "choose another --out.",
            )
            writer = cls(
                folder, config, ReportFacts.of(corpus), state=replace(state, config=config)
            )
            if earlier is not None:
                writer._resume(earlier)
            if global_rank() == 0 and not writer.finished:
                with needing_room(folder):
                    writer._begin(earlier)
            yield writer

    def checkpoint_entries(self) -> dict[str, Any]:
        """Return what each checkpoint of the run holds besides Lightning's own entries."""
        return checkpoint_entries(replace(self.state, config=self.config, run_id=self.run_id))

    def _resume(self, earlier: Run) -> None:
        saved, state = earlier.state, self.state
        refuse_other_settings(self.folder, saved.config, self.config)
        if saved.fingerprint != state.fingerprint:
            raise UserError(_describe_changed_inputs(earlier, state))
        self.state = replace(saved, config=state.config, split=state.split, weights={})
        self.run_id, self.resume_step = saved.run_id, saved.step
        self.finished = is_finished(earlier)

    def _begin(self, earlier: Run | None) -> None:
        (self.folder / REPORT).unlink(missing_ok=True)  # it is made again at the end
        described = f"{plain(self.config)}{self.state.fingerprint}"
        signature, note = hashlib.sha256(described.encode()).hexdigest(), read_note(self.folder)
        sent = -1  # the last step that W&B is known to have
        if earlier is not None:
            prepare_to_resume(earlier)
            sent = min(earlier.state.step, note.get("wandb_step", earlier.state.step))
        elif note.get("signature") == signature:  # the same job ended before its first save
            self.run_id = note["run_id"]
        write_note(self.folder, run_id=self.run_id, signature=signature, wandb_step=sent)
        self.write_config()


def _describe_changed_inputs(earlier: Run, state: RunState) -> str:
    old, new = earlier.state.split.hashes, state.split.hashes
    added, removed = len(np.setdiff1d(new, old)), len(np.setdiff1d(old, new))
    detail = f": {added:,} file(s) or name(s) are new, and {removed:,} are gone"
    start = f", with --init_from {earlier.path} to keep its weights"
    return (
        f"{earlier.path} holds a run whose inputs (images, their order, labels or starting "
        f"weights) have since changed{detail if added or removed else ''}.\nRestore them, or "
        f"choose another --out{start if state.config.command == 'pretrain' else ''}."
    )


def conclude(folder: Path, already_finished: bool = False) -> Run:
    """Write the report and print the results, once for all ranks, and return the finished run."""
    run = Run(folder)
    if global_rank() == 0:
        terminal.print_results(run.summary)
        if not (already_finished and (folder / REPORT).exists()):
            write_report([folder], folder / REPORT)
        lead = "This run had already finished:" if already_finished else "Saved"
        terminal.say(f"{lead} {run.path}")
        terminal.say(f"Open {run.path / REPORT}")
    return run
