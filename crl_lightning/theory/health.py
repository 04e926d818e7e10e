"""What can be measured of a representation without labels."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from crl_lightning.theory.pools import TIE, chunks

_LIDAR_RIDGE = 1e-4  # times the mean variance, so that LiDAR does not depend on the scale
_UNIFORMITY_ROWS = 4096


class Shape(NamedTuple):
    """`spectrum` holds each principal direction's standard deviation, over the features' length.

    `spreads` holds each dimension's `dimension_spread`. Both are in falling order.
    """

    scores: dict[str, float]
    spectrum: Tensor
    spreads: Tensor


def effective_rank(values: Tensor) -> float:
    """Return exp of the entropy of the normalised non-negative `values`, or 0 if all are zero."""
    total = float(values.sum())
    return math.exp(float(torch.special.entr(values / total).sum())) if total > 0 else 0.0


def _singular_values(rows: Tensor, centre: Tensor) -> Tensor:
    count, width = rows.shape
    if count < width:
        offsets = rows.double() - centre
        gram = offsets @ offsets.T
    else:
        gram = centre.new_zeros(width, width)
        for part in chunks(count, width):
            offsets = rows[part].double() - centre
            gram.addmm_(offsets.T, offsets)
    return torch.linalg.eigvalsh(gram).flip(0).clamp(min=0).sqrt()


def _mean(rows: Tensor) -> Tensor:
    parts = [rows[part].double().sum(dim=0) for part in chunks(*rows.shape)]
    return torch.stack(parts).sum(dim=0) / len(rows)


def dimension_spread(rows: Tensor) -> Tensor:
    """Return each dimension's standard deviation [D], relative to the root-mean-square entry."""
    mean = _mean(rows)
    parts = [(rows[part].double() - mean).square().sum(dim=0) for part in chunks(*rows.shape)]
    variances = torch.stack(parts).sum(dim=0) / len(rows)
    size = float((variances + mean.square()).mean())
    return (variances / size).sqrt() if size else variances


def feature_shape(features: Tensor) -> Shape:
    """Return the effective ranks and the spread of `features` [N, D].

    `rankme` is the effective rank of the singular values (Garrido et al., 2023), and
    `centered_rank` is that of the variances about the mean. `spread` is 0 for a constant and near
    1 for centred features of even variance.
    """
    features = features.detach().cpu()
    mean = _mean(features)
    raw, centred = (_singular_values(features, centre) for centre in (0 * mean, mean))
    spread, length = dimension_spread(features), float(raw.norm())
    scores = {
        "rankme": effective_rank(raw),
        "centered_rank": effective_rank(centred.square()),
        "spread": float(spread.mean()),
        "spread_min": float(spread.min()),
        "dead_dimensions": float((spread <= 1e-3 * spread.max()).double().mean()),
    }
    spectrum = centred[: len(features) - 1] / (length or 1)  # N points span N - 1 directions
    return Shape(scores, spectrum, spread.sort(descending=True).values)


def uniformity(embeddings: Tensor) -> float:
    """Return ln E exp(-2 |a - b|^2) over pairs of unit rows (Wang and Isola, 2020).

    It is 0 if all the rows are alike, and lower the more evenly they spread.
    """
    step = math.ceil(len(embeddings) / _UNIFORMITY_ROWS)
    rows = F.normalize(embeddings.detach()[::step].cpu().double())
    total = sum(
        float(torch.cdist(rows[part], rows).square_().mul_(-2).exp_().sum())
        for part in chunks(len(rows), len(rows))
    )
    return math.log((total - len(rows)) / (len(rows) * (len(rows) - 1)))


def lidar(positives: Tensor) -> float:
    """Return the effective rank of between-example over within-example variance, for [V, N, D].

    From Thilak et al. (2024): a direction counts only as far as the positives agree on it.
    """
    means = positives.mean(dim=0)
    between, within = means - means.mean(dim=0), (positives - means).flatten(0, 1)
    between = between.T @ between / (len(means) - 1)
    within = within.T @ within / (len(within) - len(means))
    ridge = _LIDAR_RIDGE * float((between + within).diagonal().mean())
    if not ridge:
        return 0.0
    within.diagonal().add_(ridge)
    root = torch.linalg.cholesky(within)
    half = torch.linalg.solve_triangular(root, between, upper=False)
    ratio = torch.linalg.solve_triangular(root, half.T, upper=False)
    return effective_rank(torch.linalg.eigvalsh(ratio).clamp(min=0))


def positive_scores(positives: Tensor, sources: Tensor | None = None) -> dict[str, float]:
    """Return how well the embeddings [V, N, D] of V positives of N examples match each other.

    `retrieval` is how often the first positive is nearest, by cosine, to a second positive from
    its own source; a tie is a miss. `sources` [N] numbers the images or groups behind the examples.
    """
    positives = positives.detach().cpu().double()
    first, second = F.normalize(positives[:2], dim=-1)
    sources = torch.arange(len(first)) if sources is None else sources.cpu()
    hits = 0
    for rows in chunks(len(first), len(first)):
        similarity, own = first[rows] @ second.T, sources[rows, None] == sources
        best, rival = (similarity.masked_fill(mask, -2).amax(dim=1) for mask in (~own, own))
        hits += int((best > rival + TIE).sum())
    return {
        "alignment": float((first - second).square().sum(dim=1).mean()),
        "uniformity": uniformity(first),
        "retrieval": hits / len(first),
        "lidar": lidar(positives),
    }
