"""Contrastive losses with k negatives, which several anchors share so that scoring is a matmul."""

import torch
from torch import Tensor

from crl_lightning.losses import LossName, margin_loss
from crl_lightning.theory.pools import ClassPools, chunks
from crl_lightning.theory.sampling import Estimate, TupleSampler, jensen_terms

_MOST_SHARED, _FEWEST_GROUPS = 256, 100


class _Tuples:
    """Groups of `anchors` [G, share], each group with its `negatives` [G, k]."""

    def __init__(self, pools: ClassPools, k: int, positives: int, tuples: int, seed: int) -> None:
        share = max(1, min(k, _MOST_SHARED, tuples // _FEWEST_GROUPS))
        sampler = TupleSampler(
            pools, TupleSampler.outcomes(pools, 1 + k, 1 + k + positives), tuples, seed, share
        )
        self.pools, self.sampler = pools, sampler
        self.anchors, self.negatives = (
            pools.members(classes, sampler.places(pools.counts[classes]))
            for classes in [
                sampler.classes(pools.rho, sampler.share),
                sampler.classes(pools.rho, k),
            ]
        )
        self.chunks = chunks(sampler.count, k * max(sampler.share, pools.g.shape[1]))
        if pools.left_out and sampler.exact:
            sizes = pools.pool_sizes(self.anchors).double()
            classmate = pools.labels[self.negatives] == pools.labels[self.anchors]
            factors = (self.negatives != self.anchors) * (1 + classmate / sizes)
            sampler.weights *= factors.prod(dim=1)

    def scores(self, groups: slice) -> list[Tensor]:
        """Return the anchors' scores [groups, share, k] for each view of their negatives."""
        pools, anchors, negatives = self.pools, self.anchors[groups], self.negatives[groups]
        scores = [pools.g[anchors] @ view[negatives].mT for view in pools.views]
        if pools.left_out and not self.sampler.exact:
            # An anchor that meets itself draws another example of its class, as `loo` requires.
            met = (anchors[:, :, None] == negatives[:, None]).nonzero(as_tuple=True)
            own = anchors[met[:2]]
            others = pools.classmates(own, self.sampler.places(pools.pool_sizes(own)))
            for part, view in zip(scores, pools.views, strict=True):
                part[met] = torch.linalg.vecdot(pools.g[own], view[others])
        return scores


def latent_losses(
    pools: ClassPools, k: int, col: float, loss: LossName, tuples: int, seed: int
) -> tuple[Estimate, Estimate]:
    """Return L_un_k, whose positive shares the anchor's class, and J_k, which uses class means."""
    drawn = _Tuples(pools, k, 1, tuples, seed)
    sampler, anchors = drawn.sampler, drawn.anchors
    classmates = pools.classmates(anchors, sampler.places(pools.pool_sizes(anchors)))
    positives = pools.scores(anchors.flatten(), pools.g, classmates.view(-1, 1)).view_as(anchors)
    terms = torch.empty(3, sampler.count, dtype=torch.float64)
    for groups in drawn.chunks:
        own, classes = anchors[groups], pools.labels[drawn.negatives[groups]]
        centres = pools.own_scores[own][..., None] - pools.g[own] @ pools.means[classes].mT
        collide = pools.labels[own][..., None] == classes[:, None]
        centres.masked_fill_(collide, 0)
        margins = positives[groups, :, None] - drawn.scores(groups)[0]
        cost = collide.sum(dim=2).double().log1p()
        terms[:, groups] = torch.stack([*jensen_terms(margins, centres, loss), cost]).mean(dim=2)
    # A good encoder's loss is nearly all the cost of collisions, whose mean `col` is known.
    floors, gaps, control = terms[0], terms[1], terms[2] - col
    j_k = sampler.estimate(floors, control)
    return sampler.estimate(floors + gaps, control).at_least(j_k.mean), j_k


def view_loss(
    pools: ClassPools,
    positives: Tensor,
    k: int,
    loss: LossName,
    tuples: int,
    seed: int,
    joint: bool,
) -> Estimate:
    """Return the loss L_aug, in which each row's positive has the score in `positives` [N].

    If `joint`, all the views of a negative enter one loss; otherwise one of them does, at random.
    """
    drawn = _Tuples(pools, k, 0, tuples, seed)
    terms = torch.empty(drawn.sampler.count, dtype=torch.float64)
    for groups in drawn.chunks:
        scores = drawn.scores(groups)
        stacked = torch.cat(scores, dim=-1)[None] if joint else torch.stack(scores)
        margins = positives[drawn.anchors[groups]][..., None] - stacked
        terms[groups] = margin_loss(margins, loss).mean(dim=(0, 2))
    return drawn.sampler.estimate(terms)
