"""Upper bounds on a fixed classifier's loss or error that hold with probability 1 - delta.

They need examples that nothing was trained or selected on. `units` [N] numbers the independent
groups: examples of one group may depend on each other in any way. `uncovered` [N] is the share of
each example's class that the sample does not represent; it is counted as the worst case.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from scipy.special import rel_entr
from torch import Tensor

from crl_lightning.errors import require
from crl_lightning.losses import LossName, margin_loss
from crl_lightning.theory.classifier import pair_terms
from crl_lightning.theory.pools import TIE, check_sample, chunks, class_weights
from crl_lightning.theory.sampling import chance_loss

_BETS = [2.0**-i for i in range(1, 11)] + [1 - 2.0**-i for i in range(2, 8)]
_HALVINGS = 45


class Certificate(NamedTuple):
    """The `upper` bound, the `observed` value, the effective sample size and the chance level."""

    upper: float
    observed: float
    n_eff: float
    chance: float


def effective_size(weights: Tensor, units: Tensor | None) -> float:
    """Return the effective sample size: 1 / the largest total weight of one group."""
    if units is not None:
        require(units.shape == weights.shape, "Give one unit for each example.")
        weights = torch.bincount(units.cpu().unique(return_inverse=True)[1], weights)
    return 1 / float(weights.max())


def _least_rejected(rejects: Callable[[float], bool], delta: float) -> float:
    require(0 < delta < 1, f"delta is {delta}; use a probability between 0 and 1.")
    low, high = 0.0, 1.0
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if rejects(middle) else (middle, high)
    return high


def kl_upper(x: Tensor, weights: Tensor, n_eff: float, delta: float) -> float:
    """Return the largest t with n_eff * kl(mean

    t) <= ln(1 / delta), for `x` in [0, 1].
    """
    mean = min(1.0, float(weights @ x))

    def rejects(t: float) -> bool:
        divergence = rel_entr(mean, t) + rel_entr(1 - mean, 1 - t)
        return t > mean and n_eff * float(divergence) > -math.log(delta)

    return _least_rejected(rejects, delta)


def betting_upper(x: Tensor, weights: Tensor, n_eff: float, delta: float) -> float:
    """Return the least mean that a mixture of bets rejects at level `delta`, for `x` in [0, 1].

    It is tighter than `kl_upper` when the variance is low.
    """
    bets = torch.tensor(_BETS, dtype=torch.float64)[:, None]

    def rejects(t: float) -> bool:
        growth = bets.new_zeros(len(bets))
        for rows in chunks(len(x), len(bets)):
            growth += (bets * ((1 - x[rows]) / (1 - t) - 1)).log1p_() @ weights[rows]
        return float(torch.logsumexp(n_eff * growth, 0)) >= math.log(len(bets) / delta)

    return _least_rejected(rejects, delta)


def _widened(upper: float, weights: Tensor, uncovered: Tensor | None) -> float:
    return upper if uncovered is None else min(1.0, upper + float(weights @ uncovered.double()))


def certify_top1(
    wrong: Tensor,
    labels: Tensor,
    *,
    units: Tensor | None = None,
    rho: Sequence[float] | None = None,
    uncovered: Tensor | None = None,
    delta: float = 0.05,
) -> Certificate:
    """Certify the error of a head that was `wrong` [N] here, with classes weighted by `rho`."""
    require(wrong.ndim == 1 and wrong.shape == labels.shape, "Give one result for each label.")
    _, labels, counts = labels.cpu().unique(return_inverse=True, return_counts=True)
    shares = class_weights(counts, rho)
    weights, errors = (shares / counts)[labels], wrong.cpu().double()
    n_eff = effective_size(weights, units)
    upper = _widened(kl_upper(errors, weights, n_eff, delta), weights, uncovered)
    return Certificate(upper, float(weights @ errors), n_eff, 1 - float(shares.max()))


def shortened(embeddings: Tensor, norm_limit: float | None) -> Tensor:
    """Return the rows in float64 on the CPU, with those longer than `norm_limit` cut to it."""
    rows = embeddings.detach().cpu().double()
    if norm_limit is None:
        return rows
    return rows * (norm_limit / rows.norm(dim=1, keepdim=True)).clamp(max=1)


def certify_means(
    fit: tuple[Tensor, Tensor],
    held_out: tuple[Tensor, Tensor],
    temperature: float = 1.0,
    *,
    norm_limit: float | None = None,
    loss: LossName = "logistic",
    units: Tensor | None = None,
    rho: Sequence[float] | None = None,
    uncovered: Tensor | None = None,
    delta: float = 0.05,
) -> dict[str, Certificate]:
    """Certify `err_binary` and `L_mu` of the class means of `fit`, on `held_out`.

    Each is (embeddings, labels). `L_mu` needs a `norm_limit` fixed in advance. Longer embeddings
    are shortened to it.
    """
    for sample in (fit, held_out):
        check_sample(*sample, temperature)
    require(norm_limit is None or 0 < norm_limit < math.inf, "The norm limit must be positive.")

    def scaled(embeddings: Tensor) -> Tensor:
        return shortened(embeddings, norm_limit) / math.sqrt(temperature)

    classes, labels, counts = held_out[1].cpu().unique(return_inverse=True, return_counts=True)
    require(len(classes) > 1, "A certificate needs at least two held-out classes.")
    fit_labels, width = fit[1].cpu(), fit[0].shape[1]
    require(torch.isin(classes, fit_labels).all(), "Every held-out class needs examples to fit.")
    known, fit_labels, fit_counts = fit_labels.unique(return_inverse=True, return_counts=True)
    sums = torch.zeros(len(known), width, dtype=torch.float64)
    for rows in chunks(len(fit_labels), width):
        sums.index_add_(0, fit_labels[rows], scaled(fit[0][rows]))
    means = (sums / fit_counts[:, None])[torch.isin(known, classes)]

    shares = class_weights(counts, rho)
    tie = TIE * float(means.norm(dim=1).max()) ** 2
    terms = torch.empty(2, len(labels), dtype=torch.float64)
    for rows in chunks(len(labels), max(width, len(classes))):
        scores = scaled(held_out[0][rows]) @ means.T
        margins = scores.gather(1, labels[rows, None]) - scores
        terms[:, rows] = pair_terms(margins, labels[rows], shares, loss, tie)
    losses, errors = terms / (1 - shares[labels])
    weights = (shares * (1 - shares) / counts)[labels] / (1 - shares.square().sum())
    n_eff = effective_size(weights, units)
    upper = _widened(kl_upper(errors, weights, n_eff, delta), weights, uncovered)
    results = {"err_binary": Certificate(upper, float(weights @ errors), n_eff, 0.5)}
    if norm_limit is not None:
        worst_margin = torch.tensor([-2 * norm_limit**2 / temperature], dtype=torch.float64)
        worst = float(margin_loss(worst_margin, loss))
        upper = betting_upper((losses / worst).clamp(max=1), weights, n_eff, delta)
        upper = worst * _widened(upper, weights, uncovered)
        results["L_mu"] = Certificate(upper, float(weights @ losses), n_eff, chance_loss(loss))
    return results
