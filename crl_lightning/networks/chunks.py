"""Gradient caching (Gao et al., 2021): a whole batch's gradient from one chunk's activations.

The features are made chunk by chunk, and their activations dropped. Once the loss has given the
features' gradient, each chunk is run again and passes its share on to the weights.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import get_device_states, set_device_states

Forward = Callable[[Tensor], Tensor]
_BACKWARD_TEMPORARIES = 3  # tensors of the largest size that are alive beside the saved ones


def in_chunks(forward: Forward, module: nn.Module, images: Tensor, size: int) -> Tensor:
    """`forward`, which runs `module`, of `images` [N, ...] in equal chunks of at most `size`.

    BatchNorm sees one chunk at a time, and its running statistics move once, by the chunks' mean.
    """
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    # In order, a chunk's statistics would tell which other chunk holds its positives.
    order = torch.randperm(len(images)).to(images.device)
    chunks = order.tensor_split(math.ceil(len(images) / size))
    features = _Chunks.apply(_Passes(forward, module), chunks, images, *weights)
    return features[order.argsort().to(features.device)]


def activation_bytes(forward: Forward, module: nn.Module, image: Tensor) -> float:
    """The memory that training `module` needs for each image like `image`. It changes nothing."""

    def saved_sizes(count: int) -> list[int]:
        saved: dict[int, Tensor] = {}  # held, so that no address is used twice

        def note(tensor: Tensor) -> None:
            saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

        with passes.undone(), torch.autograd.graph.saved_tensors_hooks(note, lambda _: image):
            passes(torch.stack([image] * count))
        return [tensor.untyped_storage().nbytes() for tensor in saved.values()]

    passes = _Passes(forward, module)
    with torch.compiler.set_stance("force_eager"):
        few, more = saved_sizes(2), saved_sizes(3)
    # Weights are saved too, but their sizes do not grow with the batch.
    growing = Counter(more) - Counter(few)
    return sum(more) - sum(few) + _BACKWARD_TEMPORARIES * max(growing, default=0) / 3


class _Passes:
    """Runs a module so that the pass can be repeated: from the same buffers, in one precision."""

    def __init__(self, forward: Forward, module: nn.Module) -> None:
        self.forward = forward
        self.buffers = [buffer.data for buffer in module.buffers()]
        self.start = [buffer.clone() for buffer in self.buffers]
        self.anchor = next(iter([*module.parameters(), *self.buffers]))  # names the device
        self.kind = kind = self.anchor.device.type
        self.autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def __call__(self, images: Tensor) -> Tensor:
        self.set_buffers(self.start)
        with torch.enable_grad(), torch.autocast(self.kind, *self.autocast, cache_enabled=False):
            return self.forward(images)

    def set_buffers(self, values: Sequence[Tensor]) -> None:
        if self.buffers:
            torch._foreach_copy_(self.buffers, list(values))

    def random_state(self) -> tuple[Any, ...]:
        return torch.get_rng_state(), get_device_states(self.anchor), random.getstate()

    def set_random_state(self, state: tuple[Any, ...]) -> None:
        torch.set_rng_state(state[0])
        set_device_states(*state[1], device_type=self.kind)
        random.setstate(state[2])

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Leave the buffers and the random streams as they are now."""
        state, values = self.random_state(), [buffer.clone() for buffer in self.buffers]
        try:
            yield
        finally:
            self.set_random_state(state)
            self.set_buffers(values)


class _Chunks(torch.autograd.Function):
    """The weights are inputs, so DDP gets each one's gradient once, as from any other layer."""

    @staticmethod
    def forward(
        ctx: Any, passes: _Passes, chunks: Sequence[Tensor], images: Tensor, *weights: Tensor
    ) -> Tensor:
        ctx.passes, ctx.chunks, ctx.states, ctx.weights = passes, chunks, [], weights
        ctx.save_for_backward(images)
        features, moves = [], [torch.zeros_like(buffer) for buffer in passes.buffers]
        for chunk in chunks:
            ctx.last = None  # only the last chunk's activations are kept, which spares it a pass
            ctx.states.append(passes.random_state())
            ctx.last = _pass(passes, images, chunk)
            features.append(ctx.last[1].detach().clone())
            for move, now, start in zip(moves, passes.buffers, passes.start, strict=True):
                if now.is_floating_point():
                    move += now - start
        passes.set_buffers(
            [
                start + move / len(chunks) if now.is_floating_point() else now
                for move, now, start in zip(moves, passes.buffers, passes.start, strict=True)
            ]
        )
        return torch.cat(features)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        passes, (images,) = ctx.passes, ctx.saved_tensors
        of_images = torch.zeros_like(images) if images.requires_grad else None
        totals: list[Tensor | None] = [None] * len(ctx.weights)
        shares = gradient.split([len(chunk) for chunk in ctx.chunks])
        with passes.undone():
            for chunk, state, share in reversed(
                [*zip(ctx.chunks, ctx.states, shares, strict=True)]
            ):
                passes.set_random_state(state)
                (inputs, features), ctx.last = ctx.last or _pass(passes, images, chunk), None
                wanted = [*ctx.weights, *[inputs] * images.requires_grad]
                parts = torch.autograd.grad(features, wanted, share, allow_unused=True)
                if of_images is not None:
                    of_images[chunk] = parts[-1]
                totals = list(map(_add, totals, parts))
                del inputs, features, parts  # before the next chunk needs the room
        return None, None, of_images, *totals


def _pass(passes: _Passes, images: Tensor, chunk: Tensor) -> tuple[Tensor, Tensor]:
    # Even the first pass records a graph: without one, other kernels could draw other masks.
    inputs = images.detach()[chunk].requires_grad_(images.requires_grad)
    return inputs, passes(inputs)


def _add(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    if total is None or part is None:
        return total if part is None else part.clone()  # it may be a view of another gradient
    return total.add_(part)
