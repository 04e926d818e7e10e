"""The answer to "is it working?": one sentence with its evidence and a next step."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from scipy.stats import norm, t
from torch import Tensor

from crl_lightning.errors import Diverged
from crl_lightning.evaluation.evaluator import Evaluation

LEARNING, PLATEAUED, COLLAPSED, DIVERGED = "learning", "plateaued", "collapsed", "diverged"
SHORTCUT, TOO_EARLY = "shortcut", "too early to tell"
NO_LABELS = "no collapse seen; quality unknown without labels"
NO_BASELINE = "no collapse seen; no untrained encoder to compare with"

NOISE = 2.5  # standard errors; more than the usual 2, because a run is judged many times
FOLD_NOISE = 1.1  # folds fit on each other's images, and were measured to vary this much more
WORTHWHILE = 0.03  # a gain over the untrained encoder that is shown to be under this is none
PLATEAU = 0.02  # the same for the gain over the last two thirds of the steps
EARLY_DIP, EARLY_STEPS = 0.1, 500  # healthy runs can first fall below the untrained encoder
SOLVED, SOLVING = 0.95, 0.1  # a share of positives found, and a rise in it
NOTHING, SETBACK = 0.01, 0.1  # a share of the variance explained, and a fall in it
FLAT_SPREAD, RANK_KEPT = 1e-3, 0.25
STILL = 1e-4  # the weights' movement, relative to their size
_IDENTICAL = 1e-6
_SHORTEST_SPAN = 50  # steps; over fewer, BatchNorm's statistics lag and no trend shows
_THINNING = 1.1
_FEWEST_DISTINCT, _ONE_DIRECTION = 10, 1.5  # examples; an effective rank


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

    @property
    def words(self) -> dict[str, str]:
        """Its text entries in a summary."""
        return {"verdict": self.state, "verdict/text": self.sentence}

    def with_test_result(self, changes: Mapping[str, float]) -> Verdict:
        """Add the test set's `changes` in accuracy to the evidence, if they tell another story.

        The state and the next step stay as they are, so the test set decides nothing.
        """
        gain, noise = (self.scores.get(f"verdict/{name}", 0) for name in ("gain", "noise"))
        if all(_sign(change, WORTHWHILE) == _sign(gain, noise) for change in changes.values()):
            return self
        listed = ", ".join(f"{name} {100 * change:+.1f} points" for name, change in changes.items())
        return self._replace(evidence=f"{self.evidence}, while the test set shows {listed}")

    @classmethod
    def of_divergence(cls, error: Diverged, step: int) -> Verdict:
        """The verdict on a run whose numbers are no longer finite."""
        return cls(error.step or step, DIVERGED, error.evidence, error.cure, bad=True)


def _sign(change: float, limit: float) -> int:
    return (change > limit) - (change < -limit)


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
    def saturated(self) -> bool:
        """Whether accuracy is so high that no worthwhile gain is left to measure."""
        return self.after + WORTHWHILE > 1

    def under(self, limit: float) -> bool:
        """Whether no gain is seen, and one of `limit` is ruled out."""
        return not self.rose and self.change + self.margin < limit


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
    """Remembers a run's checks, thinned as it goes, and compares each new one with them.

    A `warm` run started from trained weights. `cross_validated` says how its checks must be made,
    since a comparison needs the same images scored in the same way.
    """

    def __init__(self, warm: bool = False) -> None:
        self.warm, self.cross_validated = warm, True
        self._history: list[dict[str, Any]] = []
        self._setback: str | None = None

    def state_dict(self) -> dict[str, Any]:
        """Plain data and tensors."""
        return {
            "history": self._history,
            "setback": self._setback,
            "cross_validated": self.cross_validated,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        self._history, self._setback = list(state["history"]), state["setback"]
        self.cross_validated = state.get("cross_validated", False)  # absent up to version 0.5.0

    @property
    def untrained(self) -> dict[str, Any] | None:
        """What is kept of the check at step 0."""
        return self._history[0] if self._history and not self._history[0]["step"] else None

    def remember(self, check: Evaluation) -> None:
        """Keep what later comparisons need."""
        if all(abs(check.step - e["step"]) > (_THINNING - 1) * e["step"] for e in self._history):
            health = {k: v for k, v in check.scores.items() if k.startswith("health/")}
            entry = {"step": check.step, "accuracy": check.accuracy, "weights": check.weights}
            self._history = sorted([*self._history, entry | health], key=lambda e: e["step"])

    def verdict(self, check: Evaluation, warmup_steps: int = 0, finished: bool = False) -> Verdict:
        """Judge `check`, and remember it."""
        earlier = [entry for entry in self._history if entry["step"] < check.step]
        case = _Case(check, earlier, warmup_steps, finished, self.warm)
        self.remember(check)
        verdict = case.decide()._replace(scores=case.scores())
        if verdict.state in (COLLAPSED, DIVERGED):
            self._setback = f"it had {verdict.state} at step {check.step:,}"
        elif self._setback and not verdict.bad:  # a decaying rate can hide a rate that is too high
            return verdict._replace(next_step=f"{self._setback}, so try a lower --optimizer.lr")
        return verdict


class _Case:
    """One check beside the earlier ones. The first rule that applies decides."""

    def __init__(
        self,
        check: Evaluation,
        earlier: list[dict[str, Any]],
        warmup_steps: int,
        finished: bool,
        warm: bool,
    ) -> None:
        self.warm, self.baseline = warm, "at the start" if warm else "untrained"
        self.check, self.step, self.earlier, self.finished = check, check.step, earlier, finished
        self.warming_up = check.step <= warmup_steps and not finished
        self.start = earlier[0] if earlier and not earlier[0]["step"] else None
        self.labeled = len(check.accuracy) > 0
        self.gain = self._since(self.start) if self.start and self.labeled else None
        self.retrieval = check.scores.get("health/retrieval", 0.0)
        self.explained = check.scores.get("health/explained")
        self.perplexity = check.scores.get("health/perplexity")
        self.filling = 0.0  # the share by which the held-out loss on blanks has fallen
        if (
            self.perplexity
            and self.start
            and (before := self.start.get("health/perplexity", 1)) > 1
        ):
            self.filling = 1 - math.log(self.perplexity) / math.log(before)
        self.identical = check.scores.get("health/alignment", 1) < _IDENTICAL
        # A cosine schedule has spent half of its rate by a third of its steps.
        latest = min(self.step // 3, self.step - _SHORTEST_SPAN)
        self.reference = next((e for e in reversed(earlier) if 0 < e["step"] <= latest), None)
        self.go_on = "train for longer" if finished else "let it run"

    def _since(self, entry: dict[str, Any], tries: int = 1) -> Gain:
        gain = paired_gain(entry["accuracy"], self.check.accuracy, self.check.units, tries)
        return gain._replace(margin=FOLD_NOISE * gain.margin) if self.check.folds > 1 else gain

    def _say(self, state: str, evidence: str, next_step: str, bad: bool = False) -> Verdict:
        return Verdict(self.step, state, evidence, next_step, bad)

    def scores(self) -> dict[str, float]:
        scores = {"verdict/accuracy": float(self.check.accuracy.mean())} if self.labeled else {}
        if self.gain is not None:
            scores |= {"verdict/gain": self.gain.change, "verdict/noise": self.gain.margin}
        return scores

    def decide(self) -> Verdict:
        if not self.step:  # until BatchNorm has seen data, a deep network can look constant
            next_step = "train it" if self.finished else "wait for the next check"
            return self._say(TOO_EARLY, f"the encoder is {self.baseline}", next_step)
        if verdict := _constant(self.check) or self._lost_rank() or self._stillness():
            return verdict
        if verdict := self._failed_reconstruction() or self._failed_filling():
            return verdict
        if not self.labeled:
            settled = not self.warming_up and self.step >= _SHORTEST_SPAN
            next_step = "give --labeled a few hundred labelled examples"
            verdict = _unmonitored(self.check, next_step, settled)
        elif self.gain is None:
            verdict = self._say(TOO_EARLY, "there was no check at step 0", "wait for the last one")
        else:
            verdict = self._quality(self.gain)
        if self.identical and not verdict.bad:
            return verdict._replace(next_step="the positives are identical, so turn the views on")
        return verdict

    def _lost_rank(self) -> Verdict | None:
        if self.start is None or self.warming_up or self.step < _SHORTEST_SPAN:
            return None
        rank, before = self.check.scores["health/rankme"], self.start["health/rankme"]
        # A good encoder for few classes has a low rank too, so progress excuses it.
        progress = self.retrieval > self.start.get("health/retrieval", 0) + SOLVING
        progress |= (self.explained or 0) > max(0, self.start.get("health/explained", 0)) + SOLVING
        progress |= self.filling > SOLVING
        if (gain := self.gain) is not None:
            progress = gain.rose or gain.saturated or (progress and not gain.under(WORTHWHILE))
        if progress or rank >= RANK_KEPT * before:
            return None
        evidence = (
            f"the features' effective rank is {rank:.1f}, down from {before:.1f} {self.baseline}, "
            "with no progress seen"
        )
        return self._say(COLLAPSED, evidence, "lower --optimizer.lr", bad=True)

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

    def _failed_reconstruction(self) -> Verdict | None:
        if self.explained is None or self.warming_up or self.step < _SHORTEST_SPAN:
            return None
        best = max((entry.get("health/explained", 0) for entry in self.earlier), default=0)
        if best > NOTHING and self.explained < best - SETBACK:
            evidence = f"{_explained(self.explained)}, down from {best:.0%}"
            return self._say(DIVERGED, evidence, "lower --optimizer.lr", bad=True)
        had_time = self.finished or self.step >= EARLY_STEPS
        if self.explained < NOTHING and had_time and not (self.gain and self.gain.rose):
            evidence = "the reconstructions are no better than one answer for every image"
            return self._say(PLATEAUED, evidence, "train for longer or change --optimizer.lr", True)
        return None

    def _failed_filling(self) -> Verdict | None:
        if self.perplexity is None or self.warming_up or self.step < _SHORTEST_SPAN:
            return None
        best = min((e.get("health/perplexity", math.inf) for e in self.earlier), default=math.inf)
        if self.perplexity <= (1 + SETBACK) * best:
            return None
        evidence = f"held-out perplexity is {self.perplexity:.4g}, up from {best:.4g}"
        return self._say(DIVERGED, evidence, "train for fewer steps or lower --optimizer.lr", True)

    def _unhelpful(self, state: str, evidence: str, next_step: str) -> Verdict:
        """Bad accuracy, which is no fault of the optimiser's if the reconstructions are good."""
        if self.filling > SOLVING:
            evidence = f"held-out perplexity has fallen to {self.perplexity:.4g}, yet {evidence}"
            return self._say(SHORTCUT, evidence, "fine-tune it, or try quick_thoughts", True)
        if self.explained is None or self.explained < SOLVING:
            return self._say(state, evidence, next_step, bad=True)
        cure = "hide more of the image or add noise, or try a contrastive method"
        return self._say(SHORTCUT, f"{_explained(self.explained)}, yet {evidence}", cure, True)

    def _quality(self, gain: Gain) -> Verdict:
        against = (
            f"monitoring accuracy is {gain.after:.1%} against {gain.before:.1%} {self.baseline} "
            f"({gain})"
        )
        recent = self.reference and self._since(self.reference)
        if self.warming_up:
            return self._say(LEARNING if gain.rose else TOO_EARLY, against, self.go_on)
        if self.warm and gain.fell:  # only a run from random weights is allowed an early dip
            evidence = f"the pretrained encoder has got worse, since {against}"
            cure = "keep the starting weights, or lower --optimizer.lr"
            return self._unhelpful(DIVERGED, evidence, cure)
        if verdict := self._shortcut(gain, against):
            return verdict
        settled = self.step >= EARLY_STEPS or bool(recent and recent.under(PLATEAU))
        stuck = settled and not (recent and recent.rose)
        peak = max(self.earlier, key=lambda entry: float(entry["accuracy"].mean()))
        drop = self._since(peak, len(self.earlier))
        if drop.fell and (peak["step"] or stuck or drop.change < -EARLY_DIP):
            evidence = (
                f"monitoring accuracy fell from {drop.before:.1%} at step {peak['step']:,} to "
                f"{drop.after:.1%} ({drop})"
            )
            return self._unhelpful(DIVERGED, evidence, "lower --optimizer.lr or check the views")
        if gain.rose:
            return self._trend(gain, recent or None, against)
        if gain.under(WORTHWHILE) and stuck and not gain.saturated:
            return self._unhelpful(PLATEAUED, against, "check --optimizer.lr and the views")
        if self.warm and self.finished and gain.margin > WORTHWHILE and not gain.saturated:
            # More training may as well do harm.
            return self._say(TOO_EARLY, against, "monitor on more labelled examples")
        return self._say(TOO_EARLY, against, self._unsure(gain))

    def _shortcut(self, gain: Gain, against: str) -> Verdict | None:
        if self.retrieval < SOLVED or gain.rose or gain.saturated:
            return None
        if self.identical:
            evidence = f"the positives are identical, and {against}"
        elif gain.under(WORTHWHILE):
            evidence = f"{self.retrieval:.0%} of positives are found, yet {against}"
        else:
            return None
        return self._say(SHORTCUT, evidence, "use stronger views", bad=True)

    def _trend(self, gain: Gain, recent: Gain | None, against: str) -> Verdict:
        if recent is None or self.reference is None:
            return self._say(
                LEARNING, against, self._unsure(gain) if gain.saturated else self.go_on
            )
        evidence = f"{against}, and {{}} since step {self.reference['step']:,} ({recent})"
        if recent.under(PLATEAU):
            next_step = "stop here, or try more data, other views or a larger encoder"
            return self._say(PLATEAUED, evidence.format("flat"), next_step)
        if recent.rose:
            return self._say(LEARNING, evidence.format("higher"), self.go_on)
        return self._say(LEARNING, evidence.format("within the noise"), self._unsure(recent))

    def _unsure(self, gain: Gain) -> str:
        if gain.saturated:
            return "monitor on a harder task to see further gains"
        return self.go_on + ", or monitor on more labelled examples" * (gain.margin > WORTHWHILE)


def _explained(share: float) -> str:
    return f"the reconstructions explain {max(0, share):.0%} of the variance"


def _describe_health(check: Evaluation) -> str:
    scores = check.scores
    text = f"the features' effective rank is {scores['health/rankme']:.0f}"
    if "health/retrieval" in scores:
        text += f", and {scores['health/retrieval']:.0%} of positives are found"
    if "health/perplexity" in scores:
        text += f", and held-out perplexity is {scores['health/perplexity']:.4g}"
    if "health/explained" in scores:
        text += f", and {_explained(scores['health/explained'])}"
    return text


def _unmonitored(check: Evaluation, next_step: str, settled: bool = True) -> Verdict:
    health = _describe_health(check)
    if check.has_labels:
        evidence = f"{health}, but the classes have too few examples or groups to monitor on"
        return Verdict(check.step, TOO_EARLY, evidence, "add some to each")
    if check.distinct < _FEWEST_DISTINCT:  # their number limits the rank, whatever the encoder
        evidence = f"the data has {check.distinct} distinct example(s), too few to show a collapse"
        return Verdict(check.step, TOO_EARLY, evidence, "add examples that are not copies")
    ranks = (check.scores.get(f"health/{name}", 1) for name in ("rankme", "centered_rank"))
    if max(ranks) < _ONE_DIRECTION:
        evidence = "the features vary along only one direction"
        if not settled:
            return Verdict(check.step, TOO_EARLY, evidence, "train for longer")
        next_step = "check the data and the encoder, or lower the learning rate"
        return Verdict(check.step, COLLAPSED, evidence, next_step, bad=True)
    return Verdict(check.step, NO_LABELS, health, next_step)


def _constant(check: Evaluation) -> Verdict | None:
    cure = "check the encoder and the loss, or lower the learning rate"
    for name, what in (("spread", "features"), ("embedding_spread", "head's outputs")):
        spread = check.scores.get(f"health/{name}", 1)
        if spread < FLAT_SPREAD:
            evidence = f"the {what} are the same for every input (relative spread {spread:.1g})"
            return Verdict(check.step, COLLAPSED, evidence, cure, bad=True)
    return None


def verdict_alone(check: Evaluation) -> Verdict:
    """The verdict on embeddings whose encoder, and so whose untrained state, is not at hand."""
    if verdict := _constant(check):
        return verdict
    if not len(check.accuracy):
        return _unmonitored(check, "add labels, several for each class")
    accuracy = float(check.accuracy.mean())
    evidence = f"{_describe_health(check)}, and monitoring accuracy is {accuracy:.1%}"
    next_step = "measure another encoder too, and compare with crl report"
    return Verdict(0, NO_BASELINE, evidence, next_step, scores={"verdict/accuracy": accuracy})
