"""How well a method restores images, for its health and its pictures."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor, nn

from crl_lightning.data.modules.labeled import LabeledBatch
from crl_lightning.devices import float64_device
from crl_lightning.distributed import gather_objects
from crl_lightning.errors import Diverged
from crl_lightning.networks import Encoder, evaluating, to_float

PICTURED = 8


class Reconstruction(NamedTuple):
    """`shown` is what the encoder saw, and `restored` the result: both [N, 3, S, S] in [0, 1].

    The loss compares `predictions` with `targets`, [N, ...]. `code` [N, K] is the sparse code, if
    the method has one.
    """

    shown: Tensor
    restored: Tensor
    predictions: Tensor
    targets: Tensor
    code: Tensor | None = None
    caption: str = ""


class Pictures(NamedTuple):
    """`images` [3, N, 3, S, S] holds originals, what was shown, and what was restored."""

    images: Tensor
    caption: str


class Reconstructing(Protocol):
    """A method that restores corrupted images."""

    encoder: Encoder

    def reconstruct(self, images: Tensor, keys: Tensor) -> Reconstruction:
        """Corrupt `images` [N, 3, S, S] with `keys` [N] as the seeds, and restore them."""


def examine(
    method: Reconstructing, batches: Iterable[LabeledBatch], hashes: Tensor
) -> tuple[dict[str, float], Pictures | None]:
    """Return the scores over all ranks' `batches`, and pictures. Every rank must call this.

    `explained` is 1 minus the ratio of the error to that of always predicting the mean target.
    """
    device, sums, pictures = method.encoder.device, [], None
    exact = float64_device(device)
    for batch in (batch for batch in batches if len(batch.rows)):
        images, keys = to_float(batch.inputs.to(device)), hashes[batch.rows]
        with evaluating(cast(nn.Module, method)):
            made = method.reconstruct(images, keys.to(device))
        targets = made.targets.flatten(1).to(exact).double()
        errors = (made.predictions.flatten(1).to(exact) - targets).square().mean(dim=1)
        own = {"error": errors, "mean": targets, "square": targets.square()}
        if made.code is not None:
            own["active"] = (made.code != 0).to(exact).double().mean(dim=1)
        sums.append((len(images), {name: part.sum(dim=0).cpu() for name, part in own.items()}))
        if pictures is None:
            chosen = keys.argsort()[:PICTURED].to(device)  # the first rows would share one class
            shown = [part[chosen].float() for part in (images, made.shown, made.restored)]
            pictures = Pictures(torch.stack(shown).clamp(0, 1).cpu(), made.caption)
    counts, parts = zip(*(entry for rank in gather_objects(sums) for entry in rank), strict=True)
    means = {
        name: torch.stack([part[name] for part in parts]).sum(0) / sum(counts) for name in parts[0]
    }
    error, variance = means["error"], (means["square"] - means["mean"].square()).mean()
    if not error.isfinite():
        raise Diverged("the reconstructions are")
    scores = {"reconstruction_error": error, "explained": 1 - error / variance.clamp(min=1e-12)}
    scores |= {"active": means["active"]} if "active" in means else {}
    return {name: float(value) for name, value in scores.items()}, pictures
