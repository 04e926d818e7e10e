"""Checkpoints in the layouts that other projects' training scripts save."""

import argparse
import collections
import shutil

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import models

from crl_lightning import UserError
from crl_lightning.networks import Encoder
from crl_lightning.networks.weights import load_weights
from tests.support import TinyNet, same_weights


def vit(size=8, **options):
    shape = {"patch_size": 4, "embed_dim": 24, "depth": 2, "num_heads": 2, "num_classes": 0}
    model = timm.create_model("test_vit", img_size=size, **shape | options)
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.3)
    return model.eval()


def under(prefix, model, *others):
    return model.state_dict(prefix=prefix) | {prefix + name: torch.ones(1) for name in others}


@pytest.fixture
def load(tmp_path):
    def load(content, model, prefix=None, **options):
        torch.save(content, tmp_path / "w.pth", **options)
        return load_weights(model, tmp_path / "w.pth", prefix)

    return load


def dino(taken, other):
    student = under("module.backbone.", other) | {"module.head.mlp.0.weight": torch.ones(1)}
    return {"student": student, "teacher": under("backbone.", taken), "args": argparse.Namespace()}


LAYOUTS = {
    "DINO": (dino, "the teacher", "student"),
    "MoCo v2": (
        lambda a, b: {
            "state_dict": under("module.encoder_q.", a, "fc.2.bias") | under("module.encoder_k.", b)
        },
        "the online encoder",
        "encoder_k",
    ),
    "MoCo v3": (
        lambda a, b: {
            "state_dict": under("module.base_encoder.", a, "head.0.weight")
            | under("module.momentum_encoder.", b)
        },
        "the online encoder",
        "module.momentum_encoder.",
    ),
    "lightly's BYOL": (
        lambda a, b: under("backbone.", a) | under("backbone_momentum.", b),
        "the online encoder",
        "backbone_momentum",
    ),
    "lightly's DINO": (
        lambda a, b: under("backbone.", a) | under("student_backbone.", b),
        "the teacher",
        "student_backbone",
    ),
    "solo-learn's BYOL": (
        lambda a, b: {"state_dict": under("backbone.", a) | under("momentum_backbone.", b)},
        "the online encoder",
        "momentum_backbone",
    ),
    "solo-learn's DINO": (
        lambda a, b: {
            "state_dict": under("backbone.", b)
            | under("momentum_backbone.", a)
            | {"dino_loss_func.center": torch.ones(1)}
        },
        "the teacher",
        "backbone",
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_evaluated_network_is_taken_unless_the_prefix_names_the_other(load, name):
    (layout, role, prefix), taken, other, ours = LAYOUTS[name], vit(), vit(), vit()
    loaded = load(layout(taken, other), ours)
    assert same_weights(ours.state_dict(), taken.state_dict())
    assert loaded.facts["weights"].startswith(role) and loaded.self_supervised
    load(layout(taken, other), ours, prefix)
    assert same_weights(ours.state_dict(), other.state_dict())


def test_an_unclear_choice_is_refused(load):
    content = dino(vit(), vit())
    with pytest.raises(UserError, match=r"student\.module\.backbone or teacher\.backbone"):
        load(content, vit(), "teach")
    with pytest.raises(UserError, match="Choose one with --weights_prefix"):
        load(content | {"best": vit().state_dict()}, vit())


def test_moco_v3s_small_vit_needs_its_twelve_heads(load):
    content = {"arch": "vit_small", "state_dict": under("module.base_encoder.", theirs := vit())}
    with pytest.raises(UserError, match="num_heads 12"):
        load(content, vit())
    load(content, ours := vit(num_heads=12))
    assert same_weights(ours.state_dict(), theirs.state_dict())


class Writing:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.copyfile, (__file__, str(self.path))


def test_a_scripts_settings_are_skipped_and_none_of_their_code_runs(load, tmp_path):
    omegaconf = pytest.importorskip("omegaconf")
    from pytorch_lightning.utilities import AttributeDict

    theirs, ours, allowed = vit(), vit(), torch.serialization.get_safe_globals()
    content = {
        "model": under("", theirs, "mask_token", "decoder_blocks.0.norm1.weight"),
        "args": argparse.Namespace(out=tmp_path, lr=np.float64(0.1), mean=np.ones(3)),
        "hyper_parameters": AttributeDict(cfg=omegaconf.OmegaConf.create({"a": [1, {"b": "c"}]})),
        "optimizer": collections.defaultdict(dict, {0: {"lr": np.float32(1)}}),
        "callback": Writing(tmp_path / "ran"),
    }
    assert len(load(content, ours).left_out) == 2
    assert same_weights(ours.state_dict(), theirs.state_dict())
    assert not (tmp_path / "ran").exists()
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


def test_torchs_older_format_is_explained(load):
    with pytest.raises(UserError, match="trust it, convert it"):
        load(vit().state_dict(), vit(), _use_new_zipfile_serialization=False)


def test_dinov2s_chunks_and_registers_give_the_outputs_of_its_own_order(load):
    options = {"init_values": 1.0, "reg_tokens": 2, "no_embed_class": True, "global_pool": "token"}
    theirs, ours, images = vit(**options), vit(**options), torch.rand(2, 3, 8, 8)
    state = {
        name.replace("blocks.0.", "blocks.0.0.").replace("blocks.1.", "blocks.1.1."): value
        for name, value in theirs.state_dict().items()
    }
    state |= {"pos_embed": torch.randn(1, 5, 24), "mask_token": torch.ones(1, 24)}
    state["register_tokens"] = state.pop("reg_token")
    load({"teacher": {f"backbone.{name}": value for name, value in state.items()}}, ours)

    # DINOv2 adds positions to the class token and the patches, and then inserts the registers.
    patches = theirs.patch_embed.proj(images).flatten(2).mT
    tokens = torch.cat([state["cls_token"].expand(2, -1, -1), patches], 1)
    tokens = tokens + state["pos_embed"]
    registers = state["register_tokens"].expand(2, -1, -1)
    tokens = torch.cat([tokens[:, :1], registers, tokens[:, 1:]], 1)
    torch.testing.assert_close(ours(images), theirs.norm(theirs.blocks(tokens))[:, 0])


def test_lightlys_masked_vit_loads(load):
    modules = pytest.importorskip("lightly.models.modules")
    theirs, ours, images = modules.MaskedVisionTransformerTIMM(vit()), vit(), torch.rand(2, 3, 8, 8)
    load({"state_dict": theirs.state_dict(prefix="backbone.")}, ours)
    torch.testing.assert_close(ours(images), theirs.eval()(images))


def test_a_resnet_in_a_sequential_loads_and_a_deeper_one_does_not(load):
    def resnet(*depths):
        return models.ResNet(models.resnet.BasicBlock, depths, num_classes=2).eval()

    theirs, ours, images = resnet(1, 1, 1, 1), resnet(1, 1, 1, 1), torch.rand(2, 3, 16, 16)
    cut, ours.fc = nn.Sequential(*list(theirs.children())[:-1]), nn.Identity()
    load(under("backbone.", cut), ours)
    torch.testing.assert_close(ours(images), cut(images).flatten(1))
    with pytest.raises(UserError, match=r"has no layer1\.1"):
        load(under("backbone.", nn.Sequential(*resnet(2, 1, 1, 1).children())), ours)


def test_positions_are_resampled_but_never_patches_or_other_tokens(load):
    theirs, ours = vit(8), vit(16)
    assert "from 5 tokens to 17" in load(theirs.state_dict(), ours).facts["positions"]
    grid = theirs.pos_embed[:, 1:].mT.unflatten(2, (2, 2))
    grid = F.interpolate(grid, 4, mode="bicubic", antialias=True).flatten(2).mT
    torch.testing.assert_close(ours.pos_embed.data, torch.cat([theirs.pos_embed[:, :1], grid], 1))
    with pytest.raises(UserError, match=r"patch_embed\.proj\.weight is"):
        load(theirs.state_dict(), vit(16, patch_size=2))
    with pytest.raises(UserError, match="pos_embed is"):
        load(theirs.state_dict(), vit(16, no_embed_class=True))


def test_a_map_is_averaged_without_changing_the_users_module():
    module, images = nn.Sequential(nn.Conv2d(3, 5, 3)), torch.rand(2, 3, 8, 8)
    encoder = Encoder(module, 8)
    maps = module(encoder.normalized(images))
    assert maps.shape == (2, 5, 6, 6) and encoder.width == 5
    torch.testing.assert_close(encoder(images), F.adaptive_avg_pool2d(maps, 1).flatten(1))
    assert same_weights(encoder.backbone.state_dict(), module.state_dict())
    assert not Encoder(TinyNet(), 8).averages_map
