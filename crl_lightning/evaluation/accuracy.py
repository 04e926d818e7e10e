"""A classifier's accuracies, each with a confidence interval."""

import math
from typing import NamedTuple

import torch
from scipy.stats import t
from torch import Tensor

from crl_lightning.evaluation.features import Features
from crl_lightning.evaluation.linear import LinearHead

CONFIDENCE = 0.95
_TOP, _WAYS = (1, 5), (2, 5)


class Answers(NamedTuple):
    """For each example: how many classes outrank its own, the prediction, and its probability."""

    rivals: Tensor
    choices: Tensor
    confidence: Tensor

    @classmethod
    def of(cls, head: LinearHead, features: Features) -> Answers:
        """Return the answers of `head`, on the CPU. A tie goes to the earlier class."""
        parts = []
        for logits, labels in head.over(features):
            own, labels = logits.gather(1, labels[:, None]), labels[:, None]
            earlier = torch.arange(logits.shape[1], device=logits.device) < labels
            rivals = ((logits > own) | ((logits == own) & earlier)).sum(dim=1)
            largest, choices = logits.max(dim=1)
            parts.append((rivals, choices, (largest - logits.logsumexp(dim=1)).exp()))
        return cls(*(features.joined(torch.cat(part)) for part in zip(*parts, strict=True)))

    def top(self) -> dict[str, Tensor]:
        """Return which examples are correct at `top1` and at `top5`."""
        return {f"top{k}": self.rivals < k for k in _TOP}

    def shares(self, prefix: str) -> dict[str, float]:
        """Return the top-1 and top-5 accuracies under `prefix`, without intervals."""
        return {f"{prefix}/{k}": float(hits.double().mean()) for k, hits in self.top().items()}

    def among(self, ways: int, classes: int) -> Tensor:
        """Return the chance that each example's class beats `ways` - 1 random other classes."""
        others = torch.arange(ways - 1)
        beaten = (classes - 1 - self.rivals[:, None].double() - others).clamp(min=0)
        return (beaten / (classes - 1 - others)).prod(dim=1)


def hits_of(head: LinearHead, features: Features) -> Tensor:
    """Return whether the head's prediction is right for each example: bool [N] on the CPU."""
    hits = [logits.argmax(dim=1) == labels for logits, labels in head.over(features)]
    return features.joined(torch.cat(hits))


def with_interval(
    name: str, hits: Tensor, units: Tensor, weights: Tensor | None = None
) -> dict[str, float]:
    """Return the mean of `hits`, [N] or [draws, N], and its interval as `_low` and `_high`.

    The interval is Wilson's, for as many independent examples as would give the same variance. That
    variance lets the examples of one group in `units` err together, and includes the scatter
    between draws.
    """
    hits = torch.atleast_2d(hits)
    weights = torch.ones(len(units)).double() if weights is None else weights.double()
    weights, units = weights / weights.sum(), units.unique(return_inverse=True)[1]
    each = hits.sum(dim=0, dtype=torch.float64) / len(hits)
    mean = min(1.0, float((each * weights).sum()))
    shares = torch.bincount(units, weights)
    freedom = max(1, len(shares) - 1)
    variance = float(torch.bincount(units, weights * (each - mean)).square().sum())
    variance *= len(shares) / freedom
    if len(hits) > 1:
        variance += float(torch.stack([weights @ draw.double() for draw in hits]).var()) / len(hits)
    # With all right or all wrong, nothing shows how alike a group's examples are.
    count = mean * (1 - mean) / variance if variance > 1e-20 else 1 / float(shares.square().sum())
    spread = t.ppf((1 + CONFIDENCE) / 2, freedom) ** 2 / count
    centre, reach = mean + spread / 2, math.sqrt(spread * mean * (1 - mean) + spread**2 / 4)
    low, high = ((centre + sign * reach) / (1 + spread) for sign in (-1, 1))
    return {name: mean, f"{name}_low": max(0.0, float(low)), f"{name}_high": min(1.0, float(high))}


def classifier_scores(
    prefix: str, answers: Answers, labels: Tensor, units: Tensor, classes: int
) -> dict[str, float]:
    """Return top-1 and top-5 over examples, and `balanced`, `avg_2` and `avg_5` over classes."""
    by_class, scores = 1 / torch.bincount(labels)[labels].double(), dict[str, float]()
    for name, hits in answers.top().items():
        scores |= with_interval(f"{prefix}/{name}", hits, units)
    scores |= with_interval(f"{prefix}/balanced", answers.rivals == 0, units, by_class)
    for ways in (ways for ways in _WAYS if ways <= classes):
        chances = answers.among(ways, classes)
        scores |= with_interval(f"{prefix}/avg_{ways}", chances, units, by_class)
    return scores
