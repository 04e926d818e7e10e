"""Cases at the edges of the theory, against references that are computed here by plain loops."""

import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from crl_lightning.theory import all_bounds, betting_upper, collisions, kl_upper, view_bounds
from tests.theory import reference
from tests.theory.reference import BruteForce, sample


class Case(NamedTuple):
    embeddings: object
    labels: object
    temperature: float = 1.0
    k: int = 1
    loss: str = "logistic"
    rho: list | None = None
    positives: object = None


def tensor(values):
    return torch.as_tensor(values, dtype=torch.float64)


PAIRS = [0, 0, 1, 1]
BALANCED, UNEVEN = sample([3, 3, 3], seed=0, noise=0.4), sample([4, 3, 2], seed=1, noise=1.5)
UNIT = F.normalize(BALANCED[0])
CASES = {
    "collapsed": Case([[1, 0]] * 4, PAIRS),
    "each class a point": Case([[1, 0], [1, 0], [0, 1], [0, 1]], PAIRS, 0.5),
    "separable, but not by means": Case([[1, 5], [1, 1], [-1, 5], [-1, 9]], PAIRS, loss="hinge"),
    "right by means, widely spread": Case(
        [[1, 3], [1, -3], [-1, 3], [-1, -3]], PAIRS, loss="hinge"
    ),
    "three balanced classes": Case(UNIT, BALANCED[1], 0.5, k=2),
    "uneven, overlapping classes": Case(*UNEVEN, 2.0, k=3),
    "declared weights": Case(*UNEVEN, k=2, loss="hinge", rho=[1, 3, 6]),
    "views that are copies": Case(torch.eye(4), PAIRS, 0.2, positives=torch.eye(4)),
    "views at a low temperature": Case(
        UNIT, BALANCED[1], 0.1, k=3, positives=F.normalize(UNIT + 0.2 * UNEVEN[0])
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["loo", "plugin"])
@pytest.mark.parametrize("name", CASES)
def test_every_value_of_every_case(name, mode):
    case = CASES[name]
    embeddings, rest = tensor(case.embeddings), (torch.as_tensor(case.labels), case.temperature)
    options = {"loss": case.loss, "mode": mode, "rho": case.rho}
    brute = BruteForce(embeddings, *rest, **options)
    result = all_bounds(embeddings, *rest, k=case.k, **options)
    expected = brute.latent(case.k) | brute.over_all_classes(case.k)
    if case.positives is not None:
        result |= view_bounds(embeddings, tensor(case.positives), *rest, k=case.k, **options)
        expected |= brute.views(tensor(case.positives), case.k, both_views=False)
        loss = expected["L_aug_k"] + expected["Delta"]
        expected["CE_bound_aug"] = reference.cross_entropy_bound(loss, brute.rho.values(), case.k)
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("rho", [[0.1] * 10, [0.5, 0.5], [0.7, 0.2, 0.1], [0.98, 0.01, 0.01]])
@pytest.mark.parametrize(("k", "views"), [(1, 1), (4, 1), (255, 2)])
def test_the_constants(rho, k, views):
    expected = reference.constants(rho, k, views)
    assert collisions(rho, k, views)._asdict() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("terms", "weights", "n_eff", "delta"),
    [
        ([0.0, 0.3, 0.1, 0.6], [0.4, 0.3, 0.2, 0.1], 2.5, 0.05),
        ([0.0] * 5, [0.2] * 5, 5, 0.1),
        ([0.2, 0.21, 0.19], [1 / 3] * 3, 1000, 0.01),
        ([0.0, 1.0], [0.9, 0.1], 200, 0.05),
    ],
)
def test_the_certificates_arithmetic(terms, weights, n_eff, delta):
    mean = sum(w * x for w, x in zip(weights, terms, strict=True))
    bets = [2.0**-i for i in range(1, 11)] + [1 - 2.0**-i for i in range(2, 8)]

    def divergence(t):
        return sum(p * math.log(p / q) for p, q in ((mean, t), (1 - mean, 1 - t)) if p)

    def log_wealth(bet, t):
        growths = (math.log(1 - bet + bet * (1 - x) / (1 - t)) for x in terms)
        return n_eff * sum(w * growth for w, growth in zip(weights, growths, strict=True))

    def mixture(t):
        return sum(math.exp(min(700, log_wealth(bet, t))) for bet in bets) / len(bets)

    by_divergence = reference.crossing(lambda t: n_eff * divergence(t) + math.log(delta), mean)
    by_betting = reference.crossing(lambda t: mixture(t) - 1 / delta, mean)
    arguments = tensor(terms), tensor(weights), n_eff, delta
    assert kl_upper(*arguments) == pytest.approx(by_divergence, abs=1e-9)
    assert betting_upper(*arguments) == pytest.approx(by_betting, abs=1e-9)
