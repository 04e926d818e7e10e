import math

import pytest
import torch
from torch import nn

from crl_lightning.methods import SimCLR
from crl_lightning.networks import build_encoder
from crl_lightning.optim import LARS, OptimizerConfig, build_optimizer, warmup_cosine


def lars_steps(weight, gradient, steps=1, **options):
    parameter = nn.Parameter(torch.tensor([weight], dtype=torch.float64))
    optimizer = LARS([parameter], lr=2.0, trust=0.1, **options)
    for _ in range(steps):
        parameter.grad = torch.tensor([gradient], dtype=torch.float64)
        optimizer.step()
    return parameter[0].tolist()


def test_lars_matches_hand_calculations():
    # u = (4.5, 6) + 0.5 (3, 4) = (6, 8); the step is 2 * 0.1 * 5 / 10 * u.
    assert lars_steps([3, 4], [4.5, 6], weight_decay=0.5) == pytest.approx([2.4, 3.2])
    # Without decay it still adapts: 0.5 along (0, 1), then 0.9 * 0.5 + 0.1 * |(3, 3)|.
    second = 0.45 + 0.1 * math.hypot(3, 3)
    assert lars_steps([3, 4], [0, 7], steps=2) == pytest.approx([3, 3 - 2 * second])


def test_lars_moves_zero_weights_and_survives_zero_gradients():
    assert lars_steps([0, 0], [1, 2]) == pytest.approx([-2, -4])
    assert lars_steps([3, 4], [0, 0]) == [3, 4]


@pytest.mark.parametrize("name", ["lars", "sgd", "adamw"])
def test_each_parameter_is_in_one_group_and_only_matrices_decay(name):
    model = SimCLR(build_encoder("small_cnn", 16))
    optimizer = build_optimizer(model, OptimizerConfig(name, weight_decay=0.1, momentum=0.8), 256)
    grouped = [id(p) for group in optimizer.param_groups for p in group["params"]]
    assert sorted(grouped) == sorted(map(id, model.parameters()))
    assert optimizer.defaults.get("momentum") == 0.8 or optimizer.defaults["betas"][0] == 0.8
    before = [p.detach().clone() for p in model.parameters()]
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for old, new in zip(before, model.parameters(), strict=True):
        assert torch.equal(old, new) == (new.ndim == 1)


def test_lars_gives_biases_a_plain_step():
    layer = nn.Linear(2, 2)
    optimizer = build_optimizer(layer, OptimizerConfig("lars", lr=0.5), 256)
    expected = layer.bias.detach() - 0.5
    layer.bias.grad = torch.ones(2)
    optimizer.step()
    torch.testing.assert_close(layer.bias.detach(), expected)


@pytest.mark.parametrize(
    ("name", "scaling", "rate"),
    [("lars", None, 4), ("sgd", None, 4), ("adamw", None, 2), ("sgd", "none", 1)],
)
def test_the_rate_follows_the_global_batch(name, scaling, rate):
    optimizer = build_optimizer(nn.Linear(2, 2), OptimizerConfig(name, 1.0, scaling), 1024)
    assert [group["lr"] for group in optimizer.param_groups] == [rate, rate]


def test_the_schedule_warms_up_and_then_follows_a_cosine():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
    schedule, rates = warmup_cosine(optimizer, 6, warmup=1 / 3), []
    for _ in range(7):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    assert rates == pytest.approx([0.5, 1, 1, 0.853553, 0.5, 0.146447, 0], abs=1e-6)
