"""The batch that a training step receives, from this package's DataModules or any other loader."""

from functools import cached_property
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from crl_lightning.augment.pipeline import OVERSHOOT
from crl_lightning.devices import to_device, wait_for
from crl_lightning.errors import require
from crl_lightning.networks import Encoder, ImageSpec


class ViewBatch:
    """V views of each of this process's N examples.

    It is not a tuple or a dataclass, since DDP and Lightning move the tensors in those, and token
    ids or very many images stay on the host until the encoder needs them.

    Args:
        views: Images [V, N, 3, S, S] in [0, 1], or token ids [V, N, L].
        keys: The integers [V, N] that seeded the views. For random numbers, use `Method.keys_of`.
        rows: The number of each view's image or text in the data set, [V, N].
        labels: The classes [N], if the loader gives any. Pretraining DataModules give none.
        device: The device that trains; by default that of the views.
    """

    def __init__(
        self,
        views: Tensor,
        keys: Tensor | None = None,
        rows: Tensor | None = None,
        labels: Tensor | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.encoder_input = views  # a GPU may still be writing it, which an `Encoder` allows for
        self.keys, self.rows, self.labels = keys, rows, labels
        self.device = device or views.device

    @classmethod
    def of(cls, batch: Any) -> ViewBatch:
        """Return the views and any labels in a loader's batch.

        It takes `views`, `(views, labels, ...)`, `(view, view)` and `(view, view, labels, ...)`,
        where `views` is a list of tensors, their stack, or one tensor of images.
        """
        if isinstance(batch, ViewBatch):
            return batch
        parts = list(batch) if isinstance(batch, list | tuple) and batch else [batch]
        if isinstance(first := parts[0], list | tuple) or _is_view(first, stacked=True):
            views, rest = list(first), parts[1:]
        else:
            views = list(takewhile(_is_view, parts))
            rest = parts[len(views) :]
        require(
            views and all(map(_is_view, views)),
            f"Cannot find the views in a batch of type {type(batch).__name__}. Give a tuple or "
            "list of tensors [N, 3, S, S], which labels may follow.",
        )
        shapes = [list(view.shape) for view in views]
        require(
            all(shape == shapes[0] for shape in shapes),
            f"The views of a batch have the shapes {shapes}. Give them one size.",
        )
        labels = rest[0] if rest and torch.is_tensor(rest[0]) else None
        return cls(torch.stack(views), labels=labels)

    @cached_property
    def views(self) -> Tensor:
        """The views, ready to compute on. Images that do not fit the device stay on the host."""
        views = self.encoder_input
        if not views.is_floating_point():
            return to_device(views, self.device)
        if views.is_cpu:
            wait_for(self.device)
        return views

    def __len__(self) -> int:
        return self.encoder_input.shape[1]

    def check_pixels(self, encoder: Encoder) -> None:
        """Refuse images that `encoder` would normalise a second time. This waits for the device."""
        if not isinstance(form := encoder.form, ImageSpec):
            return
        views = self.views
        require(
            views.is_floating_point() and views.ndim == 5,
            f"The loader's views are {views.dtype} {list(views.shape[1:])}. Give floats "
            "[N, 3, S, S] in [0, 1], as ToTensor does.",
        )
        low, high = map(float, views.aminmax())
        require(
            not (form.normalizes and (low < -OVERSHOOT or high > 1 + OVERSHOOT)),
            f"The loader's pixels run from {low:.3g} to {high:.3g}, but the encoder takes [0, 1] "
            "and normalises them itself. Remove Normalize from the transform (in lightly, pass "
            "normalize=None), or use Encoder(module, size, mean=(0, 0, 0), std=(1, 1, 1)).",
        )


def loader_batch_size(loader: Any) -> int | None:
    """Return the number of examples in a full batch of a `DataLoader`, if it says."""
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None)


def _is_view(part: Any, stacked: bool = False) -> bool:
    """Return whether `part` is images [N, 3, S, S] or token ids [N, L], or a stack of such."""
    if not torch.is_tensor(part):
        return False
    return part.ndim - stacked == 4 or (part.ndim - stacked == 2 and not part.is_floating_point())
