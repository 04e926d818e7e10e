import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from crl_lightning.errors import UserError
from crl_lightning.losses import nt_xent


def double_loop(embeddings, temperature):
    rows = [row / row.norm() for row in embeddings.flatten(0, 1)]
    total = 0.0
    for i, anchor in enumerate(rows):
        twin = rows[(i + len(rows) // 2) % len(rows)]
        others = sum(math.exp(anchor @ row / temperature) for j, row in enumerate(rows) if j != i)
        total -= math.log(math.exp(anchor @ twin / temperature) / others)
    return total / len(rows)


@given(st.integers(1, 6), st.integers(2, 5), st.floats(0.05, 2), st.integers(0, 999))
def test_equals_a_double_loop(count, width, temperature, seed):
    torch.manual_seed(seed)
    embeddings = 3 * torch.randn(2, count, width, dtype=torch.float64)
    expected = double_loop(embeddings, temperature)
    assert float(nt_xent(embeddings, temperature)) == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("temperature", [0.01, 0.1, 1.0])
def test_is_computed_in_fp32_under_autocast(dtype, temperature):
    torch.manual_seed(0)
    embeddings = torch.randn(2, 32, 16).to(dtype).requires_grad_()
    exact = embeddings.detach().double().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        loss = nt_xent(embeddings, temperature)
    expected = nt_xent(exact, temperature)
    (loss + expected).backward()
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert (embeddings.grad - exact.grad).norm() < 0.01 * exact.grad.norm()


def test_zero_vectors_give_the_chance_loss_and_finite_gradients():
    embeddings = torch.zeros(2, 4, 3, requires_grad=True)
    loss = nt_xent(embeddings, 0.1)
    loss.backward()
    assert loss.item() == pytest.approx(math.log(7))
    assert embeddings.grad.isfinite().all()


def test_three_views_are_refused():
    with pytest.raises(UserError, match="two views"):
        nt_xent(torch.randn(3, 4, 5), 0.5)
