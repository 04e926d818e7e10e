import math

import pytest
import torch
from torch import nn

from crl_lightning.methods import SimCLR
from crl_lightning.networks import build_encoder
from crl_lightning.optim import (
    LARS,
    OptimizerConfig,
    build_optimizer,
    hidden_weights,
    warmup_cosine,
)
from crl_lightning.optim.muon import orthogonalize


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


@pytest.mark.parametrize("name", ["lars", "sgd", "adamw", "muon"])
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


def test_clipped_lars_takes_the_smaller_of_the_two_rates():
    # The layer's own rate is 0.1 * 5 / |u|, and the global one is 2.
    assert lars_steps([3, 4], [0, 10], clip_trust=True) == pytest.approx([3, 4 - 0.05 * 10])
    assert lars_steps([3, 4], [0, 0.01], clip_trust=True) == pytest.approx([3, 4 - 2 * 0.01])


@pytest.mark.parametrize("shape", [(3, 8, 40), (2, 40, 8), (1, 1, 5)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    middle = left.mT @ orthogonalize(1e3 * matrices) @ right.mT
    values = middle.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(middle, values.diag_embed())
    assert 0.65 < values.min() <= values.max() < 1.2
    assert not orthogonalize(torch.zeros(shape)).any()


def test_muon_follows_torchs_muon_on_flattened_filters_and_its_adamw_elsewhere():
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(6, 6, 3), nn.Conv2d(6, 6, 3), nn.Conv2d(6, 6, 3, groups=6)]
    model = nn.Sequential(*convolutions, nn.Linear(6, 24), nn.Embedding(5, 4))
    model.to(memory_format=torch.channels_last)
    hidden, config = hidden_weights(model), OptimizerConfig("muon", 0.05, weight_decay=0.3)
    assert hidden == {model[index].weight for index in (0, 1, 3)}
    first = {p: p.detach().clone() for p in model.parameters()}
    twins = {p: nn.Parameter(p.detach().reshape(len(p), -1).clone()) for p in first}
    others = [
        {"params": [twin], "weight_decay": 0.3 * (p.ndim > 1)}
        for p, twin in twins.items()
        if p not in hidden
    ]
    references = [
        torch.optim.Muon([twins[p] for p in hidden], 0.05, weight_decay=0.3, momentum=0.9),
        torch.optim.AdamW(others, 0.0015),
    ]
    saved = None
    for _ in range(3):  # each step after a resume
        optimizer = build_optimizer(model, config, 256, hidden=hidden)
        optimizer.load_state_dict(saved or optimizer.state_dict())
        for parameter, twin in twins.items():
            parameter.grad = torch.randn_like(parameter)
            twin.grad = parameter.grad.reshape(twin.shape).clone()
        for each in (optimizer, *references):
            each.step()
        saved = optimizer.state_dict()
    for parameter, twin in twins.items():
        error = (parameter - twin.view(parameter.shape)).norm() / (
            parameter - first[parameter]
        ).norm()
        assert error < (0.03 if parameter in hidden else 1e-3)  # torch's orthogonalises in bf16


@pytest.mark.parametrize("name", ["adamw", "muon", "sgd", "lars"])
def test_a_step_that_overflows_in_fp16_changes_nothing(name):
    def train(overflows, scaler):
        torch.manual_seed(0)
        model = nn.Linear(3, 4)
        optimizer = build_optimizer(model, OptimizerConfig(name), 256, hidden={model.weight})
        for overflow in overflows:
            optimizer.zero_grad()
            loss = model(torch.eye(3)).square().sum() * (torch.inf if overflow else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.state_dict()

    expected = train([False] * 3, torch.GradScaler(enabled=False))
    found = train([True, False, True, False, False], torch.GradScaler("cpu"))
    torch.testing.assert_close(found, expected)


def test_adamw_stays_fused_after_loading_the_state_of_an_earlier_fp16_run():
    model = nn.Linear(3, 4)
    optimizer = build_optimizer(model, OptimizerConfig(), 256)
    earlier = torch.optim.AdamW([{"params": each["params"]} for each in optimizer.param_groups])
    model(torch.eye(3)).sum().backward()
    earlier.step()
    optimizer.load_state_dict(earlier.state_dict())
    optimizer.grad_scale, optimizer.found_inf = None, torch.tensor(0.0)
    optimizer.step()
    assert [float(state["step"]) for state in optimizer.state.values()] == [2, 2]
