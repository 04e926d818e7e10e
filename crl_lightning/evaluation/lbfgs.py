"""L-BFGS for convex problems, with every decision made on the device.

torch.optim.LBFGS reads about thirty numbers an iteration, and waits for the GPU at each read.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_ITERATIONS, _HISTORY = 2000, 10
_SUFFICIENT_DECREASE, _LEAST_PROGRESS = 1e-4, 1e-9
_ITERATIONS_PER_SYNC = 8  # on a GPU; iterations after convergence change nothing


class _Pair(NamedTuple):
    """A `step`, the gradient's `change` over it, and 1 / their product (0 if it is unusable)."""

    step: Tensor
    change: Tensor
    weight: Tensor


def minimize(
    objective: Callable[[Tensor], tuple[Tensor, Tensor]],
    start: Tensor,
    tolerance: float,
    agree: Callable[[Tensor], Tensor],
) -> Tensor:
    """Return a point at which no entry of the gradient exceeds `tolerance` times the loss.

    `objective` gives the positive loss and its gradient at a vector. Its curvature should be near 1
    at `start`. `agree` makes the decision to stop the same for every process that takes part.
    """
    point, (loss, gradient) = start, objective(start)
    history = deque[_Pair](maxlen=_HISTORY)
    scale, length = start.new_ones(2)
    done = start.new_zeros((), dtype=torch.bool)
    for iteration in range(_MAX_ITERATIONS):
        step = _direction(gradient, history, scale) * length
        slope = step @ gradient
        done = (
            done | (gradient.abs().max() <= tolerance * loss) | (-slope <= _LEAST_PROGRESS * loss)
        )
        if (start.is_cpu or iteration % _ITERATIONS_PER_SYNC == 0) and agree(done):
            break
        new_loss, new_gradient = objective(point + step)

        # A rejected step still measures the curvature.
        change = new_gradient - gradient
        curvature = step @ change
        usable = curvature > _LEAST_PROGRESS * -slope
        history.append(_Pair(step, change, curvature.reciprocal().where(usable, 0.0)))
        scale = (curvature / (change @ change)).where(usable, scale)

        # Near the minimum, rounding hides a decrease that the slope at the new point still shows.
        better = (new_loss <= loss + _SUFFICIENT_DECREASE * slope) | (slope + curvature <= 0)
        taken = better & ~done
        point, loss = (point + step).where(taken, point), new_loss.where(taken, loss)
        gradient, length = new_gradient.where(taken, gradient), (length / 2).where(~better, 1.0)
    return point


def _direction(gradient: Tensor, history: deque[_Pair], scale: Tensor) -> Tensor:
    """Return minus the gradient times the estimate of the inverse Hessian (Nocedal, 1980)."""
    direction, shares = -gradient, []
    for pair in reversed(history):
        shares.append(pair.weight * (pair.step @ direction))
        direction.addcmul_(pair.change, shares[-1], value=-1)
    direction *= scale
    for pair, share in zip(history, reversed(shares), strict=True):
        direction.addcmul_(pair.step, share - pair.weight * (pair.change @ direction))
    return direction
