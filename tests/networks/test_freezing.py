"""Training only an encoder's last layers."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from crl_lightning.networks import build_encoder
from tests.support import tiny_vit


def backward_operations(encoder, images):
    features = encoder(images)
    with FlopCounterMode(display=False) as counter:
        features.square().sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_the_last_layers_get_the_whole_networks_gradients_and_the_rest_none(chunk_size):
    whole = tiny_vit(depth=4).double()
    part, images = copy.deepcopy(whole), torch.rand(8, 3, 8, 8).double()
    part.train_last(1)
    part.chunk_size = chunk_size
    for encoder in (whole, part):
        encoder(images).square().sum().backward()
    for (name, ours), theirs in zip(part.named_parameters(), whole.parameters(), strict=True):
        trained = name.startswith(("backbone.blocks.3.", "backbone.norm."))
        torch.testing.assert_close(ours.grad, theirs.grad if trained else None)


def test_frozen_layers_cost_no_backward_pass_and_keep_no_activations():
    deep, shallow, images = tiny_vit(depth=6), tiny_vit(depth=1), torch.rand(4, 3, 8, 8)
    whole = deep.activation_bytes()
    for encoder in (deep, shallow):
        encoder.train_last(1)
    assert backward_operations(deep, images) == backward_operations(shallow, images)
    assert deep.activation_bytes() == shallow.activation_bytes() < whole / 4


def test_frozen_layers_have_no_dropout_and_keep_their_statistics():
    vit, images, seen = tiny_vit(proj_drop_rate=0.5), torch.rand(4, 3, 8, 8), []
    vit.train_last(1)
    vit = copy.deepcopy(vit).eval().train()
    vit.backbone.blocks[0].register_forward_hook(lambda *call: seen.append(call[-1]))
    assert not torch.equal(vit(images), vit(images)) and torch.equal(*seen)

    resnet = build_encoder("resnet18", 8)
    resnet.train_last(1)
    resnet.train()(images)
    moved = {name for name, value in resnet.named_buffers() if "tracked" in name and value}
    assert moved == {f"backbone.layer4.1.bn{each}.num_batches_tracked" for each in (1, 2)}
