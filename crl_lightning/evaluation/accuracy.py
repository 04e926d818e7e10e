"""The probe's accuracies, as shares of images."""

import torch
from torch import Tensor
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy

from crl_lightning.evaluation.features import Features
from crl_lightning.evaluation.linear import LinearHead

_CHUNK = 1024


def probe_scores(head: LinearHead, features: Features) -> dict[str, float]:
    """`probe/top1` and `probe/top5` on `features`, which already hold every rank's images."""
    classes = len(head.bias)
    # torchmetrics would average over classes by default, and refuses a k above their number.
    metrics = MetricCollection(
        {
            f"probe/top{k}": MulticlassAccuracy(
                classes, top_k=min(k, classes), average="micro", sync_on_compute=False
            )
            for k in (1, 5)
        },
        compute_groups=False,
    )
    for values, labels in zip(
        features.values.split(_CHUNK), features.labels.split(_CHUNK), strict=True
    ):
        metrics.update(head.logits(values.to(head.weight.device)).cpu(), labels.cpu())
    return {name: float(value) for name, value in metrics.compute().items()}


def probe_correct(head: LinearHead, features: Features) -> Tensor:
    """Whether the head's first choice is right, for each image: bool [N] on the CPU."""
    chunks = features.values.split(_CHUNK)
    choices = [head.logits(values.to(head.weight.device)).argmax(dim=1) for values in chunks]
    return torch.cat(choices).cpu() == features.labels.cpu()
