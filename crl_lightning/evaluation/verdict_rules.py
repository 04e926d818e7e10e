"""The rules that turn a pretraining's evaluations into verdicts."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from crl_lightning.evaluation.evaluator import Evaluation
from crl_lightning.evaluation.verdict import (
    COLLAPSED,
    DIVERGED,
    LEARNING,
    NO_BASELINE,
    NO_LABELS,
    PLATEAUED,
    SHORTCUT,
    TOO_EARLY,
    WORTHWHILE,
    Gain,
    Verdict,
    paired_gain,
)

FOLD_NOISE = 1.1  # folds share training images, and were measured to vary this much more
PLATEAU = 0.02  # a smaller gain over the last two thirds of the steps is a plateau
EARLY_DIP, EARLY_STEPS = 0.1, 500  # healthy runs can first fall below the untrained encoder
SOLVED = 0.95  # the share of positives retrieved at which the pretext task counts as solved
PROGRESS, SETBACK = 0.1, 0.1  # the rise and the fall in a pretext task's score that count
NOTHING = 0.01  # reconstructions that explain less of the variance are useless
FLAT_SPREAD = 1e-3  # features with a lower relative spread are constant
RANK_KEPT = 0.25  # a collapse keeps less than this share of the untrained effective rank
STILL = 1e-4  # weights that move less than this, relative to their size, have not moved
_IDENTICAL = 1e-6
_SHORTEST_SPAN = 50  # over fewer steps, BatchNorm's statistics lag and no trend shows
_THINNING = 1.1  # the least ratio between the steps of two remembered evaluations
_FEWEST_DISTINCT = 10  # examples, for a low rank to mean a collapse
_ONE_DIRECTION = 1.5  # a lower effective rank counts as a single direction


class Remembered(NamedTuple):
    """The part of an earlier evaluation that later ones are compared with."""

    step: int
    accuracy: Tensor
    weights: Tensor
    health: dict[str, float]


class VerdictRules:
    """Gives each evaluation a verdict, by comparing it with a thinned history of earlier ones.

    A `warm` run started from pretrained weights. `cross_validated` says how its evaluations must be
    made, since a comparison needs the same examples scored in the same way.
    """

    def __init__(self, warm: bool = False) -> None:
        self.warm, self.cross_validated = warm, True
        self._history: list[Remembered] = []
        self._setback: str | None = None

    def state_dict(self) -> dict[str, Any]:
        """Return the history as plain data and tensors, for a checkpoint."""
        history = [
            {"step": step, "accuracy": accuracy, "weights": weights, **health}
            for step, accuracy, weights, health in self._history
        ]
        return {
            "history": history,
            "setback": self._setback,
            "cross_validated": self.cross_validated,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._history = [
            Remembered(entry.pop("step"), entry.pop("accuracy"), entry.pop("weights"), entry)
            for entry in map(dict[str, Any], state["history"])
        ]
        self._setback = state["setback"]
        self.cross_validated = state.get("cross_validated", False)  # absent up to version 0.5.0

    @property
    def untrained(self) -> Remembered | None:
        """The evaluation at step 0, if there was one."""
        return self._history[0] if self._history and not self._history[0].step else None

    def remember(self, evaluation: Evaluation) -> None:
        """Keep what later comparisons need, unless an evaluation near this step is kept."""
        step = evaluation.step
        if all(abs(step - past.step) > (_THINNING - 1) * past.step for past in self._history):
            entry = Remembered(step, evaluation.accuracy, evaluation.weights, evaluation.health)
            self._history = sorted([*self._history, entry], key=lambda past: past.step)

    def verdict(
        self, evaluation: Evaluation, warmup_steps: int = 0, finished: bool = False
    ) -> Verdict:
        """Return the verdict on `evaluation`, and remember the evaluation."""
        earlier = [entry for entry in self._history if entry.step < evaluation.step]
        comparison = _Comparison(evaluation, earlier, warmup_steps, finished, self.warm)
        self.remember(evaluation)
        verdict = comparison.decide()._replace(scores=comparison.scores())
        if verdict.state in (COLLAPSED, DIVERGED):
            self._setback = f"it had {verdict.state} at step {evaluation.step:,}"
        elif self._setback and not verdict.bad:  # decay can hide too high a learning rate
            return verdict._replace(next_step=f"{self._setback}, so try a lower --optimizer.lr")
        return verdict


class _Comparison:
    """Compares the latest evaluation with the earlier ones. The first rule that applies decides."""

    def __init__(
        self,
        latest: Evaluation,
        earlier: list[Remembered],
        warmup_steps: int,
        finished: bool,
        warm: bool,
    ) -> None:
        self.warm, self.baseline = warm, "at the start" if warm else "untrained"
        self.latest, self.step, self.earlier = latest, latest.step, earlier
        self.finished, self.warming_up = finished, latest.step <= warmup_steps and not finished
        self.settled = not self.warming_up and self.step >= _SHORTEST_SPAN
        self.start = earlier[0] if earlier and not earlier[0].step else None
        self.labeled = len(latest.accuracy) > 0
        self.gain = self._since(self.start) if self.start and self.labeled else None
        self.retrieval = latest.scores.get("health/retrieval", 0.0)
        self.explained = latest.scores.get("health/explained")
        self.perplexity = latest.scores.get("health/perplexity")
        self.filling = 0.0  # the share by which the held-out loss on masked tokens has fallen
        before = self.start.health.get("health/perplexity", 1) if self.start else 1
        if self.perplexity and before > 1:
            self.filling = 1 - math.log(self.perplexity) / math.log(before)
        self.identical = latest.scores.get("health/alignment", 1) < _IDENTICAL
        # A cosine schedule has made about half of its total update by a third of its steps.
        limit = min(self.step // 3, self.step - _SHORTEST_SPAN)
        self.reference = next((e for e in reversed(earlier) if 0 < e.step <= limit), None)
        self.go_on = "train for longer" if finished else "let it run"

    def _since(self, entry: Remembered, tries: int = 1) -> Gain:
        return gain_since(entry.accuracy, self.latest, tries)

    def _say(self, state: str, evidence: str, next_step: str, bad: bool = False) -> Verdict:
        return Verdict(self.step, state, evidence, next_step, bad)

    def scores(self) -> dict[str, float]:
        if self.gain is not None:
            return self.gain.scores
        return {"verdict/accuracy": float(self.latest.accuracy.mean())} if self.labeled else {}

    def decide(self) -> Verdict:
        if not self.step:  # until BatchNorm has seen data, a deep network can look constant
            next_step = "train it" if self.finished else "wait for the next evaluation"
            return self._say(TOO_EARLY, f"the encoder is {self.baseline}", next_step)
        if verdict := _constant(self.latest) or self._lost_rank() or self._stillness():
            return verdict
        if verdict := self._failed_reconstruction() or self._failed_filling():
            return verdict
        if not self.labeled:
            next_step = "give --labeled a few hundred labelled examples"
            verdict = _without_accuracy(self.latest, next_step, self.settled)
        elif self.gain is None:
            verdict = self._say(TOO_EARLY, "step 0 was not evaluated", "wait for the end")
        else:
            verdict = self._quality(self.gain)
        if self.identical and not verdict.bad:
            return verdict._replace(next_step="the positives are identical, so turn the views on")
        return verdict

    def _lost_rank(self) -> Verdict | None:
        if self.start is None or not self.settled:
            return None
        start = self.start.health
        rank, before = self.latest.scores["health/rankme"], start["health/rankme"]
        # A good encoder for few classes has a low rank too, so progress excuses it.
        progress = self.retrieval > start.get("health/retrieval", 0) + PROGRESS
        progress |= (self.explained or 0) > max(0, start.get("health/explained", 0)) + PROGRESS
        progress |= self.filling > PROGRESS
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
        if self.start is None or not len(start := self.start.weights):
            return None
        if (self.latest.weights - start).norm() > STILL * start.norm():
            return None
        evidence = f"the encoder's weights have not moved in {self.step:,} steps"
        if self.warming_up:
            return self._say(TOO_EARLY, evidence, "wait for the warm-up to end")
        return self._say(PLATEAUED, evidence, "raise --optimizer.lr", bad=True)

    def _failed_reconstruction(self) -> Verdict | None:
        if self.explained is None or not self.settled:
            return None
        best = max((entry.health.get("health/explained", 0) for entry in self.earlier), default=0)
        if best > NOTHING and self.explained < best - SETBACK:
            evidence = f"{_explained(self.explained)}, down from {best:.0%}"
            return self._say(DIVERGED, evidence, "lower --optimizer.lr", bad=True)
        had_time = self.finished or self.step >= EARLY_STEPS
        if self.explained < NOTHING and had_time and not (self.gain and self.gain.rose):
            evidence = "the reconstructions are no better than a constant prediction"
            return self._say(PLATEAUED, evidence, "train for longer or change --optimizer.lr", True)
        return None

    def _failed_filling(self) -> Verdict | None:
        if self.perplexity is None or not self.settled:
            return None
        earlier = (entry.health.get("health/perplexity", math.inf) for entry in self.earlier)
        best = min(earlier, default=math.inf)
        if self.perplexity <= (1 + SETBACK) * best:
            return None
        evidence = f"held-out perplexity is {self.perplexity:.4g}, up from {best:.4g}"
        return self._say(DIVERGED, evidence, "train for fewer steps or lower --optimizer.lr", True)

    def _unhelpful(self, state: str, evidence: str, next_step: str) -> Verdict:
        """Return a bad verdict on accuracy. It blames the pretext task if that is going well."""
        if self.filling > PROGRESS:
            evidence = f"held-out perplexity has fallen to {self.perplexity:.4g}, yet {evidence}"
            return self._say(SHORTCUT, evidence, "fine-tune it, or try quick_thoughts", True)
        if self.explained is None or self.explained < PROGRESS:
            return self._say(state, evidence, next_step, bad=True)
        advice = "hide more of the image or add noise, or try a contrastive method"
        return self._say(SHORTCUT, f"{_explained(self.explained)}, yet {evidence}", advice, True)

    def _quality(self, gain: Gain) -> Verdict:
        against = (
            f"validation accuracy is {gain.after:.1%} against {gain.before:.1%} {self.baseline} "
            f"({gain})"
        )
        recent = self.reference and self._since(self.reference)
        if self.warming_up:
            return self._say(LEARNING if gain.rose else TOO_EARLY, against, self.go_on)
        if self.warm and gain.fell:  # only a run from random weights is allowed an early dip
            evidence = f"the pretrained encoder has got worse, since {against}"
            advice = "keep the starting weights, or lower --optimizer.lr"
            return self._unhelpful(DIVERGED, evidence, advice)
        if verdict := self._shortcut(gain, against):
            return verdict
        had_time = self.step >= EARLY_STEPS or bool(recent and recent.under(PLATEAU))
        stuck = had_time and not (recent and recent.rose)
        peak = max(self.earlier, key=lambda entry: float(entry.accuracy.mean()))
        drop = self._since(peak, len(self.earlier))
        if drop.fell and (peak.step or stuck or drop.change < -EARLY_DIP):
            evidence = (
                f"validation accuracy fell from {drop.before:.1%} at step {peak.step:,} to "
                f"{drop.after:.1%} ({drop})"
            )
            return self._unhelpful(DIVERGED, evidence, "lower --optimizer.lr or check the views")
        if gain.rose:
            return self._trend(gain, recent or None, against)
        if gain.under(WORTHWHILE) and stuck and not gain.saturated:
            return self._unhelpful(PLATEAUED, against, "check --optimizer.lr and the views")
        if self.warm and self.finished and gain.margin > WORTHWHILE and not gain.saturated:
            # More training is as likely to harm as to help.
            return self._say(TOO_EARLY, against, "validate on more labelled examples")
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
            advice = self._unsure(gain) if gain.saturated else self.go_on
            return self._say(LEARNING, against, advice)
        evidence = f"{against}, and {{}} since step {self.reference.step:,} ({recent})"
        if recent.under(PLATEAU):
            next_step = "stop here, or try more data, other views or a larger encoder"
            return self._say(PLATEAUED, evidence.format("flat"), next_step)
        if recent.rose:
            return self._say(LEARNING, evidence.format("higher"), self.go_on)
        return self._say(LEARNING, evidence.format("within the noise"), self._unsure(recent))

    def _unsure(self, gain: Gain) -> str:
        if gain.saturated:
            return "validate on a harder task to see further gains"
        return self.go_on + ", or validate on more labelled examples" * (gain.margin > WORTHWHILE)


def gain_since(before: Tensor, latest: Evaluation, tries: int = 1) -> Gain:
    """Compare `latest` with an earlier evaluation's `accuracy`, as one of so many `tries`."""
    gain = paired_gain(before, latest.accuracy, latest.units, tries)
    return gain._replace(margin=FOLD_NOISE * gain.margin) if latest.folds > 1 else gain


def _explained(share: float) -> str:
    return f"the reconstructions explain {max(0, share):.0%} of the variance"


def _describe_health(evaluation: Evaluation) -> str:
    scores = evaluation.scores
    text = f"the features' effective rank is {scores['health/rankme']:.0f}"
    if "health/retrieval" in scores:
        text += f", and {scores['health/retrieval']:.0%} of positives are found"
    if "health/perplexity" in scores:
        text += f", and held-out perplexity is {scores['health/perplexity']:.4g}"
    if "health/explained" in scores:
        text += f", and {_explained(scores['health/explained'])}"
    return text


def _without_accuracy(evaluation: Evaluation, next_step: str, settled: bool = True) -> Verdict:
    health = _describe_health(evaluation)
    if evaluation.has_labels:
        evidence = f"{health}, but the classes have too few examples or groups for a validation set"
        return Verdict(evaluation.step, TOO_EARLY, evidence, "add examples to each class")
    if evaluation.distinct < _FEWEST_DISTINCT:  # so few examples limit the rank of any encoder
        evidence = (
            f"the data has {evaluation.distinct} distinct example(s), too few to show a collapse"
        )
        return Verdict(evaluation.step, TOO_EARLY, evidence, "add examples that are not copies")
    ranks = (evaluation.scores.get(f"health/{name}", 1) for name in ("rankme", "centered_rank"))
    if max(ranks) < _ONE_DIRECTION:
        evidence = "the features vary along only one direction"
        if not settled:
            return Verdict(evaluation.step, TOO_EARLY, evidence, "train for longer")
        next_step = "check the data and the encoder, or lower the learning rate"
        return Verdict(evaluation.step, COLLAPSED, evidence, next_step, bad=True)
    return Verdict(evaluation.step, NO_LABELS, health, next_step)


def _constant(evaluation: Evaluation) -> Verdict | None:
    advice = "check the encoder and the loss, or lower the learning rate"
    for name, what in (("spread", "features"), ("embedding_spread", "head's outputs")):
        spread = evaluation.scores.get(f"health/{name}", 1)
        if spread < FLAT_SPREAD:
            evidence = f"the {what} are the same for every input (relative spread {spread:.1g})"
            return Verdict(evaluation.step, COLLAPSED, evidence, advice, bad=True)
    return None


def verdict_alone(evaluation: Evaluation) -> Verdict:
    """Return the verdict on an evaluation that has no untrained baseline to compare with."""
    if verdict := _constant(evaluation):
        return verdict
    if not len(evaluation.accuracy):
        return _without_accuracy(evaluation, "add labels, several for each class")
    accuracy = float(evaluation.accuracy.mean())
    evidence = f"{_describe_health(evaluation)}, and validation accuracy is {accuracy:.1%}"
    next_step = "measure another encoder too, and compare with crl report"
    return Verdict(0, NO_BASELINE, evidence, next_step, scores={"verdict/accuracy": accuracy})
