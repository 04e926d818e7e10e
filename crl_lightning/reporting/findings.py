"""`findings.json`: the verdicts and the pictures' data, kept up to date for the report."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from crl_lightning.distributed import rank
from crl_lightning.evaluation.accuracy import Answers
from crl_lightning.evaluation.evaluator import Evaluation
from crl_lightning.evaluation.linear import LinearHead
from crl_lightning.evaluation.suite import TestSet
from crl_lightning.evaluation.verdict import Verdict
from crl_lightning.files import write_text
from crl_lightning.reporting.gallery import Gallery
from crl_lightning.reporting.mistakes import record_mistakes

FINDINGS = "findings.json"


def read_findings(folder: Path) -> dict[str, Any]:
    """What a run has found so far."""
    path = folder / FINDINGS
    return json.loads(path.read_bytes()) if path.exists() else {}


class Findings:
    """Rewrites the file at each verdict. A resumed run keeps its verdicts up to `resume_step`.

    `facts` are stored as they are. `names` stand in for the paths of rows that have no images.
    """

    def __init__(
        self,
        folder: Path,
        facts: Mapping[str, Any],
        resume_step: int | None = None,
        names: np.ndarray | None = None,
    ) -> None:
        self.folder, self._gallery = folder, Gallery(names)
        self._found = {**(read_findings(folder) if resume_step else {}), **facts}
        self._found.pop("mistakes", None)
        earlier = self._found.get("verdicts", [])
        self._found["verdicts"] = [v for v in earlier if v["step"] <= (resume_step or 0)]

    @property
    def step(self) -> int:
        """The step of the latest verdict."""
        return max((verdict["step"] for verdict in self._found["verdicts"]), default=0)

    def note_untrained(self, check: Evaluation) -> None:
        """Keep the untrained encoder's spectrum, to draw beside later ones."""
        self._found["untrained"] = _shape(check)

    def note_answers(self, test_set: TestSet, head: LinearHead) -> None:
        """Record where `head` goes wrong on the reported split. Every rank must call this."""
        answers = Answers.of(head, test_set.features)
        if rank():
            return
        self._found["mistakes"] = record_mistakes(self.folder, test_set, answers, self._gallery)
        write_text(self.folder / FINDINGS, json.dumps(self._found))

    def add(self, verdict: Verdict, check: Evaluation | None = None) -> None:
        """Record `verdict`, in place of any at its step, and the pictures of `check`."""
        earlier = [v for v in self._found["verdicts"] if v["step"] < verdict.step]
        entry = {name: getattr(verdict, name) for name in ("step", "state", "sentence", "bad")}
        self._found["verdicts"] = [*earlier, entry]
        if check is not None:
            self._found["latest"] = {"step": check.step, **_shape(check), **self._gallery(check)}
        write_text(self.folder / FINDINGS, json.dumps(self._found))

    def follow(self, verdict: Verdict, check: Evaluation | None) -> None:
        """`add`, for a run that is watched from step 0."""
        if check is not None and not check.step:
            self.note_untrained(check)
        self.add(verdict, check)


def _shape(check: Evaluation) -> dict[str, list[float]]:
    parts = {"spectrum": check.shape.spectrum, "spreads": check.shape.spreads}
    return {name: [float(f"{x:.4g}") for x in part.tolist()] for name, part in parts.items()}
