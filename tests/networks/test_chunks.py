import copy
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from crl_lightning.errors import UserError
from crl_lightning.losses import nt_xent
from crl_lightning.networks import Encoder, build_encoder
from tests.support import tiny_encoder


def gradients(encoder, images):
    loss = nt_xent(encoder(images).unflatten(0, (2, -1)), 0.5)
    inputs = [images, *encoder.parameters()]
    return loss, *torch.autograd.grad(loss, inputs, allow_unused=True)


def views(count):
    return torch.rand(2 * count, 3, 8, 8, dtype=torch.float64, requires_grad=True)


@given(count=st.integers(2, 9), size=st.integers(1, 7), seed=st.integers(0, 99))
def test_without_batchnorm_the_gradient_is_the_unchunked_one(count, size, seed):
    encoder = tiny_encoder(seed, norm=False).double()
    encoder.backbone.unused = nn.Linear(2, 2)
    images = views(count)
    expected = gradients(encoder, images)
    encoder.chunk_size = size
    torch.testing.assert_close(gradients(encoder, images), expected, rtol=1e-10, atol=1e-12)


def test_with_dropout_it_is_the_unchunked_gradient_under_the_same_masks():
    encoder, images = tiny_encoder(norm=False, dropout=0.4, activation="tanh").double(), views(6)
    outputs = []
    hook = encoder.register_forward_hook(lambda _, __, output: outputs.append(output))
    encoder.chunk_size = 4
    found = gradients(encoder, images)
    after = torch.get_rng_state()
    masks = (outputs[0] != 0).double() / 0.6
    assert 0.2 < (masks == 0).double().mean() < 0.6
    assert len(masks.unique(dim=0)) == 12

    hook.remove()
    encoder.chunk_size, encoder.backbone.dropout = None, nn.Identity()
    encoder.register_forward_hook(lambda _, __, output: output * masks)
    torch.testing.assert_close(found, gradients(encoder, images), rtol=1e-10, atol=1e-12)
    assert torch.equal(after, torch.get_rng_state())


def test_batchnorm_normalises_each_chunk_and_its_statistics_move_once():
    encoder, images = tiny_encoder().double(), views(8)
    whole, by_hand = copy.deepcopy(encoder), copy.deepcopy(encoder)
    whole(images)
    encoder.chunk_size = 4
    torch.manual_seed(1)
    found = gradients(encoder, images)
    norm = encoder.backbone.norm
    assert norm.num_batches_tracked == 1
    torch.testing.assert_close(norm.running_mean, whole.backbone.norm.running_mean)
    torch.testing.assert_close(norm.running_var, whole.backbone.norm.running_var, rtol=0.02, atol=0)

    torch.manual_seed(1)
    order = torch.randperm(16)
    forward = by_hand.forward
    by_hand.forward = lambda x: torch.cat([forward(x[c]) for c in order.split(4)])[order.argsort()]
    torch.testing.assert_close(found, gradients(by_hand, images))


def test_one_chunks_activations_are_alive_at_a_time():
    alive, most = [0], []

    class Held:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            base = tensor if tensor._base is None else tensor._base  # a weight's view is no leaf
            self.size = tensor.nbytes * (not base.is_leaf)
            alive[0] += self.size
            most.append(alive[0])

        def __del__(self):
            alive[0] -= self.size

    encoder, images, peaks = build_encoder("small_cnn", 16), torch.rand(64, 3, 16, 16), []
    for encoder.chunk_size in (None, 8):
        with torch.autograd.graph.saved_tensors_hooks(Held, lambda held: held.tensor):
            encoder(images).sum().backward()
        peaks.append(max(most))
        most.clear()
    assert peaks[1] == pytest.approx(peaks[0] / 8, rel=0.05)


def test_the_estimate_of_activations_counts_what_grows_and_changes_nothing():
    layers = nn.Flatten(), nn.Linear(48, 1000), nn.Tanh(), nn.BatchNorm1d(1000), nn.Dropout()
    encoder = Encoder(nn.Sequential(*layers), 4)
    before, stream = copy.deepcopy(encoder.state_dict()), torch.get_rng_state()
    # The input, tanh's output and the mask are saved, and three of the largest are passing.
    assert encoder.activation_bytes() == 4 * (48 + 1000 + 1000 + 3 * 1000)
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(stream, torch.get_rng_state())


class Odd(nn.Module):
    """Buffers that are expanded, infinite and assigned, and NumPy's randomness."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(48, 2)
        self.register_buffer("expanded", torch.ones(1).expand(2), persistent=False)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, images):
        noise = torch.from_numpy(np.random.random((len(images), 2)))
        features = self.linear(images.flatten(1)) * self.scale * noise * self.expanded
        if self.training:
            self.scale = self.scale * 2
        return features + self.mask.exp()


def test_odd_buffers_and_numpys_randomness_survive_chunks():
    encoder = Encoder(Odd(), 4)
    assert encoder.activation_bytes() > 0
    encoder.chunk_size, bias = 4, encoder.backbone.linear.bias
    encoder.backbone.linear.weight.data.zero_()
    features = encoder(torch.rand(12, 3, 4, 4)) - torch.tensor([1, 0])
    features.sum().backward()
    torch.testing.assert_close(bias.grad * bias, features.sum(dim=0).float())
    assert (encoder.backbone.scale, encoder.backbone.mask.tolist()) == (2, [0, -torch.inf])


def test_reentrant_checkpointing_is_refused_with_its_cure():
    encoder = tiny_encoder()
    norm = encoder.backbone.norm
    norm.forward = partial(checkpoint, norm.forward, use_reentrant=True)
    encoder.chunk_size = 2
    with pytest.raises(UserError, match="use_reentrant=False"):
        encoder(torch.rand(4, 3, 8, 8)).sum().backward()
