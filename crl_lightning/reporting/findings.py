"""`findings.json`, which holds a run's verdicts and the data for its report's pictures."""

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
    """Return the content of a run's `findings.json`, or nothing if it has none yet."""
    path = folder / FINDINGS
    return json.loads(path.read_bytes()) if path.exists() else {}


class Findings:
    """Rewrites the file at each verdict. A resumed run keeps its verdicts up to `resume_step`.

    `facts` are stored unchanged. `names` are shown for rows without files, such as embeddings.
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

    def note_untrained(self, evaluation: Evaluation) -> None:
        """Keep the untrained encoder's spectrum, to draw beside later ones."""
        self._found["untrained"] = _shape(evaluation)

    def note_answers(self, test_set: TestSet, head: LinearHead) -> None:
        """Record the mistakes of `head` on the test set. Every rank must call this."""
        answers = Answers.of(head, test_set.features)
        if rank():
            return
        self._found["mistakes"] = record_mistakes(self.folder, test_set, answers, self._gallery)
        write_text(self.folder / FINDINGS, json.dumps(self._found))

    def add(self, verdict: Verdict, evaluation: Evaluation | None = None) -> None:
        """Record `verdict`, replacing any at its step, and the pictures of `evaluation`."""
        earlier = [v for v in self._found["verdicts"] if v["step"] < verdict.step]
        entry = {name: getattr(verdict, name) for name in ("step", "state", "sentence", "bad")}
        self._found["verdicts"] = [*earlier, entry]
        if evaluation is not None:
            pictures = _shape(evaluation) | self._gallery(evaluation)
            self._found["latest"] = {"step": evaluation.step, **pictures}
        write_text(self.folder / FINDINGS, json.dumps(self._found))

    def follow(self, verdict: Verdict, evaluation: Evaluation | None) -> None:
        """Record a verdict as `add` does, and the untrained spectrum if this is step 0."""
        if evaluation is not None and not evaluation.step:
            self.note_untrained(evaluation)
        self.add(verdict, evaluation)


def _shape(evaluation: Evaluation) -> dict[str, list[float]]:
    parts = {"spectrum": evaluation.shape.spectrum, "spreads": evaluation.shape.spreads}
    return {name: [float(f"{x:.4g}") for x in part.tolist()] for name, part in parts.items()}
