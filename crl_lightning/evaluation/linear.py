"""Multinomial logistic regression on fixed features, solved to convergence."""

import copy
import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from crl_lightning.data.spill import allocate
from crl_lightning.evaluation.features import Features

GRADIENT_TOLERANCE = 1e-5
ROUGH_TOLERANCE = 1e-3  # enough to rank penalties, and for curves
_MAX_ITERATIONS = 2000
_CURVATURE_ROWS, _MOST_COUPLED_CLASSES = 4096, 1000
_CURVATURE_FLOOR = 0.05  # as a share of the mean; a rival that is unlikely now may not stay so
_LOSS_FLOOR = 1e-3
_LOWEST_LOGIT = -40  # further down, probabilities are denormal, and slow a CPU to a crawl
_CHUNK_ELEMENTS = {"cpu": 2**20, "cuda": 2**26}  # a CPU's chunk stays in its cache


class LinearHead(NamedTuple):
    """logits = features @ weight.T + bias, on the features as the encoder gives them."""

    weight: Tensor
    bias: Tensor

    def logits(self, values: Tensor) -> Tensor:
        """[N, D] -> [N, C]."""
        return F.linear(values, self.weight, self.bias)

    def to(self, device: torch.device) -> LinearHead:
        """The same head on `device`."""
        return LinearHead(self.weight.to(device), self.bias.to(device))

    def over(self, features: Features) -> Iterator[tuple[Tensor, Tensor]]:
        """The logits and the labels of `features`, in chunks, on the head's device."""
        device = self.weight.device
        for part in features.chunks(chunk_rows(device, *self.weight.shape), device):
            yield self.logits(part.values), part.labels


def chunk_rows(device: torch.device, *widths: int) -> int:
    """How many rows of these widths to work on at once."""
    return max(256, _CHUNK_ELEMENTS.get(device.type, _CHUNK_ELEMENTS["cuda"]) // max(widths))


class LogisticRegression:
    """Minimises mean cross-entropy + penalty / 2 * |W|^2, with W on standardised features.

    L-BFGS runs in the eigenbases of the features and of the classes, scaled to even out the
    curvature. That changes the number of iterations, not the solution. Each `solve` starts from
    the last one's answer.
    """

    def __init__(self, train: Features, classes: int, device: torch.device | None = None) -> None:
        device, (count, width) = device or train.values.device, train.values.shape
        self._chunk, self._device = chunk_rows(device, classes, width), device

        def chunks() -> Iterator[Tensor]:
            return (part.values for part in train.chunks(self._chunk, device))

        total = torch.zeros(width, dtype=torch.float64, device=device)
        self._mean = (sum((part.double().sum(0) for part in chunks()), total) / count).float()
        centred = (part - self._mean for part in chunks())
        spread = (sum((part.double().square().sum(0) for part in centred), total) / count).sqrt()
        # A feature that varies by rounding alone must not be blown up into noise.
        scale = (1 / spread).where(spread > 1e-6 * self._mean.abs() + 1e-20, 0.0).float()
        standard = ((part - self._mean).mul_(scale) for part in chunks())
        covariance = sum((part.T @ part).double() for part in standard)
        variances, basis = (part.float() for part in torch.linalg.eigh(covariance / count))
        self._variances, self._basis = variances.clamp(min=0), scale[:, None] * basis
        self._rotated = allocate(count, width, device)
        for room, part in zip(self._rotated.split(self._chunk), chunks(), strict=True):
            room.copy_((part - self._mean) @ self._basis)
        self._labels, self._places = train.labels.to(device), torch.arange(count)
        self._weight, self._bias = basis.new_zeros(classes, width), basis.new_zeros(classes)

    def on(self, places: Tensor) -> Self:
        """The problem of only these entries, from the last answer. They share the standardising."""
        part = copy.copy(self)
        part._places = places.sort().values
        return part

    def solve(self, penalty: float, tolerance: float = GRADIENT_TOLERANCE) -> LinearHead:
        """The minimiser for this penalty."""
        curvatures, mixes = self._curvatures()
        of_weight = curvatures[:, None] * self._variances + penalty
        stretch = torch.cat([of_weight, curvatures[:, None]], dim=1).rsqrt()
        start = torch.cat([self._weight, self._bias[:, None]], dim=1)
        move = torch.zeros_like(start)
        optimizer = torch.optim.LBFGS(
            [move],
            max_iter=_MAX_ITERATIONS,
            tolerance_grad=tolerance,
            history_size=10,
            line_search_fn="strong_wolfe",
        )

        def head() -> tuple[Tensor, Tensor]:
            both = start + (move * stretch if mixes is None else mixes @ (move * stretch))
            return both[:, :-1], both[:, -1]

        def objective() -> Tensor:
            weight, bias = head()
            loss, of_weight, of_bias = self._cross_entropy(weight, bias)
            loss += penalty / 2 * weight.double().square().sum() + _LOSS_FLOOR
            gradient = torch.cat([of_weight + penalty * weight, of_bias[:, None]], dim=1)
            # The logarithm has the same minimiser, and makes the tolerance a relative one.
            move.grad = (gradient if mixes is None else mixes.T @ gradient) * stretch / loss
            return loss.log()

        optimizer.step(objective)
        self._weight, self._bias = head()
        weight = self._weight @ self._basis.T
        return LinearHead(weight, self._bias - weight @ self._mean)

    def _curvatures(self) -> tuple[Tensor, Tensor | None]:
        """The eigenvalues and vectors of the loss's mean Hessian in the logits, on a sample.

        For very many classes, its diagonal and None.
        """
        places = self._places[:: math.ceil(len(self._places) / _CURVATURE_ROWS)]
        values = self._rotated[places.to(self._rotated.device)].to(self._device)
        logits = F.linear(values, self._weight, self._bias).log_softmax(dim=1)
        shares, mixes = logits.clamp_(min=_LOWEST_LOGIT).exp_(), None
        if len(self._bias) > _MOST_COUPLED_CLASSES:
            curvatures = (shares * (1 - shares)).mean(dim=0)
        else:
            hessian = shares.mean(dim=0).diag() - shares.T @ shares / len(shares)
            curvatures, mixes = torch.linalg.eigh(hessian)
        curvatures = curvatures.clamp(min=0)
        return curvatures + _CURVATURE_FLOOR * curvatures.mean() + _LOSS_FLOOR / len(
            curvatures
        ), mixes

    def _entries(self) -> Iterator[tuple[Tensor, Tensor]]:
        rotated, everything = self._rotated, len(self._places) == len(self._rotated)
        if everything:
            yield from zip(rotated.split(self._chunk), self._labels.split(self._chunk), strict=True)
            return
        buffer = rotated.new_empty(min(self._chunk, len(self._places)), rotated.shape[1])
        for places in self._places.to(rotated.device).split(self._chunk):
            values = torch.index_select(rotated, 0, places, out=buffer[: len(places)])
            yield values, self._labels[places]

    def _cross_entropy(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean loss and its gradients, in chunks so that N x C logits are never held."""
        loss = weight.new_zeros((), dtype=torch.float64)
        weight_gradient, bias_gradient = torch.zeros_like(weight), torch.zeros_like(bias)
        for values, labels in self._entries():
            values, own = values.to(self._device), labels[None]
            logits = torch.addmm(bias[:, None], weight, values.T)
            shortfall = logits.sub_(logits.amax(dim=0)).gather(0, own).double()
            odds = logits.clamp_(min=_LOWEST_LOGIT).exp_().scatter_(0, own, 0)
            # The rivals are summed apart, or near-certain predictions lose their loss to rounding.
            rivals = odds.sum(dim=0, keepdim=True)
            total = rivals + shortfall.exp()
            loss += (total.log() - shortfall).sum()
            residual = odds.scatter_(0, own, -rivals).mul_(total.reciprocal().float())
            weight_gradient.addmm_(residual, values)
            bias_gradient += residual.sum(dim=1)
        count = len(self._places)
        return loss / count, weight_gradient / count, bias_gradient / count
