"""A verdict on whether training works, and the paired test of a gain that it rests on."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from scipy.stats import norm, t
from torch import Tensor

from crl_lightning.errors import Diverged

LEARNING, PLATEAUED, COLLAPSED, DIVERGED = "learning", "plateaued", "collapsed", "diverged"
SHORTCUT, TOO_EARLY = "shortcut", "too early to tell"
NO_LABELS = "no collapse seen; quality unknown without labels"
NO_BASELINE = "no collapse seen; no untrained encoder to compare with"

NOISE = 2.5  # standard errors; more than the usual 2, since a run is evaluated many times
WORTHWHILE = 0.03  # the smallest change in accuracy that matters


class Verdict(NamedTuple):
    """A run's state with its evidence and a next step. A `bad` verdict calls for action.

    `scores` holds the evidence as numbers.
    """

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
        """The verdict's text entries in a summary."""
        return {"verdict": self.state, "verdict/text": self.sentence}

    def with_test_result(self, changes: Mapping[str, float]) -> Verdict:
        """Add the test set's `changes` in accuracy to the evidence, if they disagree with it.

        The state and the next step stay as they are, so the test set decides nothing.
        """
        gain, noise = (self.scores.get(f"verdict/{name}", 0) for name in ("gain", "noise"))
        if all(_sign(change, WORTHWHILE) == _sign(gain, noise) for change in changes.values()):
            return self
        listed = ", ".join(f"{name} {100 * change:+.1f} points" for name, change in changes.items())
        return self._replace(evidence=f"{self.evidence}, while the test set shows {listed}")

    @classmethod
    def of_divergence(cls, error: Diverged, step: int) -> Verdict:
        """Return the verdict on a run whose numbers are no longer finite."""
        return cls(error.step or step, DIVERGED, error.evidence, error.advice, bad=True)


def _sign(change: float, limit: float) -> int:
    return (change > limit) - (change < -limit)


class Gain(NamedTuple):
    """A paired difference in accuracy, and the `margin` within which it is noise."""

    before: float
    after: float
    margin: float

    @property
    def change(self) -> float:
        """The accuracy after, minus the accuracy before."""
        return self.after - self.before

    @property
    def scores(self) -> dict[str, float]:
        """The gain's entries in a summary."""
        values = {"accuracy": self.after, "gain": self.change, "noise": self.margin}
        return {f"verdict/{name}": value for name, value in values.items()}

    def __str__(self) -> str:
        return f"{100 * self.change:+.1f} points, noise {100 * self.margin:.1f}"

    @property
    def rose(self) -> bool:
        """Whether accuracy rose by more than the noise."""
        return self.change > self.margin

    @property
    def fell(self) -> bool:
        """Whether accuracy fell by more than the noise, and by enough to matter."""
        return self.change < -max(self.margin, WORTHWHILE)

    @property
    def saturated(self) -> bool:
        """Whether accuracy is so high that no worthwhile gain is left to measure."""
        return self.after + WORTHWHILE > 1

    def under(self, limit: float) -> bool:
        """Return whether no gain is seen, and a gain as large as `limit` is ruled out."""
        return not self.rose and self.change + self.margin < limit


def paired_gain(before: Tensor, after: Tensor, units: Tensor, tries: int = 1) -> Gain:
    """Compare two results [M] on the same examples, whose groups in `units` may err together.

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
