"""The bound on the mean classifier's binary loss, from the contrastive loss with one negative:

ell0 * err_binary <= L_mu <= L_neq <= (L_un_1 - tau * ell0) / (1 - tau) = lemma_bound
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from crl_lightning.losses import LossName, margin_loss
from crl_lightning.theory.pools import ClassPools, Mode

TIE = 1e-12  # a margin this small is an error, so a collapsed encoder scores 1, not 0
_CHUNK_ELEMENTS = 2**20


class _Estimate(NamedTuple):
    mean: float
    standard_error: float = 0.0


def binary_bounds(
    embeddings: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    *,
    loss: LossName = "logistic",
    mode: Mode = "loo",
    rho: Sequence[float] | None = None,
    tuples: int = 100_000,
    seed: int = 0,
) -> dict[str, float]:
    """The chain above for same-class pairs of `embeddings` [N, D], used as given.

    `rho` weighs the classes in sorted label order, by default by their frequencies. `L_un_1` is
    exact when there are at most `tuples` (anchor, positive, negative) triples. Otherwise it is
    sampled, and `L_un_1_se` and `lemma_bound_se` are standard errors. The rest is always exact.
    """
    pools = ClassPools(embeddings, labels, temperature, mode, rho)
    tau, ell0 = pools.tau, float(_ell(torch.zeros((), dtype=torch.float64), loss))
    l_mu, err_binary = _mean_classifier(pools, loss)
    if float(pools.counts.double().square().sum()) * len(labels) <= tuples:
        same, different = _exact_losses(pools, loss)
    else:
        generator = torch.Generator().manual_seed(seed)
        same = _sampled_loss(pools, loss, ell0, True, tuples, generator)
        different = _sampled_loss(pools, loss, l_mu, False, tuples, generator)
    l_un = tau * same.mean + (1 - tau) * different.mean
    error = math.hypot(tau * same.standard_error, (1 - tau) * different.standard_error)
    return {
        "tau": tau,
        "ell0": ell0,
        "L_un_1": l_un,
        "L_un_1_se": error,
        "L_mu": l_mu,
        "lemma_bound": (l_un - tau * ell0) / (1 - tau),
        "lemma_bound_se": error / (1 - tau),
        "err_binary": err_binary,
    }


def _ell(margins: Tensor, loss: LossName) -> Tensor:
    return margin_loss(margins[..., None], loss)


def _slope(margins: Tensor, loss: LossName) -> Tensor:
    return -(margins < 1).double() if loss == "hinge" else -torch.sigmoid(-margins)


def _mean_classifier(pools: ClassPools, loss: LossName) -> tuple[float, float]:
    """L_mu and err_binary, over every anchor and rival class."""
    total_loss = total_error = 0.0
    for rows in torch.arange(len(pools.g)).split(max(1, _CHUNK_ELEMENTS // len(pools.rho))):
        margins = pools.own_scores[rows, None] - pools.g[rows] @ pools.means.T
        weights = pools.anchor_weights[rows, None] * pools.rho / (1 - pools.tau)
        weights.scatter_(1, pools.labels[rows, None], 0.0)
        total_loss += float((weights * _ell(margins, loss)).sum())
        total_error += float(weights[margins <= TIE].sum())
    return total_loss, total_error


def _exact_losses(pools: ClassPools, loss: LossName) -> tuple[_Estimate, _Estimate]:
    """The loss given that the negative's class is, and is not, the anchor's, over every triple."""
    same = different = 0.0
    for anchor, label in enumerate(pools.labels):
        scores = pools.g @ pools.g[anchor]
        places = torch.arange(int(pools.counts[label]) - pools.left_out)
        own = pools.classmates(torch.tensor(anchor), places)
        by_negative = _ell(scores[own, None] - scores, loss).mean(dim=0)
        weight = pools.anchor_weights[anchor]
        same += float(weight * pools.rho[label] * by_negative[own].mean())
        different += float(
            weight * (pools.anchor_weights * by_negative)[pools.labels != label].sum()
        )
    return _Estimate(same / pools.tau), _Estimate(different / (1 - pools.tau))


def _sampled_loss(
    pools: ClassPools,
    loss: LossName,
    floor: float,
    same_class: bool,
    tuples: int,
    generator: torch.Generator,
) -> _Estimate:
    """`floor`, the exact loss at the mean margin m, plus the sampled gap of Jensen's inequality.

    Each term ell(z) - ell(m) - ell'(m)(z - m) is non-negative, so the chain holds on every draw.
    """

    def uniform() -> Tensor:
        return torch.rand(tuples, generator=generator, dtype=torch.float64)

    def place(sizes: Tensor) -> Tensor:
        return (uniform() * sizes).long()

    rho = pools.rho
    classes = torch.multinomial(
        rho * (rho if same_class else 1 - rho), tuples, True, generator=generator
    )
    anchors = pools.members(classes, place(pools.counts[classes]))
    pool_sizes = pools.counts[classes] - pools.left_out
    positives = pools.classmates(anchors, place(pool_sizes))
    if same_class:
        negatives = pools.classmates(anchors, place(pool_sizes))
        centre = torch.zeros(tuples, dtype=torch.float64)
    else:
        # Invert rho's distribution function with the anchor's class cut out.
        ends = rho.cumsum(0)
        points = uniform() * (1 - rho[classes])
        points += rho[classes] * (points >= (ends - rho)[classes])
        rivals = torch.searchsorted(ends, points, right=True).clamp(max=len(rho) - 1)
        negatives = pools.members(rivals, place(pools.counts[rivals]))
        centre = pools.own_scores[anchors] - _dots(pools.g, anchors, pools.means, rivals)
    g = pools.g
    margins = _dots(g, anchors, g, positives) - _dots(g, anchors, g, negatives)
    gaps = _ell(margins, loss) - _ell(centre, loss) - _slope(centre, loss) * (margins - centre)
    return _Estimate(floor + float(gaps.mean()), float(gaps.std()) / math.sqrt(tuples))


def _dots(left: Tensor, left_rows: Tensor, right: Tensor, right_rows: Tensor) -> Tensor:
    chunk = max(1, _CHUNK_ELEMENTS // left.shape[1])
    pairs = zip(left_rows.split(chunk), right_rows.split(chunk), strict=True)
    return torch.cat([torch.linalg.vecdot(left[i], right[j]) for i, j in pairs])
