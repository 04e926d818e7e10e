"""Expectations over random tuples: exact where the tuples are few, and otherwise sampled."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from crl_lightning.errors import require
from crl_lightning.losses import LossName, margin_loss
from crl_lightning.theory.pools import ClassPools


class Estimate(NamedTuple):
    """A mean, with a standard error of zero if it is exact."""

    mean: float
    standard_error: float = 0.0

    def named(self, name: str) -> dict[str, float]:
        """Return the mean under `name`, and its standard error under `name_se`."""
        return {name: self.mean, f"{name}_se": self.standard_error}

    def shifted(self, offset: float, factor: float = 1.0) -> Estimate:
        """Return the estimate of (mean + offset) * factor."""
        return Estimate((self.mean + offset) * factor, self.standard_error * factor)

    def at_least(self, floor: float) -> Estimate:
        """Raise a sampled mean to `floor`, which is a known lower limit of the true mean."""
        return self._replace(mean=max(self.mean, floor)) if self.standard_error else self


class TupleSampler:
    """Draws the classes and the examples that make up each tuple, one choice after another.

    If the `outcomes` of all the choices number at most `tuples`, each outcome is listed once and
    `weights` holds its probability. Otherwise the choices are random. They are then made for groups
    of `share` tuples, which may have some of their choices in common.
    """

    def __init__(
        self, pools: ClassPools, outcomes: int, tuples: int, seed: int, share: int = 1
    ) -> None:
        require(tuples >= 2, f"tuples is {tuples}; use 2 or more.")
        self.exact = outcomes <= tuples
        self.share = 1 if self.exact else share
        self.count = outcomes if self.exact else max(2, math.ceil(tuples / share))
        self.weights = torch.ones(self.count, dtype=torch.float64)
        self._largest = int(pools.counts.max())
        self._undecided = torch.arange(self.count)
        self._generator = torch.Generator().manual_seed(seed)

    @staticmethod
    def outcomes(pools: ClassPools, classes: int, places: int) -> int:
        """Return the number of outcomes of drawing this many classes and places in a class."""
        return len(pools.rho) ** classes * int(pools.counts.max()) ** places

    def uniform(self, *shape: int) -> Tensor:
        """Return random numbers in [0, 1)."""
        return torch.rand(shape, generator=self._generator, dtype=torch.float64)

    def digits(self, radix: int, columns: int) -> Tensor:
        """Return the next `columns` digits of each listed outcome's number: [count, columns]."""
        digits = self._undecided[:, None] // radix ** torch.arange(columns) % radix
        self._undecided = self._undecided // radix**columns
        return digits

    def classes(self, weights: Tensor, columns: int = 1) -> Tensor:
        """Draw classes [count, columns] in proportion to `weights`."""
        weights = weights / weights.sum()
        if not self.exact:
            return _invert(weights, self.uniform(self.count, columns))
        classes = self.digits(len(weights), columns)
        self.weights *= weights[classes].prod(dim=1)
        return classes

    def rivals(self, rho: Tensor, classes: Tensor) -> Tensor:
        """Draw a class from `rho` that differs from each of `classes` [count, 1]."""
        if not self.exact:
            points = self.uniform(self.count, 1) * (1 - rho[classes])
            return _invert(rho, points + rho[classes] * (points >= (rho.cumsum(0) - rho)[classes]))
        rivals = self.classes(rho)
        self.weights *= ((rivals != classes) / (1 - rho[classes]))[:, 0]
        return rivals

    def places(self, sizes: Tensor) -> Tensor:
        """Draw a uniform index below each of `sizes` [count, columns]."""
        if not self.exact:
            return (self.uniform(*sizes.shape) * sizes).long()
        places = self.digits(self._largest, sizes.shape[1])
        self.weights *= ((places < sizes).double() / sizes).prod(dim=1)
        return places % sizes

    def estimate(self, terms: Tensor, control: Tensor | None = None) -> Estimate:
        """Return the mean of `terms` [count], with a zero-mean `control` to reduce its variance."""
        if self.exact:
            return Estimate(float(self.weights @ terms))
        if control is not None and (variance := control.var()) > 0:
            slope = torch.stack([terms, control]).cov()[0, 1] / variance
            terms = terms - slope.clamp(0, 1) * control
        return Estimate(float(terms.mean()), float(terms.std()) / math.sqrt(self.count))


def _invert(weights: Tensor, points: Tensor) -> Tensor:
    return torch.searchsorted(weights.cumsum(0), points, right=True).clamp_(max=len(weights) - 1)


def chance_loss(loss: LossName) -> float:
    """Return ell0, the loss at a margin of zero."""
    return float(margin_loss(torch.zeros(1, dtype=torch.float64), loss))


def jensen_terms(margins: Tensor, centres: Tensor, loss: LossName) -> tuple[Tensor, Tensor]:
    """Return ell(m) and ell(z) - ell(m) - ell'(m)(z - m), for margins z [..., k] with means m.

    The second has the mean of ell(z) - ell(m) with less noise. It is never negative, so Jensen's
    inequality holds on every draw.
    """
    floor = margin_loss(centres, loss)
    if loss == "hinge":
        least, place = centres.min(dim=-1, keepdim=True)
        tangent = ((margins.gather(-1, place) - least) * (least < 1))[..., 0]
    else:
        slopes = torch.sub(-floor[..., None], centres).exp_()
        tangent = slopes.mul_(margins - centres).sum(dim=-1)
    return floor, (margin_loss(margins, loss) - floor + tangent).clamp_(min=0)
