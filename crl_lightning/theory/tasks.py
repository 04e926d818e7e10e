"""The mean classifier on tasks of a few classes, drawn from rho on condition that they differ."""

import itertools
import math

import torch
from torch import Tensor

from crl_lightning.losses import LossName, margin_loss
from crl_lightning.theory.pools import ClassPools, chunks
from crl_lightning.theory.sampling import Estimate, TupleSampler


def task_scores(
    pools: ClassPools, ways: int, loss: LossName, tuples: int, seed: int
) -> tuple[Estimate, Estimate]:
    """Return the mean loss and accuracy on balanced tasks of `ways` classes."""
    tasks = math.comb(len(pools.rho), ways)
    largest = int(pools.counts.max())
    sampler = TupleSampler(pools, tasks * largest, max(2, math.ceil(tuples / ways)), seed)
    if sampler.exact:
        listed = torch.tensor(list(itertools.combinations(range(len(pools.rho)), ways)))
        choice, places = sampler.digits(tasks, 1)[:, 0], sampler.digits(largest, 1)
        sampler.weights *= pools.rho.log()[listed].sum(dim=1).softmax(dim=0)[choice]
        classes = listed[choice]
        sizes = pools.counts[classes]
        shares, places = (places < sizes).double() / (ways * sizes), places % sizes
    else:
        classes = _distinct_classes(pools.rho, sampler.uniform(ways, sampler.count))
        places = sampler.places(pools.counts[classes])
        shares = torch.full(classes.shape, 1 / ways, dtype=torch.float64)
    anchors = pools.members(classes, places)
    terms = torch.empty(2, sampler.count, dtype=torch.float64)
    for rows in chunks(sampler.count, ways * max(ways, pools.g.shape[1])):
        scores = pools.g[anchors[rows]] @ pools.means[classes[rows]].mT
        margins = pools.own_scores[anchors[rows]][..., None] - scores
        margins.diagonal(dim1=1, dim2=2).fill_(torch.inf)
        results = torch.stack([margin_loss(margins, loss), margins.amin(dim=2) > pools.tie])
        terms[:, rows] = (results * shares[rows]).sum(dim=2)
    return sampler.estimate(terms[0]), sampler.estimate(terms[1])


def _distinct_classes(rho: Tensor, points: Tensor) -> Tensor:
    """Turn uniform `points` [ways, M] into class sets [M, ways], weighted by their rho's product.

    `tails[j][c]` is the log of the total weight of the sets of j classes from c onwards. So a
    set's first class, and then each next one, can be drawn by inverting it.
    """
    nothing = rho.new_full((1,), -torch.inf)
    tails = [rho.new_zeros(len(rho) + 1)]
    for _ in points:
        starting_at = rho.log() + tails[-1][1:]
        tails.append(torch.cat([starting_at.flip(0).logcumsumexp(0).flip(0), nothing]))
    first, chosen = torch.zeros(points.shape[1], dtype=torch.long), []
    for tail, point in zip(reversed(tails), points, strict=False):
        first = torch.searchsorted(-tail, -tail[first] - (-point).log1p(), right=True)
        chosen.append(first - 1)
    return torch.stack(chosen, dim=1)
