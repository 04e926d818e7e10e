"""The answer to "is it working?": one sentence with its evidence and a next step."""

import math
from typing import Any, NamedTuple

import torch
from scipy.stats import norm, t
from torch import Tensor

from crl_lightning.errors import Diverged
from crl_lightning.evaluation.watch import Check

LEARNING, PLATEAUED, COLLAPSED, DIVERGED = "learning", "plateaued", "collapsed", "diverged"
SHORTCUT, TOO_EARLY = "shortcut", "too early to tell"
NO_LABELS = "no collapse seen; quality unknown without labels"
NO_BASELINE = "no collapse seen; no untrained encoder to compare with"

NOISE = 2.5  # standard errors; more than the usual 2, because a run is judged many times
WORTHWHILE = 0.03  # a gain in accuracy that is shown to be under this counts as none
SOLVED = 0.95
FLAT_SPREAD, FLAT_RANK = 1e-3, 2.0
STILL = 1e-4
_SHORTEST_SPAN = 50  # steps over which no gain can mean a plateau
_THINNING = 1.1


class Verdict(NamedTuple):
    """`bad` ones call for action. `scores` holds the evidence as numbers."""

    step: int
    state: str
    evidence: str
    next_step: str
    bad: bool = False
    scores: dict[str, float] = {}  # noqa: RUF012

    @property
    def sentence(self) -> str:
        """The verdict as it is shown."""
        return f"{self.state.capitalize()}: {self.evidence}; {self.next_step}."

    @classmethod
    def of_divergence(cls, error: Diverged, step: int) -> "Verdict":
        """The verdict on a run whose numbers are no longer finite."""
        return cls(error.step or step, DIVERGED, error.evidence, error.cure, bad=True)


class Gain(NamedTuple):
    """A paired difference in accuracy, and the `margin` within which it is noise."""

    before: float
    after: float
    margin: float

    @property
    def change(self) -> float:
        """after - before."""
        return self.after - self.before

    def __str__(self) -> str:
        return f"{100 * self.change:+.1f} points, noise {100 * self.margin:.1f}"

    @property
    def rose(self) -> bool:
        """Whether it is a gain beyond the noise."""
        return self.change > self.margin

    @property
    def fell(self) -> bool:
        """Whether it is a loss beyond the noise, and large enough to matter."""
        return self.change < -max(self.margin, WORTHWHILE)

    @property
    def flat(self) -> bool:
        """Whether a worthwhile gain is ruled out."""
        return not self.rose and self.change + self.margin < WORTHWHILE


def paired_gain(before: Tensor, after: Tensor, units: Tensor, tries: int = 1) -> Gain:
    """Compare two results [M] on the same images. Images of one unit may err together.

    The margin is wider if `before` was picked from several `tries`.
    """
    differences = (after - before).double()
    units = units.unique(return_inverse=True)[1]
    residuals = torch.bincount(units, differences - differences.mean())
    count, margin = len(residuals), 1.0
    if count > 1:
        # One disagreement is added, or a few images that all agree would seem to have no noise.
        squares = float(residuals.square().sum()) * count / (count - 1) + (len(units) / count) ** 2
        margin = min(
            1.0, t.isf(norm.sf(NOISE) / tries, count - 1) * math.sqrt(squares) / len(units)
        )
    return Gain(float(before.mean()), float(after.mean()), float(margin))


class Judge:
    """Remembers a run's checks, thinned as it goes, and compares each new one with them."""

    def __init__(self) -> None:
        self._history: list[dict[str, Any]] = []

    def state_dict(self) -> dict[str, Any]:
        """Plain data and tensors."""
        return {"history": self._history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        self._history = list(state["history"])

    @property
    def untrained(self) -> dict[str, Any] | None:
        """What is kept of the check at step 0."""
        return self._history[0] if self._history and not self._history[0]["step"] else None

    def remember(self, check: Check) -> None:
        """Keep what later comparisons need."""
        if all(abs(check.step - e["step"]) > (_THINNING - 1) * e["step"] for e in self._history):
            health = {k: v for k, v in check.scores.items() if k.startswith("health/")}
            entry = {"step": check.step, "accuracy": check.accuracy, "weights": check.weights}
            self._history = sorted([*self._history, entry | health], key=lambda e: e["step"])

    def verdict(self, check: Check, warmup_steps: int = 0, finished: bool = False) -> Verdict:
        """Judge `check`, and remember it."""
        earlier = [entry for entry in self._history if entry["step"] < check.step]
        case = _Case(check, earlier, warmup_steps, finished)
        self.remember(check)
        return case.decide()._replace(scores=case.scores())


class _Case:
    """One check beside the earlier ones. The first rule that applies decides."""

    def __init__(
        self, check: Check, earlier: list[dict[str, Any]], warmup_steps: int, finished: bool
    ) -> None:
        self.check, self.step, self.earlier, self.finished = check, check.step, earlier, finished
        self.warming_up = check.step <= warmup_steps and not finished
        self.start = earlier[0] if earlier and not earlier[0]["step"] else None
        self.labeled = len(check.accuracy) > 0
        self.gain = self._since(self.start) if self.start and self.labeled else None
        latest = min(check.step // 2, check.step - _SHORTEST_SPAN)
        settled = [entry for entry in earlier if max(1, warmup_steps) <= entry["step"] <= latest]
        self.halfway = settled[-1] if settled else None
        self.retrieval = check.scores.get("health/retrieval")
        self.go_on = "train for longer" if finished else "let it run"

    def _since(self, entry: dict[str, Any], tries: int = 1) -> Gain:
        return paired_gain(entry["accuracy"], self.check.accuracy, self.check.units, tries)

    def _say(self, state: str, evidence: str, next_step: str, bad: bool = False) -> Verdict:
        return Verdict(self.step, state, evidence, next_step, bad)

    def scores(self) -> dict[str, float]:
        scores = {"verdict/accuracy": float(self.check.accuracy.mean())} if self.labeled else {}
        if self.gain is not None:
            scores |= {"verdict/gain": self.gain.change, "verdict/noise": self.gain.margin}
        return scores

    def decide(self) -> Verdict:
        improved = self.gain is not None and self.gain.rose
        if verdict := collapse(self.check, self.start, improved):
            return verdict
        if not self.step:
            next_step = "train it" if self.finished else "wait for the next check"
            return self._say(TOO_EARLY, "the encoder is untrained", next_step)
        if verdict := self._stillness():
            return verdict
        if not self.labeled:
            return self._say(NO_LABELS, describe_health(self.check), self._unlabeled_step())
        if self.gain is None:
            return self._say(TOO_EARLY, "there was no check at step 0", "wait for the final scores")
        return self._quality(self.gain)

    def _stillness(self) -> Verdict | None:
        # BatchNorm's statistics change the scores even when nothing is learned.
        if self.start is None or not len(start := self.start["weights"]):
            return None
        if (self.check.weights - start).norm() > STILL * start.norm():
            return None
        evidence = f"the encoder's weights have not moved in {self.step:,} steps"
        if self.warming_up:
            return self._say(TOO_EARLY, evidence, "wait for the warm-up to end")
        return self._say(PLATEAUED, evidence, "raise --optimizer.lr", bad=True)

    def _unlabeled_step(self) -> str:
        if self.check.scores.get("health/alignment", 1) < 1e-6:
            return "the two views are identical, so turn augmentation on and give --labeled"
        return "give --labeled a few hundred labelled images"

    def _quality(self, gain: Gain) -> Verdict:
        against = (
            f"monitoring accuracy is {gain.after:.1%} against {gain.before:.1%} untrained ({gain})"
        )
        unsure = "" if gain.margin < WORTHWHILE else ", or monitor on more labelled images"
        if self.warming_up and not gain.rose:
            return self._say(TOO_EARLY, against, "wait for the warm-up to end")
        if gain.flat and gain.before + WORTHWHILE > 1 and not gain.fell:
            return self._say(TOO_EARLY, against, "monitor on a task that needs training to solve")
        if gain.flat and (self.retrieval or 0) >= SOLVED:
            evidence = f"{self.retrieval:.0%} of positives are found, yet {against}"
            return self._say(SHORTCUT, evidence, "use stronger views", bad=True)
        peak = max(self.earlier, key=lambda entry: float(entry["accuracy"].mean()))
        if (drop := self._since(peak, len(self.earlier))).fell and not self.warming_up:
            evidence = (
                f"monitoring accuracy fell from {drop.before:.1%} at step {peak['step']:,} to "
                f"{drop.after:.1%} ({drop})"
            )
            return self._say(DIVERGED, evidence, "lower --optimizer.lr or check the views", True)
        if gain.flat and self.step >= _SHORTEST_SPAN:
            return self._say(PLATEAUED, against, "check --optimizer.lr and the views", bad=True)
        if not gain.rose:
            return self._say(TOO_EARLY, against, self.go_on + unsure)
        if self.halfway is None:
            return self._say(LEARNING, against, self.go_on)
        recent = self._since(self.halfway)
        evidence = f"{against}, and {{}} since step {self.halfway['step']:,} ({recent})"
        if recent.flat:
            next_step = "stop here, or try more data or a larger encoder"
            return self._say(PLATEAUED, evidence.format("flat"), next_step)
        if recent.rose:
            return self._say(LEARNING, evidence.format("still rising"), self.go_on)
        return self._say(LEARNING, evidence.format("within the noise"), self.go_on + unsure)


def describe_health(check: Check) -> str:
    """The label-free evidence, in a clause."""
    scores = check.scores
    text = f"the features' effective rank is {scores['health/rankme']:.0f}"
    if "health/retrieval" in scores:
        text += f", and {scores['health/retrieval']:.0%} of positives are found"
    return text


def collapse(check: Check, start: dict[str, Any] | None, improved: bool) -> Verdict | None:
    """The verdict if the outputs hardly vary, or vary along one line and did not at the `start`."""
    scores, rank = check.scores, check.scores["health/centered_rank"]
    cure = "lower --optimizer.lr, or check the encoder and the loss"
    for name, what in (("spread", "features"), ("embedding_spread", "head's outputs")):
        spread = scores.get(f"health/{name}", 1)
        if spread < FLAT_SPREAD:
            evidence = f"the {what} are the same for every input (relative spread {spread:.1g})"
            return Verdict(check.step, COLLAPSED, evidence, cure, bad=True)
    before = start["health/centered_rank"] if start else 0
    if rank < FLAT_RANK and rank < before / 2 and not improved:
        evidence = f"the features vary in {rank:.1f} directions, down from {before:.1f} untrained"
        return Verdict(check.step, COLLAPSED, evidence, cure, bad=True)
    return None


def verdict_alone(check: Check) -> Verdict:
    """The verdict on embeddings whose encoder, and so whose untrained state, is not at hand."""
    if verdict := collapse(check, None, improved=False):
        return verdict._replace(next_step="check the encoder and its training")
    if not len(check.accuracy):
        return Verdict(0, NO_LABELS, describe_health(check), "add labels, several for each class")
    evidence = f"{describe_health(check)}, and monitoring accuracy is {check.accuracy.mean():.1%}"
    next_step = "diagnose an untrained encoder's embeddings too, and compare with crl report"
    scores = {"verdict/accuracy": float(check.accuracy.mean())}
    return Verdict(0, NO_BASELINE, evidence, next_step, scores=scores)
