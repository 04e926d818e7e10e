"""The bound on the mean classifier's cross-entropy over all C classes, from k negatives:

Col + a * CE - D * (1 - exp(-CE)) <= J_k <= L_k
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import binom

from crl_lightning.theory.sampling import Estimate

_REFINEMENTS = 20


class Collisions(NamedTuple):
    """The constants of the bound, which depend only on the class weights and the negatives.

    `Col` is the loss that negatives of the anchor's own class cause even for a perfect encoder.
    `a` is the chance that the negatives include the rarest class. `D` corrects for uneven counts.
    """

    Col: float
    a: float
    D: float

    def least_loss(self, cross_entropy: float) -> float:
        """Return the least that J_k can be, given CE."""
        return self.Col + max(0, self.a * cross_entropy + self.D * math.expm1(-cross_entropy))

    def cross_entropy_bound(self, loss: Estimate) -> Estimate:
        """Return the bound on CE that a contrastive `loss` gives."""

        def solve(value: float) -> float:
            bound = (value - self.Col + self.D) / self.a
            for _ in range(_REFINEMENTS):  # every iterate is a bound
                bound = (value - self.Col - self.D * math.expm1(-max(bound, 0))) / self.a
            return bound

        bound = solve(loss.mean)
        return Estimate(bound, solve(loss.mean + loss.standard_error) - bound)


def collisions(rho: Sequence[float], k: int, views: int = 1) -> Collisions:
    """Return the bound's constants for k independent negatives with `views` views each."""
    shares, classes = np.unique(np.array(rho) / sum(rho), return_counts=True)
    counts, rarest = np.arange(k + 1), shares[0]

    def mean_log(share: float) -> float:
        return float(binom.pmf(counts, k, min(share, 1.0)) @ np.log1p(views * counts))

    a = -math.expm1(k * math.log1p(-rarest))
    present = float(binom.pmf(counts[1:], k, rarest) @ np.log(views * counts[1:]))
    own = np.array([mean_log(share) for share in shares])
    thinned = np.array([mean_log(share / (1 - rarest)) for share in shares])
    penalties = own - (1 - a) * thinned - present - a * np.log(shares / rarest)
    return Collisions(float((classes * shares) @ own), a, max(0.0, float(penalties.max())))
