"""Multinomial logistic regression on fixed features, solved to convergence."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from crl_lightning.evaluation.features import Features

DEFAULT_PENALTY = 1e-2
PENALTIES = tuple(10 ** (-step / 2) for step in range(15))  # 1 down to 1e-7
GRADIENT_TOLERANCE = 1e-5
ROUGH_TOLERANCE = 1e-3  # enough to rank penalties, and for curves
_MAX_ITERATIONS = 2000
_CURVATURE = 0.05  # a typical second derivative of the loss in one logit
_LOSS_FLOOR = 1e-3
_CHUNK_ELEMENTS = 2**24


class LinearHead(NamedTuple):
    """logits = features @ weight.T + bias, on the features as the encoder gives them."""

    weight: Tensor
    bias: Tensor

    def logits(self, values: Tensor) -> Tensor:
        """[N, D] -> [N, C]."""
        return F.linear(values, self.weight, self.bias)


class LogisticRegression:
    """Minimises mean cross-entropy + penalty / 2 * |W|^2, with W on standardised features.

    L-BFGS runs in the features' eigenbasis, scaled to even out the curvature. That changes the
    number of iterations, not the solution. Each `solve` starts from the last one's answer.
    """

    def __init__(self, train: Features, classes: int) -> None:
        values = train.values
        self._labels = train.labels
        self._chunk = max(1, _CHUNK_ELEMENTS // max(classes, values.shape[1]))
        spread, self._mean = torch.std_mean(values, dim=0, correction=0)
        # A feature that varies by rounding alone must not be blown up into noise.
        scale = (1 / spread).where(spread > 1e-6 * self._mean.abs() + 1e-20, 0.0)
        self._rotated = (values - self._mean).mul_(scale)
        covariance = sum((part.T @ part).double() for part in self._rotated.split(self._chunk))
        variances, basis = (part.float() for part in torch.linalg.eigh(covariance / len(values)))
        for part in self._rotated.split(self._chunk):
            part.copy_(part @ basis)
        self._variances, self._basis = variances.clamp(min=0), scale[:, None] * basis
        self._weight, self._bias = values.new_zeros(classes, len(basis)), values.new_zeros(classes)

    def solve(self, penalty: float, tolerance: float = GRADIENT_TOLERANCE) -> LinearHead:
        """The minimiser for this penalty."""
        stretch = (_CURVATURE * self._variances + penalty).rsqrt()
        scaled, bias = self._weight / stretch, self._bias.clone()
        optimizer = torch.optim.LBFGS(
            [scaled, bias],
            max_iter=_MAX_ITERATIONS,
            tolerance_grad=tolerance,
            history_size=10,
            line_search_fn="strong_wolfe",
        )

        def objective() -> Tensor:
            weight = scaled * stretch
            loss, weight_gradient, bias_gradient = self._cross_entropy(weight, bias)
            loss += penalty / 2 * weight.double().square().sum() + _LOSS_FLOOR
            # The logarithm has the same minimiser, and makes the tolerance a relative one.
            scaled.grad = (weight_gradient + penalty * weight) * stretch / loss
            bias.grad = bias_gradient / loss
            return loss.log()

        optimizer.step(objective)
        self._weight, self._bias = scaled * stretch, bias.detach()
        weight = self._weight @ self._basis.T
        return LinearHead(weight, self._bias - weight @ self._mean)

    def _cross_entropy(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean loss and its gradients, in chunks so that N x C logits are never held."""
        loss = weight.new_zeros((), dtype=torch.float64)
        weight_gradient, bias_gradient = torch.zeros_like(weight), torch.zeros_like(bias)
        for values, labels in zip(
            self._rotated.split(self._chunk), self._labels.split(self._chunk), strict=True
        ):
            # Near-certain predictions lose their whole loss to rounding in float32.
            log_probabilities = F.linear(values, weight, bias).log_softmax(1, torch.float64)
            loss -= log_probabilities.gather(1, labels[:, None]).sum()
            residual = log_probabilities.exp_()
            residual[torch.arange(len(labels), device=labels.device), labels] -= 1
            weight_gradient.addmm_(residual.T.float(), values)
            bias_gradient += residual.sum(dim=0)
        count = len(self._labels)
        return loss / count, weight_gradient / count, bias_gradient / count


def choose_penalty(train: Features, monitor: Features, classes: int) -> float:
    """The penalty of least cross-entropy on `monitor`, which is steadier there than accuracy."""
    if not len(monitor.labels) or not len(train.labels):
        return DEFAULT_PENALTY
    problem = LogisticRegression(train, classes)
    best_loss, best = math.inf, DEFAULT_PENALTY
    for penalty in PENALTIES:
        logits = problem.solve(penalty, ROUGH_TOLERANCE).logits(monitor.values)
        loss = float(F.cross_entropy(logits, monitor.labels))
        if loss > best_loss:
            break
        best_loss, best = loss, penalty
    return best
