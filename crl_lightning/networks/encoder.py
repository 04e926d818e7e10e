"""A backbone together with what its input must look like."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crl_lightning.devices import to_device
from crl_lightning.errors import UserError, brief, require
from crl_lightning.networks.batchnorm import batch_norms
from crl_lightning.networks.chunks import activation_bytes, in_chunks

if TYPE_CHECKING:
    from crl_lightning.networks.text.spec import InputSpec

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def to_float(images: Tensor) -> Tensor:
    """uint8 [N, H, W, 3] -> float32 [N, 3, H, W] in [0, 1]."""
    return images.permute(0, 3, 1, 2) / 255


def to_uint8(images: Tensor) -> Tensor:
    """The inverse of `to_float`: [..., 3, H, W] in [0, 1] -> uint8 [..., H, W, 3]."""
    return (images * 255).round().byte().movedim(-3, -1)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Run `module` in eval mode without gradients, then give every layer its own mode back."""
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        # A compiled module would otherwise compile again for this mode and each batch size.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for layer, training in modes:
            layer.training = training


@contextmanager
def keeping_statistics(module: nn.Module) -> Iterator[None]:
    """Undo what the passes made meanwhile do to BatchNorm's running statistics."""
    layers = [layer for layer in batch_norms(module) if layer.training]
    # Through `data`, since autograd has saved them, though in training it does not read them.
    statistics = [buffer.data for layer in layers for buffer in layer.buffers()]
    before = [tensor.clone() for tensor in statistics]
    yield
    if statistics:
        torch.foreach.copy_(statistics, before)


class Encoder(nn.Module):
    """Images [N, 3, S, S] in [0, 1] -> features [N, `width`].

    Args:
        backbone: Maps normalised images to one vector each.
        image_size: The side S.
        channels_last: Faster for convolutions, but breaks backbones that call `.view`.
        mean: Subtracted from each channel.
        std: Then divides each channel.
    """

    mean: Tensor
    std: Tensor
    split: Any = None  # the `SplitRecord` of its pretraining, where known, for a probe to keep
    undecayed: tuple[Tensor, ...] = ()  # weights that are exempt from decay, besides 1-D ones
    chunk_size: int | None = None  # the most images whose activations are held at once
    has_unused_weights = False  # whether some may get no gradient, which DDP must be told
    pace = 1.0  # multiplies the rate that is chosen for it by default
    form: InputSpec  # what it takes
    built_from: tuple[str, Any, Mapping[str, Any]]  # the name, stem and args of `build_encoder`
    _frozen = False

    def __init__(
        self,
        backbone: nn.Module,
        image_size: int,
        channels_last: bool = False,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
    ) -> None:
        super().__init__()
        self.form = self.image_size = int(image_size)
        self._channels_last = channels_last  # torch's own constants do not always unpickle
        self.backbone = backbone.cpu()
        if channels_last:
            backbone.to(memory_format=torch.channels_last)
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(3, 1, 1))
        self.width = self.test_output().shape[1]

    def forward(self, images: Tensor) -> Tensor:
        if self.chunk_size and len(images) > self.chunk_size and torch.is_grad_enabled():
            return in_chunks(self._features, self.select, self, images, self.chunk_size)
        if self.chunk_size and not self.training:
            return torch.cat([self._features(chunk) for chunk in images.split(self.chunk_size)])
        return self._features(images)

    @property
    def device(self) -> torch.device:
        """Where it computes."""
        return self.mean.device

    def describe(self, name: str, args: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
        """The name and the arguments that build it again, given those that built it."""
        return name, args

    def facts(self) -> dict[str, str]:
        """Return what was inferred about it, to print at the start of a command."""
        return {}

    def new_weights(self) -> list[nn.Parameter]:
        """Return the weights that began as random ones among pretrained ones."""
        return []

    def prepared(self, inputs: Tensor) -> Tensor:
        """A batch as it is stored -> what `forward` takes."""
        return to_float(to_device(inputs, self.device))

    def samples(self, count: int) -> Tensor:
        """Fixed inputs with both coarse and fine detail."""
        seeded, size = torch.Generator().manual_seed(0), self.image_size
        shapes = F.interpolate(torch.rand(count, 3, 4, 4, generator=seeded), size, mode="bilinear")
        return shapes.lerp(torch.rand(shapes.shape, generator=seeded), 0.2)

    def largest_input(self) -> Tensor:
        """One input that needs as much memory as any in training."""
        return self.mean.expand(3, self.image_size, self.image_size)

    def preprocessing(self) -> dict[str, Any]:
        """How to make the backbone's input, for an export's description."""
        mean, std = ([round(x, 7) for x in t.flatten().tolist()] for t in (self.mean, self.std))
        return {
            "steps": "upright RGB; largest central square; resize; divide by 255; (x - mean) / std",
            "size": self.image_size,
            "interpolation": "bilinear, antialiased",
            "mean": mean,
            "std": std,
            "input": "images: float32 [batch, 3, size, size]",
        }

    def normalized(self, images: Tensor) -> Tensor:
        """The backbone's input, on its device."""
        normalized = (to_device(images, self.device) - self.mean).div_(self.std)
        layout = torch.channels_last if self._channels_last else torch.contiguous_format
        return normalized.contiguous(memory_format=layout)

    def select(self, images: Tensor, rows: Tensor) -> Tensor:
        """Return the `rows` of a batch, for one chunk. `rows` are on the host."""
        if images.device == self.device or images.requires_grad or not images.is_pinned():
            return images[to_device(rows, images.device)]
        # The GPU may still be writing these views, so the host must not read them.
        chosen = images.new_empty(len(rows), *images.shape[1:], device=self.device)
        for place, row in zip(chosen, rows.tolist(), strict=True):
            place.copy_(images[row], non_blocking=True)
        return chosen

    def _features(self, images: Tensor) -> Tensor:
        return self.backbone(self.normalized(images))

    def activation_bytes(self, side: int | None = None) -> float:
        """An estimate of the memory that training needs for each view, in the current autocast."""
        largest = self.largest_input() if side is None else self.mean.expand(3, side, side)
        return activation_bytes(copy.deepcopy(self)._features, largest, self.device)

    def compile(self, *args: Any, **options: Any) -> None:
        """Compile the backbone in place, which keeps the weights' names, and serves any chunk."""
        self.backbone.compile(*args, **options)

    def freeze_batchnorm(self) -> None:
        """From now on BatchNorm keeps its statistics, and uses them, in training too.

        Those of augmented views are so unlike a pretrained model's that they cost it accuracy.
        """
        self._frozen = True
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in batch_norms(self) if self._frozen else ():
            layer.training = False
        return self

    def check_view_size(self, size: int | None) -> None:
        """Refuse training views of a side that the backbone does not take."""
        if size is not None and isinstance(self.form, int):
            width = self._test_at(size, "Leave views.size out.").shape[1]
            require(
                width == self.width,
                "The encoder's width depends on the size. Leave views.size out.",
            )

    def test_output(self) -> Tensor:
        """The features of two fixed patterns, which tell one function from another."""
        return self._test_at(self.image_size, "Change --image_size or the encoder.")

    def _test_at(self, size: int, cure: str) -> Tensor:
        shape = (2, 3, size, size)
        patterns = (torch.arange(torch.Size(shape).numel()) * 37 % 101).view(shape) / 100
        try:
            with evaluating(self):
                features = self(patterns.to(self.mean))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UserError(
                f"The encoder fails on images {list(shape)}: {brief(error)}. {cure}"
            ) from error
        require(
            isinstance(features, Tensor) and features.ndim == 2,
            "The encoder must return one tensor, [N, features]. Pool or flatten its output.",
        )
        return features
