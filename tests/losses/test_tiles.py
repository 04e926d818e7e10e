from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from crl_lightning.losses import latent_class_loss, nt_xent, tiles

LOSSES = {
    "nt_xent": nt_xent,
    "logistic": lambda z, t: latent_class_loss(z[0], z[1:], temperature=t),
    "hinge": lambda z, t: latent_class_loss(z[0], z[1:], temperature=t, loss="hinge"),
}


def rows_of(count):
    return mock.patch.multiple(tiles, TILE_SCORES={"cpu": 0, "cuda": 0}, _FEWEST_ROWS=count)


@pytest.mark.parametrize("name", LOSSES)
@given(count=st.integers(2, 9), rows=st.integers(1, 5), seed=st.integers(0, 999))
def test_tiles_give_the_loss_and_the_gradients_of_the_whole(name, count, rows, seed):
    torch.manual_seed(seed)
    inputs = torch.randn(2, count, 3).double().requires_grad_(), torch.tensor(0.3).requires_grad_()

    def results():
        loss = LOSSES[name](*inputs)
        return loss, *torch.autograd.grad(3 * loss, inputs)

    whole = results()
    with rows_of(rows):
        torch.testing.assert_close(results(), whole)
        with torch.no_grad():
            torch.testing.assert_close(LOSSES[name](*inputs), whole[0])


@pytest.mark.parametrize("rows", [2, 100])
@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_matches_finite_differences(name, rows):
    torch.manual_seed(0)
    with rows_of(rows):
        embeddings = torch.randn(2, 5, 3).double().requires_grad_()
        assert torch.autograd.gradcheck(lambda z: LOSSES[name](z, 0.5), embeddings)


@pytest.mark.parametrize("name", LOSSES)
def test_no_tensor_holds_every_score(name):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    with Sizes():
        LOSSES[name](torch.randn(2, 4096, 4, requires_grad=True), 0.2).backward()
    assert max(sizes) == tiles.TILE_SCORES["cpu"] < 4096**2 / 4
