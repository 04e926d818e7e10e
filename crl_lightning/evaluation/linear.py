"""Multinomial logistic regression on fixed features, solved to convergence."""

import copy
import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from crl_lightning.data.decoding.on_disk import allocate
from crl_lightning.devices import float64_device
from crl_lightning.evaluation.features import Features
from crl_lightning.evaluation.lbfgs import minimize

GRADIENT_TOLERANCE = 1e-5
ROUGH_TOLERANCE = 1e-3  # enough to compare L2 strengths, and for curves
_CURVATURE_ROWS, _MOST_COUPLED_CLASSES = 4096, 1000
_CURVATURE_FLOOR = 0.05  # as a share of the mean, since an unlikely class may become likely
_LOSS_FLOOR = 1e-3
_LOWEST_LOGIT = -40  # further down, probabilities are denormal, and slow a CPU to a crawl
# Up to this many products, one CPU is faster than launching GPU kernels or syncing the ranks.
_SMALL_PROBLEM = 2**24
_CHUNK_ELEMENTS = {"cpu": 2**20, "cuda": 2**26}  # a CPU's chunk stays in its cache


class LinearHead(NamedTuple):
    """A linear classifier of unstandardised features: logits = features @ weight.T + bias."""

    weight: Tensor
    bias: Tensor

    def logits(self, values: Tensor) -> Tensor:
        """Return the logits [N, C] of features [N, D]."""
        return F.linear(values, self.weight, self.bias)

    def to(self, device: torch.device) -> LinearHead:
        """Return the same head on `device`."""
        return LinearHead(self.weight.to(device), self.bias.to(device))

    def over(self, features: Features) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the logits and labels of this rank's `features` in chunks, on the head's device."""
        device = self.weight.device
        for part in features.chunks(chunk_rows(device, *self.weight.shape), device):
            yield self.logits(part.values), part.labels


def chunk_rows(device: torch.device, *widths: int) -> int:
    """Return how many rows of these widths to process at once."""
    return max(256, _CHUNK_ELEMENTS.get(device.type, _CHUNK_ELEMENTS["cuda"]) // max(widths))


class _Subset(NamedTuple):
    """The `size` entries to fit, and a sample of them. The tensors cover this rank's entries."""

    size: int
    own: Tensor
    labels: Tensor
    sample_size: int
    sample: Tensor


class LogisticRegression:
    """Minimises mean cross-entropy + penalty / 2 * |W|^2, with W on standardised features.

    L-BFGS runs in the eigenbases of the features and of the classes, scaled to even out the
    curvature. That changes the number of iterations, not the solution. Each `solve` starts from
    the last one's answer. If the ranks share the features, each works on its own share
    unless they are few.
    """

    def __init__(self, train: Features, classes: int, device: torch.device | None = None) -> None:
        count, width = len(train.rows), train.values.shape[1]
        self._asked = device or train.values.device
        device = float64_device(self._asked)
        if count * width * classes <= _SMALL_PROBLEM:
            train, device = train.whole(), torch.device("cpu")
        self._chunk, self._device, self._train = chunk_rows(device, classes, width), device, train

        def chunks() -> Iterator[Tensor]:
            return (part.to(device) for part in train.values.split(self._chunk))

        def mean(sums: Iterable[Tensor]) -> Tensor:
            return train.total(functools.reduce(torch.add, sums)) / count

        self._mean = mean(part.double().sum(0) for part in chunks()).float()
        spread = mean((part - self._mean).double().square().sum(0) for part in chunks()).sqrt()
        # A feature that varies by rounding alone must not be blown up into noise.
        scale = (1 / spread).where(spread > 1e-6 * self._mean.abs() + 1e-20, 0.0).float()
        standard = ((part - self._mean).mul_(scale) for part in chunks())
        covariance = mean((part.T @ part).double() for part in standard)
        variances, basis = (train.agreed(part.float()) for part in torch.linalg.eigh(covariance))
        self._variances, self._basis = variances.clamp(min=0), scale[:, None] * basis
        self._rotated = allocate(len(train.values), width, device)
        for room, part in zip(self._rotated.split(self._chunk), chunks(), strict=True):
            room.copy_((part - self._mean) @ self._basis)
        self._labels = train.own.labels.to(device)
        self._subset = self._subset_of(torch.arange(count))
        self._weight, self._bias = basis.new_zeros(classes, width), basis.new_zeros(classes)

    def on(self, places: Tensor) -> Self:
        """Return this problem on a subset, with the same standardisation and starting point."""
        part = copy.copy(self)
        part._subset = self._subset_of(places.sort().values)
        return part

    def _subset_of(self, places: Tensor) -> _Subset:
        sample = places[:: math.ceil(len(places) / _CURVATURE_ROWS)]
        own, sampled = (self._train.own_places(each) for each in (places, sample))
        labels, device = self._labels[own.to(self._device)], self._rotated.device
        return _Subset(len(places), own.to(device), labels, len(sample), sampled.to(device))

    def solve(self, penalty: float, tolerance: float = GRADIENT_TOLERANCE) -> LinearHead:
        """Return the best head at this strength of L2 regularisation."""
        curvatures, mixes = self._curvatures()
        of_weight = curvatures[:, None] * self._variances + penalty
        stretch = torch.cat([of_weight, curvatures[:, None]], dim=1).rsqrt()
        start, agreed = torch.cat([self._weight, self._bias[:, None]], dim=1), self._train.agreed

        def head(move: Tensor) -> tuple[Tensor, Tensor]:
            move = move.view_as(start) * stretch
            both = agreed(start + (move if mixes is None else mixes @ move))
            return both[:, :-1], both[:, -1]

        def objective(move: Tensor) -> tuple[Tensor, Tensor]:
            weight, bias = head(move)
            loss, gradient = self._cross_entropy(weight, bias)
            loss += penalty / 2 * weight.double().square().sum() + _LOSS_FLOOR
            gradient[:, :-1] += penalty * weight
            return loss, ((gradient if mixes is None else mixes.T @ gradient) * stretch).flatten()

        best_move = minimize(objective, start.new_zeros(start.numel()), tolerance, agreed)
        self._weight, self._bias = head(best_move)
        weight = self._weight @ self._basis.T
        return LinearHead(weight, self._bias - weight @ self._mean).to(self._asked)

    def _curvatures(self) -> tuple[Tensor, Tensor | None]:
        """Return the eigenvalues and eigenvectors of the mean Hessian in the logits, on a sample.

        With very many classes, return the Hessian's diagonal and None.
        """
        count, values = self._subset.sample_size, self._rotated[self._subset.sample]
        logits = F.linear(values.to(self._device), self._weight, self._bias).log_softmax(dim=1)
        shares, mixes = logits.clamp_(min=_LOWEST_LOGIT).exp_(), None
        if len(self._bias) > _MOST_COUPLED_CLASSES:
            curvatures = self._train.total((shares * (1 - shares)).sum(dim=0)) / count
        else:
            hessian = self._train.total(shares.sum(dim=0).diag() - shares.T @ shares) / count
            curvatures, mixes = torch.linalg.eigh(hessian)
        curvatures = curvatures.clamp(min=0)
        raised = curvatures + _CURVATURE_FLOOR * curvatures.mean() + _LOSS_FLOOR / len(curvatures)
        return raised, mixes

    def _entries(self) -> Iterator[tuple[Tensor, Tensor]]:
        rotated, own, size = self._rotated, self._subset.own, self._chunk
        labels = self._subset.labels.split(size)
        if len(own) == len(rotated):
            yield from zip(rotated.split(size), labels, strict=True)
            return
        buffer = rotated.new_empty(min(size, len(own)), rotated.shape[1])
        for places, part in zip(own.split(size), labels, strict=True):
            yield torch.index_select(rotated, 0, places, out=buffer[: len(places)]), part

    def _cross_entropy(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean loss and its gradient [C, D + 1], without holding all N x C logits."""
        loss = weight.new_zeros((), dtype=torch.float64)
        weight_gradient, bias_gradient = torch.zeros_like(weight), torch.zeros_like(bias)
        for values, labels in self._entries():
            values, own = values.to(self._device), labels[None]
            logits = torch.addmm(bias[:, None], weight, values.T)
            shortfall = logits.sub_(logits.amax(dim=0)).gather(0, own).double()
            odds = logits.clamp_(min=_LOWEST_LOGIT).exp_().scatter_(0, own, 0)
            # The other classes are summed apart, or rounding would erase a very small loss.
            rivals = odds.sum(dim=0, keepdim=True)
            total = rivals + shortfall.exp()
            loss += (total.log() - shortfall).sum()
            residual = odds.scatter_(0, own, -rivals).mul_(total.reciprocal().float())
            weight_gradient.addmm_(residual, values)
            bias_gradient += residual.sum(dim=1)
        gradient = torch.cat([weight_gradient, bias_gradient[:, None]], dim=1)
        train, count = self._train, self._subset.size
        return train.total(loss) / count, train.total(gradient) / count
