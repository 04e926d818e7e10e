"""The base class of encoders, and the encoder of images."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crl_lightning._compat import with_forward_hook
from crl_lightning.devices import to_device
from crl_lightning.errors import UserError, brief, require
from crl_lightning.networks.batchnorm import batch_norms
from crl_lightning.networks.chunks import activation_bytes, in_chunks
from crl_lightning.networks.depth import layers_of
from crl_lightning.networks.input_spec import IMAGENET_MEAN, IMAGENET_STD, ImageSpec, InputSpec

_CHANGE_SIZE = "Change --image_size or the encoder."


def to_float(images: Tensor) -> Tensor:
    """Convert uint8 [N, H, W, 3] to float32 [N, 3, H, W] in [0, 1]."""
    return images.permute(0, 3, 1, 2) / 255


def to_uint8(images: Tensor) -> Tensor:
    """Convert floats [..., 3, H, W] in [0, 1] to uint8 [..., H, W, 3]."""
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
    """Restore BatchNorm's running statistics after the block's forward passes."""
    layers = [layer for layer in batch_norms(module) if layer.training]
    # Through `data`, since autograd has saved them, though in training it does not read them.
    statistics = [buffer.data for layer in layers for buffer in layer.buffers()]
    before = [tensor.clone() for tensor in statistics]
    yield
    if statistics:
        torch.foreach.copy_(statistics, before)


def _average_map(module: nn.Module, inputs: object, maps: Tensor) -> Tensor:
    return maps.mean((2, 3))


class Encoder(nn.Module):
    """A backbone that maps a batch of inputs to features [N, `width`].

    This is the base of `ImageEncoder` and `TextEncoder`. `Encoder(module, image_size)` makes an
    `ImageEncoder`, and takes its arguments.
    """

    backbone: nn.Module
    width: int
    image_size: int  # None for text
    split: Any = None  # the `SplitRecord` of its pretraining, where known, for a probe to keep
    undecayed: tuple[Tensor, ...] = ()  # weights that are exempt from decay, besides 1-D ones
    chunk_size: int | None = None  # the most inputs whose activations are held at once
    has_unused_weights = False  # whether some may get no gradient, which DDP must be told
    averages_map = False  # whether a hook averages the map that the backbone ends in
    pace = 1.0  # multiplies the default learning rate
    built_from: tuple[str, Any, Mapping[str, Any]]  # the name, stem and args of `build_encoder`
    _frozen = False
    _frozen_modules: tuple[nn.Module, ...] = ()

    def __new__(cls, *args: Any, **options: Any) -> Self:
        kind: type[Encoder] = ImageEncoder if cls is Encoder else cls
        return cast(Self, object.__new__(kind))

    def forward(self, inputs: Tensor) -> Tensor:
        if self.chunk_size and len(inputs) > self.chunk_size and torch.is_grad_enabled():
            return in_chunks(self._features, self.select, self, inputs, self.chunk_size)
        if self.chunk_size and not self.training:
            return torch.cat([self._features(chunk) for chunk in inputs.split(self.chunk_size)])
        return self._features(inputs)

    def _features(self, inputs: Tensor) -> Tensor:
        return self.backbone(self.normalized(inputs))

    @property
    def form(self) -> InputSpec:
        """The input spec, which DataModules take as `form`."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        """The device that holds the weights."""
        raise NotImplementedError

    def normalized(self, inputs: Tensor) -> Tensor:
        """Return the backbone's input, on its device."""
        raise NotImplementedError

    def samples(self, count: int) -> Tensor:
        """Return `count` fixed inputs, on which to compare two copies of the encoder."""
        raise NotImplementedError

    def largest_input(self, side: int | None = None) -> Tensor:
        """Return one input that needs as much memory as any view, of `side` pixels if given."""
        raise NotImplementedError

    def preprocessing(self) -> dict[str, Any]:
        """Return how to make the backbone's input, for an export's description."""
        raise NotImplementedError

    def test_output(self) -> Tensor:
        """Return the features of two fixed inputs, which tell one network from another."""
        raise NotImplementedError

    def prepared(self, inputs: Tensor) -> Tensor:
        """Convert a batch from its stored type to what `forward` takes."""
        return inputs

    def select(self, inputs: Tensor, rows: Tensor) -> Tensor:
        """Return the `rows` of a batch, for one chunk. `rows` are on the host."""
        return inputs[rows]

    def check_view_size(self, size: int | None) -> None:
        """Refuse training views of a side that the backbone does not take."""

    def describe(self, name: str, args: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
        """Return the name and the arguments that rebuild it, given those that built it."""
        return name, args

    def facts(self) -> dict[str, str]:
        """Return what was inferred about it, to print at the start of a command."""
        return {}

    def new_weights(self) -> list[nn.Parameter]:
        """Return the randomly initialised weights of an otherwise pretrained backbone."""
        return []

    def activation_bytes(self, side: int | None = None) -> float:
        """Estimate the memory that training needs for each view, in the current autocast."""
        largest = self.largest_input(side)
        return activation_bytes(copy.deepcopy(self)._features, largest, self.device)

    def compile(self, *args: Any, **options: Any) -> None:
        """Compile the backbone in place, which keeps the weights' names, and serves any chunk."""
        self.backbone.compile(*args, **options)

    def freeze_batchnorm(self) -> None:
        """Make BatchNorm use its running statistics in training too, and stop updating them.

        Statistics of augmented views are so unlike a pretrained model's that they cost accuracy.
        """
        self._frozen = True
        self.train(self.training)

    def train_last(self, layers: int) -> None:
        """Freeze all but the last `layers`, so that the backward pass ends at those.

        Frozen layers run as in evaluation: with no dropout, and with BatchNorm's stored statistics.
        """
        frozen = {weight for layer in layers_of(self.backbone)[:-layers] for weight in layer}
        frozen -= set(self.new_weights())
        for weight in frozen:
            weight.requires_grad_(False)
        self._frozen_modules = tuple(
            module
            for module in self.backbone.modules()
            if (own := set(module.parameters())) and own <= frozen
        )
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._frozen_modules:
            module.eval()
        for layer in batch_norms(self) if self._frozen else ():
            layer.training = False
        return self


class ImageEncoder(Encoder):
    """Maps images [N, 3, S, S] in [0, 1] to features [N, `width`].

    Args:
        backbone: Maps normalised images to one vector each, or to a map [N, C, H, W], which is
            averaged over its positions.
        image_size: The side S.
        channels_last: Faster for convolutions, but breaks backbones that call `.view`.
        mean: Subtracted from each channel.
        std: Then divides each channel.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        image_size: int,
        channels_last: bool = False,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
    ) -> None:
        super().__init__()
        self.image_size = int(image_size)
        self._channels_last = channels_last  # torch's own constants do not always unpickle
        self.backbone = backbone.cpu()
        if channels_last:
            backbone.to(memory_format=torch.channels_last)
        shape = ImageSpec.channels, 1, 1
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(shape))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(shape))
        output = self._output_at(self.image_size, _CHANGE_SIZE)
        # A square image gives a square map, which tells it from one with its channels last.
        if isinstance(output, Tensor) and output.ndim == 4 and output.shape[2] == output.shape[3]:
            # Unlike a wrapper, a hook keeps the backbone's class and the names of its weights.
            self.backbone, self.averages_map = with_forward_hook(backbone, _average_map), True
            output = output.mean((2, 3))
        self.width = _checked(output).shape[1]

    @property
    def form(self) -> ImageSpec:
        """The input spec. It is read from the buffers, which loading weights may change."""
        mean, std = (
            tuple(round(value, 7) for value in buffer.flatten().tolist())
            for buffer in (self.mean, self.std)
        )
        return ImageSpec(self.image_size, mean, std)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def normalized(self, images: Tensor) -> Tensor:
        normalized = (to_device(images, self.device) - self.mean).div_(self.std)
        layout = torch.channels_last if self._channels_last else torch.contiguous_format
        return normalized.contiguous(memory_format=layout)

    def samples(self, count: int) -> Tensor:
        seeded = torch.Generator().manual_seed(0)
        coarse = torch.rand(count, ImageSpec.channels, 4, 4, generator=seeded)
        shapes = F.interpolate(coarse, self.image_size, mode="bilinear")
        return shapes.lerp(torch.rand(shapes.shape, generator=seeded), 0.2)

    def largest_input(self, side: int | None = None) -> Tensor:
        return self.mean.expand(ImageSpec(side or self.image_size).shape)

    def preprocessing(self) -> dict[str, Any]:
        form = self.form
        return {
            "steps": "upright RGB; largest central square; resize; divide by 255; (x - mean) / std",
            "size": form.size,
            "interpolation": "bilinear, antialiased",
            "mean": list(form.mean),
            "std": list(form.std),
            "input": f"images: float32 [batch, {form.channels}, size, size]",
        }

    def prepared(self, inputs: Tensor) -> Tensor:
        return to_float(to_device(inputs, self.device))

    def select(self, images: Tensor, rows: Tensor) -> Tensor:
        if images.device == self.device or images.requires_grad or not images.is_pinned():
            return images[to_device(rows, images.device)]
        # The GPU may still be writing these views, so the host must not read them.
        chosen = images.new_empty(len(rows), *images.shape[1:], device=self.device)
        for place, row in zip(chosen, rows.tolist(), strict=True):
            place.copy_(images[row], non_blocking=True)
        return chosen

    def check_view_size(self, size: int | None) -> None:
        if size is not None:
            width = _checked(self._output_at(size, "Leave views.size out.")).shape[1]
            require(
                width == self.width,
                "The encoder's width depends on the size. Leave views.size out.",
            )

    def test_output(self) -> Tensor:
        return _checked(self._output_at(self.image_size, _CHANGE_SIZE))

    def _output_at(self, size: int, advice: str) -> object:
        shape = (2, *ImageSpec(size).shape)
        patterns = (torch.arange(torch.Size(shape).numel()) * 37 % 101).view(shape) / 100
        try:
            with evaluating(self):
                return self(patterns.to(self.mean))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UserError(
                f"The encoder fails on images {list(shape)}: {brief(error)}. {advice}"
            ) from error


def _checked(output: object) -> Tensor:
    if not isinstance(output, Tensor) or output.ndim != 2:
        raise UserError(
            "The encoder must return one tensor, [N, features] or [N, channels, side, side]. "
            "Pool or flatten its output."
        )
    return output
