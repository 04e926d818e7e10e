"""The theory's quantities under their metric names, at the given and at the best temperature."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crl_lightning.evaluation.representation import Contrast
from crl_lightning.losses import LossName
from crl_lightning.theory import all_bounds, best_temperature, view_bounds
from crl_lightning.theory.bounds import TUPLES
from crl_lightning.theory.pools import Mode


class Sample(NamedTuple):
    """`embeddings` [N, D] with their `labels` and, for bounds on views, their second views."""

    embeddings: Tensor
    labels: Tensor
    positives: Tensor | None = None


@dataclass(frozen=True)
class Setting:
    """The assumptions of the bounds and certificates. `rho` holds a weight for each class index."""

    temperature: float
    contrast: Contrast
    loss: LossName = "logistic"
    norm_limit: float | None = None
    mode: Mode = "loo"
    rho: Tensor | None = None
    contrastive: bool = True  # whether training had these negatives

    def weights(self, labels: Tensor) -> list[float] | None:
        """Return the declared weights of the classes that occur in `labels`."""
        return None if self.rho is None else self.rho[labels.unique()].tolist()

    def usable(self, sample: Sample | None) -> Sample | None:
        """Return `sample` without its too small classes, or None if fewer than two remain."""
        if sample is None:
            return None
        kept = torch.bincount(sample.labels)[sample.labels] > (self.mode == "loo")
        if not kept.all():
            sample = Sample(*(None if part is None else part[kept] for part in sample))  # type: ignore[arg-type]
        return sample if len(sample.labels.unique()) > 1 else None

    def options(self, sample: Sample, tuples: int) -> dict[str, Any]:
        """Return the keyword arguments that the theory's functions share."""
        rho = self.weights(sample.labels)
        return {"loss": self.loss, "mode": self.mode, "rho": rho, "tuples": tuples}


def bound_scores(
    sample: Sample,
    setting: Setting,
    *,
    choose_on: Sample | None = None,
    views: Sample | None = None,
    tuples: int = TUPLES,
) -> dict[str, float]:
    """Return `bound/...` and `bound/best/...`. An infinite bound has only its `_vacuous` flag.

    The best temperature is chosen on `choose_on`. Without that, it is chosen on `sample` itself,
    and `bound/best/descriptive` is 1.
    """
    classes = len(sample.labels.unique())
    pairs, choose_on, views = (setting.usable(part) for part in (sample, choose_on, views))
    if pairs is None:
        return {"bound/classes_left_out": classes}
    chooser = choose_on or pairs
    best = best_temperature(chooser.embeddings, chooser.labels, **setting.options(chooser, tuples))
    used = len(pairs.labels.unique())
    scores: dict[str, float] = {
        "bound/examples": len(pairs.labels),
        "bound/classes": used,
        "bound/classes_left_out": classes - used,
        "bound/best/descriptive": int(choose_on is None),
    }
    scores |= {} if setting.contrastive else {"bound/contrastive": 0}
    values: dict[str, float] = {}
    for prefix, temperature in (("bound", setting.temperature), ("bound/best", best)):
        if not values or temperature != setting.temperature:
            values = _at(temperature, pairs, views, setting, tuples)
        scores |= {f"{prefix}/{name}": value for name, value in values.items()}
    return {name: value for name, value in scores.items() if math.isfinite(value)}


def _at(
    temperature: float, pairs: Sample, views: Sample | None, setting: Setting, tuples: int
) -> dict[str, float]:
    contrast = setting.contrast
    values = all_bounds(
        pairs.embeddings, pairs.labels, temperature, k=contrast.k, **setting.options(pairs, tuples)
    )
    if views is not None and views.positives is not None:
        values |= view_bounds(
            views.embeddings,
            views.positives,
            views.labels,
            temperature,
            k=contrast.images,
            both_views=contrast.views == 2,
            **setting.options(views, tuples),
        )
    return {"temperature": temperature, **values}
