"""Choosing on validation data among a training's start, its end and blends of their weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from crl_lightning.evaluation.evaluator import Evaluation
from crl_lightning.evaluation.verdict import COLLAPSED, DIVERGED, WORTHWHILE, Gain, Verdict
from crl_lightning.evaluation.verdict_rules import gain_since

ADAPTED, START_KEPT = "adapted", "start kept"
SHARES = (1 / 3, 2 / 3, 1.0)  # how far each candidate lies from the start towards the end
_UNVERIFIED = "the run keeps its last weights, which are unverified and may be worse than the start"


class Choice(NamedTuple):
    """The kept weights lie `share` of the way from the start to the end.

    `verdict` says why, and is None if nothing verified them.
    """

    share: float
    verdict: Verdict | None = None

    @property
    def scores(self) -> dict[str, Any]:
        """The choice's entries in a summary."""
        name = {0.0: "start", 1.0: "end"}.get(self.share, "blend")
        return {"kept": name, "kept/share": self.share, "kept/verified": self.verdict is not None}

    def final_verdict(self, usual: Verdict) -> Verdict:
        """Return the run's verdict, given the `usual` one, which knows nothing of the choice."""
        return self.verdict or usual._replace(evidence=f"{usual.evidence}; {_UNVERIFIED}")


def choose(start: Evaluation, candidates: Mapping[float, Evaluation]) -> Choice:
    """Return the most accurate of the `candidates`, by share, that shows a gain over the `start`.

    A gain in kNN and 5-shot accuracy must not hide a loss of the linear probe.
    """
    gains = {s: gain_since(start.accuracy, each, len(candidates)) for s, each in candidates.items()}
    probes = {s: e.scores["probe/top1"] - start.scores["probe/top1"] for s, e in candidates.items()}
    shown = [share for share, gain in gains.items() if gain.rose and probes[share] >= 0]
    best = max(shown or gains, key=lambda share: gains[share].change)
    gain, step = gains[best], candidates[best].step
    which = (
        "the last weights" if best == 1 else f"a blend {best:.0%} of the way to the last weights"
    )
    against = f"{gain.after:.1%} against {gain.before:.1%} at the start ({gain})"
    if shown:
        evidence = f"the run keeps {which}, with a validation accuracy of {against}"
        next_step = "use it, or try a longer training"
        return Choice(best, Verdict(step, ADAPTED, evidence, next_step, scores=gain.scores))
    evidence = f"training showed no gain, with a validation accuracy of at best {against}"
    if gain.rose:
        evidence += f" but a linear probe {-100 * probes[best]:.1f} points lower"
    end, unchanged = gains[max(gains)], gain._replace(after=gain.before)
    return Choice(
        0.0, Verdict(step, START_KEPT, evidence, _advice(end), end.fell, unchanged.scores)
    )


def choose_without_labels(last: Verdict | None) -> Choice:
    """Return the end of training, unless the `last` verdict found it collapsed or diverged."""
    if last is None or last.state not in (COLLAPSED, DIVERGED):
        return Choice(1.0)
    return Choice(0.0, last._replace(state=START_KEPT, evidence=f"in training, {last.evidence}"))


def _advice(end: Gain) -> str:
    if end.fell:
        return "the last weights were worse, so lower --optimizer.lr or --train_layers"
    if end.saturated:
        return "use the start, or validate on a harder task"
    if end.margin > WORTHWHILE:
        return "use the start, or validate on more labelled examples"
    return "use the start, or try a longer training"
