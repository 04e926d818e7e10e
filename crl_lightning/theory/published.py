"""Published bounds on the mean classifier's cross-entropy, to compare with ours.

All but Bao's need equally likely classes. One that divides by zero is infinite.
"""

import math
from functools import cache

import numpy as np

from crl_lightning.theory.pools import ClassPools
from crl_lightning.theory.sampling import Estimate


def _norm_term(pools: ClassPools) -> float:
    """Return K = 2 ln cosh B, with B the largest squared norm."""
    limit = pools.squared_norm_limit
    return 2 * (float(np.logaddexp(limit, -limit)) - math.log(2))


@cache
def _coverage(classes: int, draws: int) -> float:
    """Return the chance that `draws` uniform draws include every class."""
    if draws < classes:
        return 0.0
    seen = np.arange(classes + 1) / classes
    chances = (seen == 0).astype(float)
    for _ in range(draws):
        chances = chances * seen + np.roll(chances * (1 - seen), 1)
    return float(chances[-1])


def _over(estimate: Estimate, denominator: float) -> Estimate:
    if denominator < 1e-300:
        return Estimate(math.inf)
    return estimate.shifted(0, 1 / denominator)


def latent_bounds(pools: ClassPools, l_un: Estimate, col: float, k: int) -> dict[str, Estimate]:
    """Return the published bounds for positives of the anchor's class, by first author.

    Bao's is a bound on `CE_no_prior`, which equals `CE` for uniform rho.
    """
    classes, likeliest = len(pools.rho), float(pools.rho.max())
    bao = l_un.shifted(math.log(classes**2 * likeliest / k) + _norm_term(pools))
    if not pools.uniform:
        return {"bao": bao}
    no_collision, coverage = (1 - 1 / classes) ** k, _coverage(classes, k + 1)
    harmonic = sum(1 / j for j in range(1, classes))
    return {
        "arora": _over(l_un.shifted(-col), no_collision * coverage),
        "nozawa": _over(l_un.shifted(-col / 2, 2), coverage),
        "ash": _over(
            l_un.shifted(-col, 2 * max(1, 2 * (classes - 1) * harmonic / k)), no_collision
        ),
        "bao": bao,
    }


def van_elst(pools: ClassPools, l_aug: Estimate, negatives: int) -> Estimate:
    """Return van Elst's bound for views as positives, which assumes that views keep their label."""
    distance = sum(
        float((pools.g[rows] - pools.own_means(rows)).norm(dim=1) @ pools.anchor_weights[rows])
        for rows in pools.chunks()
    )
    sigma = math.sqrt(pools.squared_norm_limit) * distance
    return l_aug.shifted(sigma + math.log(len(pools.rho) / negatives) + _norm_term(pools))
