"""Synchronised BatchNorm on real processes, against torch's own layer on the joined batch."""

import copy

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

from crl_lightning import distributed
from crl_lightning.networks.batchnorm import synchronize_batch_norms
from tests.support import on_ranks

SHARES = [1, 5, 3]
CASES = {
    "maps": (lambda: nn.BatchNorm2d(4), (4, 3, 3), 0),
    "vectors, with no weights": (lambda: nn.BatchNorm1d(4, affine=False), (4,), 0),
    "a cumulative average": (lambda: nn.BatchNorm1d(4, momentum=None), (4, 5), 0),
    "no running statistics": (
        lambda: nn.BatchNorm3d(4, track_running_stats=False),
        (4, 2, 2, 2),
        0,
    ),
    "timm's, with its activation": (lambda: BatchNormAct2d(4, act_layer=nn.SiLU), (4, 3, 3), 0),
    "a large mean": (lambda: nn.BatchNorm2d(4), (4, 3, 3), 300),
}


def outcome(layer, inputs, slopes, total=lambda tensor: tensor):
    for _ in range(2):
        layer.zero_grad()
        outputs = layer(given := inputs.clone().requires_grad_())
        outputs.backward(slopes)
    weights = [total(weight.grad) for weight in layer.parameters()]
    return [outputs.detach(), given.grad], [*weights, *layer.buffers()]


def both_outcomes():
    found = {}
    for name, (make, shape, mean) in CASES.items():
        torch.manual_seed(0)
        plain, (inputs, slopes) = make(), torch.randn(2, sum(SHARES), *shape)
        for weight in plain.parameters():
            nn.init.normal_(weight)
        layers = {"eager": copy.deepcopy(plain), "compiled": copy.deepcopy(plain)}
        rows, rest = outcome(plain.double(), (inputs + mean).double(), slopes.double())
        own = [each.split(SHARES)[distributed.rank()] for each in (inputs + mean, slopes, *rows)]
        torch.compiler.reset()
        layers["compiled"].compile(backend="aot_eager", fullgraph=True)
        for mode, layer in layers.items():
            synchronize_batch_norms(layer)
            found[name, mode] = (
                outcome(layer, *own[:2], distributed.sum_over_ranks),
                (own[2:], rest),
            )
    return found


@pytest.fixture(scope="module")
def outcomes():
    return on_ranks(both_outcomes, len(SHARES))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize("name", CASES)
def test_uneven_shares_give_the_outputs_gradients_and_statistics_of_the_whole(outcomes, name, mode):
    slack = 1e-3 if CASES[name][2] else 1e-5  # float32 holds 300 to within 3e-5
    for found, expected in (each[name, mode] for each in outcomes):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=slack, check_dtype=False)


def test_a_layer_with_a_forward_of_its_own_keeps_it(caplog):
    class Doubled(nn.BatchNorm1d):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    assert synchronize_batch_norms(layer := Doubled(2)) == {}
    assert type(layer) is Doubled
    assert "Doubled has a forward method of its own" in caplog.text
