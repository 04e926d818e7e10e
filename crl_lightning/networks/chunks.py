"""Gradient caching (Gao et al., 2021): a whole batch's gradient from one chunk's activations.

The features are made chunk by chunk, and their activations dropped. Once the loss has given the
features' gradient, each chunk is run again and passes its share on to the weights.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from crl_lightning._compat import buffer_dict
from crl_lightning.devices import to_device
from crl_lightning.errors import require
from crl_lightning.randomness import RandomState, keeping_random_state

Forward = Callable[[Tensor], Tensor]
Select = Callable[[Tensor, Tensor], Tensor]
_BACKWARD_TEMPORARIES = 3  # tensors of the largest size that are alive beside the saved ones


def in_chunks(
    forward: Forward, select: Select, module: nn.Module, images: Tensor, size: int
) -> Tensor:
    """Apply `forward`, which runs `module`, to `images` [N, ...] in chunks of at most `size`.

    `select(images, rows)` returns a chunk's images. BatchNorm sees one chunk at a time, and its
    running statistics are updated once, with the mean over the chunks.
    """
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    # Without shuffling, BatchNorm's statistics would reveal which chunk holds the positives.
    order = torch.randperm(len(images))
    chunks = order.tensor_split(math.ceil(len(images) / size))
    features = _Chunks.apply(_Passes(forward, select, module, images), chunks, images, *weights)
    return features[to_device(order.argsort(), features.device)]


def activation_bytes(forward: Forward, image: Tensor, device: torch.device) -> float:
    """Estimate the bytes that training needs per image like `image`, in two forward passes."""

    def saved_sizes(count: int) -> list[int]:
        saved: dict[int, Tensor] = {}  # held, so that no address is used twice

        def note(tensor: Tensor) -> None:
            saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda _: image):
            forward(torch.stack([image] * count))
        return [tensor.untyped_storage().nbytes() for tensor in saved.values()]

    with keeping_random_state(device), torch.compiler.set_stance("force_eager"):
        few, more = saved_sizes(2), saved_sizes(3)
    # Weights are saved too, but their sizes do not grow with the batch.
    growing = Counter(more) - Counter(few)
    return sum(more) - sum(few) + _BACKWARD_TEMPORARIES * max(growing, default=0) / 3


class _Buffers:
    """The buffers of a module that a forward pass can change, in place or by assignment."""

    def __init__(self, module: nn.Module) -> None:
        self._places = [
            (buffer_dict(layer), name, buffer)
            for layer in module.modules()
            for name, buffer in layer.named_buffers(recurse=False)
            if 0 not in buffer.stride()  # an expanded one cannot be written to
        ]
        self._memory = [buffer.data for *_, buffer in self._places]

    def copies(self) -> list[Tensor]:
        """Return copies of the current values of the module's original buffer tensors."""
        return [tensor.clone() for tensor in self._memory]

    def _current(self) -> list[Tensor]:
        pairs = ((holder[name], buffer) for holder, name, buffer in self._places)
        return [(n if n is not None and n.shape == b.shape else b).detach() for n, b in pairs]

    def flat(self) -> Tensor:
        """Return the floating-point buffers as one tensor, which takes few kernels to update."""
        real = [tensor.flatten() for tensor in self._current() if tensor.is_floating_point()]
        return torch.cat(real) if real else torch.zeros(0)

    def set_flat(self, flat: Tensor) -> None:
        """Set the floating-point buffers from a result of `flat`. Counters keep their values."""
        now = self._current()
        parts = iter(flat.split([tensor.numel() for tensor in now if tensor.is_floating_point()]))
        self.set([next(parts).view(t.shape) if t.is_floating_point() else t for t in now])

    def set(self, values: list[Tensor]) -> None:
        if values:
            torch.foreach.copy_(self._memory, values)
        for holder, name, buffer in self._places:
            holder[name] = buffer


class _Passes:
    """Runs repeatable forward passes: each starts from the same buffers, in the same precision."""

    def __init__(self, forward: Forward, select: Select, module: nn.Module, images: Tensor) -> None:
        self.select = select
        self.forward, self.images, self.buffers = forward, images.detach(), _Buffers(module)
        self.start, self.of_images = self.buffers.copies(), images.requires_grad
        self.device = next(iter([*module.parameters(), *module.buffers()])).device
        kind = self.device.type
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def __call__(self, chunk: Tensor) -> tuple[Tensor, Tensor]:
        """Return the chunk's images and their features."""
        self.buffers.set(self.start)
        inputs = self.select(self.images, chunk).requires_grad_(self.of_images)
        # Even the first pass records a graph: without one, other kernels could draw other masks.
        with torch.enable_grad(), torch.autocast(*self.autocast, cache_enabled=False):
            return inputs, self.forward(inputs)


class _Chunks(torch.autograd.Function):
    """The chunked pass. The weights are its inputs, so DDP gets each one's gradient only once."""

    @staticmethod
    def forward(
        ctx: Any, passes: _Passes, chunks: Sequence[Tensor], images: Tensor, *weights: Tensor
    ) -> Tensor:
        ctx.passes, ctx.chunks, ctx.streams, ctx.weights = passes, chunks, [], weights
        start = passes.buffers.flat()
        features, moved = [], torch.zeros_like(start)
        for chunk in chunks:
            ctx.last = None  # the last chunk keeps its activations, which saves one pass
            ctx.streams.append(RandomState(passes.device))
            ctx.last = passes(chunk)
            features.append(ctx.last[1].detach().clone())
            now = passes.buffers.flat()
            moved += (now - start).where(now != start, 0)  # a mask may be infinite
        ctx.last_buffers = passes.buffers.copies()
        passes.buffers.set_flat(start + moved / len(chunks))
        return torch.cat(features)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        passes: _Passes = ctx.passes
        streams, buffers = RandomState(passes.device), passes.buffers.copies()
        of_images = torch.zeros_like(passes.images) if passes.of_images else None
        totals: list[Tensor | None] = [None] * len(ctx.weights)
        shares = gradient.split([len(chunk) for chunk in ctx.chunks])
        passes.buffers.set(ctx.last_buffers)
        for chunk, drawn, share in reversed([*zip(ctx.chunks, ctx.streams, shares, strict=True)]):
            drawn.restore()
            (inputs, features), ctx.last = ctx.last or passes(chunk), None
            parts = _gradients(features, [*ctx.weights, *[inputs] * passes.of_images], share)
            if of_images is not None:
                of_images[to_device(chunk, of_images.device)] = parts[-1].to(of_images.device)
            totals = list(map(_add, totals, parts, strict=False))
            del inputs, features, parts  # free the memory for the next chunk
        streams.restore()
        passes.buffers.set(buffers)
        return None, None, of_images, *totals


def _gradients(features: Tensor, inputs: list[Tensor], gradient: Tensor) -> tuple[Tensor, ...]:
    try:
        return torch.autograd.grad(features, inputs, gradient, allow_unused=True)
    except RuntimeError as error:
        require(
            "use_reentrant" not in str(error),
            "The encoder's own checkpointing cannot run in chunks. Give it use_reentrant=False.",
        )
        raise


def _add(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    if total is None or part is None:
        return total if part is None else part.clone()  # it may be a view of another gradient
    return total.add_(part)
