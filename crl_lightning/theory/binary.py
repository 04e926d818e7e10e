"""The chain of bounds from the mean classifier's binary error to the loss with one negative:

ell0 * err_binary <= L_mu <= L_neq_block<b> <= L_neq <= (L_un_1 - tau * ell0) / (1 - tau)
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from crl_lightning.errors import require
from crl_lightning.losses import LossName
from crl_lightning.theory.pools import ClassPools
from crl_lightning.theory.sampling import Estimate, TupleSampler, chance_loss, jensen_terms

_TEMPERATURE_RANGE = (1e-3, 1e2)  # times the mean squared norm


class _Margins(NamedTuple):
    """The `drawn` margins [M, 1], and their means over positives and negatives as `centres`."""

    sampler: TupleSampler
    drawn: Tensor
    centres: Tensor


def _margins(pools: ClassPools, collide: bool, block: int, tuples: int, seed: int) -> _Margins:
    sampler = TupleSampler(
        pools, TupleSampler.outcomes(pools, 2 - collide, 1 + 2 * block), tuples, seed
    )
    classes = sampler.classes(pools.rho * (pools.rho if collide else 1 - pools.rho))
    if not sampler.exact:
        classes = classes.sort(dim=0).values  # so that each class is read while it is in the cache
    anchors = pools.members(classes, sampler.places(pools.counts[classes]))
    own_sizes = pools.pool_sizes(anchors).expand(-1, block)
    positives = pools.classmates(anchors, sampler.places(own_sizes))
    if collide:
        negatives = pools.classmates(anchors, sampler.places(own_sizes))
        centres = torch.zeros(sampler.count, dtype=torch.float64)
    else:
        rivals = sampler.rivals(pools.rho, classes)
        negatives = pools.members(rivals, sampler.places(pools.counts[rivals].expand(-1, block)))
        centres = pools.own_scores[anchors[:, 0]] - pools.scores(anchors[:, 0], pools.means, rivals)
    positive, negative = (pools.scores(anchors[:, 0], pools.g, b) for b in (positives, negatives))
    return _Margins(sampler, (positive - negative)[:, None], centres[:, None])


def ladder(
    pools: ClassPools, l_mu: float, loss: LossName, blocks: Sequence[int], tuples: int, seed: int
) -> dict[str, float]:
    """Return every bound in the chain above `l_mu`, for single examples and for block means."""
    require(all(block > 1 for block in blocks), f"blocks is {blocks}; use sizes of 2 or more.")
    tau, ell0 = pools.tau, chance_loss(loss)
    values = {"tau": tau, "ell0": ell0}
    for block in (1, *blocks):
        collision_gap, jensen_gap = (
            sampler.estimate(jensen_terms(drawn, centres, loss)[1])
            for collide in (True, False)
            for sampler, drawn, centres in [_margins(pools, collide, block, tuples, seed + collide)]
        )
        l_eq, l_neq = collision_gap.shifted(ell0), jensen_gap.shifted(l_mu)
        parts = l_eq.shifted(0, tau), l_neq.shifted(0, 1 - tau)
        l_un = Estimate(sum(p.mean for p in parts), math.hypot(*(p.standard_error for p in parts)))
        suffix = f"_block{block}" * (block > 1)
        values |= l_neq.named(f"L_neq{suffix}")
        values |= l_un.shifted(-tau * ell0, 1 / (1 - tau)).named(f"lemma_bound{suffix}")
        if block == 1:
            values |= l_un.named("L_un_1") | l_eq.named("L_eq")
            values |= parts[0].named("collision_part") | parts[1].named("non_collision_part")
            values |= collision_gap.named("collision_gap") | jensen_gap.named("jensen_gap")
    return values


def tightest_scale(pools: ClassPools, loss: LossName, tuples: int, seed: int) -> float:
    """Return the temperature, relative to the pools' own, at which `lemma_bound` is least."""
    samples = [_margins(pools, collide, 1, tuples, seed + collide) for collide in (True, False)]
    if max(float(sample.drawn.abs().max()) for sample in samples) == 0:
        return 1.0

    def contrastive_loss(log_scale: float) -> float:  # convex in 1 / T, so it has one minimum
        scale = math.exp(log_scale)
        equal, different = (
            sampler.estimate(torch.add(*jensen_terms(drawn / scale, centres / scale, loss))).mean
            for sampler, drawn, centres in samples
        )
        return pools.tau * equal + (1 - pools.tau) * different

    size = float(pools.g.norm(dim=1).square().mean())
    low, high = (math.log(size * factor) for factor in _TEMPERATURE_RANGE)
    return math.exp(
        minimize_scalar(contrastive_loss, bounds=(low, high), options={"xatol": 0.01}).x
    )
