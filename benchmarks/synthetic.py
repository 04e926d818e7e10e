"""Garg and Liang's (2020) synthetic regression, with this package's linear autoencoder.

A point has 100 coordinates in a hidden basis, of which 30 vary much. The target is a weighted sum
of the squares of those 30. Every way fits the same model, a weighted sum of 30 linear features and
their squares, with the optimiser of the recipe linear_autoencoder. All inputs are centred by the
unlabelled mean.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crl_lightning.methods import Autoencoder
from crl_lightning.networks import build_encoder
from crl_lightning.optim import warmup_cosine

DIMENSIONS, STRONG, SIDE = 100, 30, 6  # a point is padded with zeros to an "image" of 3 x 6 x 6
LABELS, UNLABELED, TESTED = (125, 250, 500, 1000, 2000), 10_000, 2000
STEPS, BATCH, RATE = 3000, 256, 0.03


def draw(count: int) -> tuple[Tensor, Tensor]:
    """Points of a new task, and their targets at unit variance."""
    basis, means = torch.randn(DIMENSIONS, DIMENSIONS).svd().U, torch.randint(21, [DIMENSIONS])
    spreads = torch.cat([1 + 9 * torch.rand(STRONG), 0.1 * torch.rand(DIMENSIONS - STRONG)])
    hidden = means + spreads * torch.randn(count, DIMENSIONS)
    targets = hidden[:, :STRONG].square() @ F.normalize(torch.rand(STRONG), dim=0)
    targets += 0.01 * torch.randn(count)
    points = F.pad(hidden @ basis, (0, 3 * SIDE**2 - DIMENSIONS)).view(count, 3, SIDE, SIDE)
    return points, (targets - targets.mean()) / targets.std()


class Model(nn.Module):
    def __init__(self, unlabeled: Tensor) -> None:
        super().__init__()
        encoder = build_encoder("linear", SIDE, args={"width": STRONG})
        self.method = Autoencoder(encoder, code_dim=None, decoder="linear")
        self.method.adapt(unlabeled)
        self.head = nn.Linear(2 * STRONG, 1)
        nn.init.ones_(self.head.weight[:, :STRONG])  # a square of the wrong sign would stay useless

    def forward(self, points: Tensor) -> Tensor:
        # The factors put the features and every weight near 1, so that one rate suits them all.
        code = DIMENSIONS**0.5 * self.method.code(self.method.encoder(points))
        return self.head(torch.cat([code.square() / STRONG, code], dim=1))[:, 0]


def fitted(
    start: Model,
    steps: int,
    labeled: Sequence[Tensor] | None = None,
    unlabeled: Tensor | None = None,
) -> Model:
    """A copy that is trained on the sum of the losses that the given data allow."""
    model = copy.deepcopy(start)
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
    schedule = warmup_cosine(optimizer, steps, 0.1)
    for _ in range(steps):
        losses = []
        if labeled is not None:
            rows = torch.randint(len(labeled[0]), [BATCH])
            losses += [F.mse_loss(model(labeled[0][rows]), labeled[1][rows])]
        if unlabeled is not None:
            losses += [model.method.compute_loss(unlabeled[torch.randint(UNLABELED, [1, BATCH])])]
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()
        schedule.step()
    return model


def compare(seeds: int, names: Sequence[str]) -> dict[str, dict[int, dict[str, list[float]]]]:
    """The test errors by autoencoder, by number of labels and by way.

    Fine-tuning starts from the probe, so the ways that have no probe take twice the steps.
    """
    results = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for seed in range(1, seeds + 1):  # the model's form was chosen on other seeds
        torch.manual_seed(seed)
        sizes = [UNLABELED, max(LABELS), TESTED]
        points, targets = (part.split(sizes) for part in draw(sum(sizes)))
        fresh = Model(unlabeled := points[0])
        labels = {count: (points[1][:count], targets[1][:count]) for count in LABELS}
        alone = {count: fitted(fresh, 2 * STEPS, labeled) for count, labeled in labels.items()}
        for kind in ("plain", "ordered"):
            fresh.method.ordered = kind == "ordered"
            frozen = fitted(fresh, 4 * STEPS, unlabeled=unlabeled)
            frozen.method.requires_grad_(False)
            for count, labeled in labels.items():
                probe = fitted(frozen, STEPS, labeled).requires_grad_(True)
                tuned = fitted(probe, STEPS, labeled)
                models = alone[count], probe, tuned, fitted(fresh, 2 * STEPS, labeled, unlabeled)
                for name, model in zip(names, models, strict=True):
                    error = F.mse_loss(model(points[2]), targets[2]).item()
                    results[kind][count][name].append(error)
    return results
