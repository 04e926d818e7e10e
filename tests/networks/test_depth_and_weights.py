import pytest
import safetensors.torch
import timm
import torch
from torch import nn
from torchvision import models

from crl_lightning import UserError
from crl_lightning.networks import build_encoder
from crl_lightning.networks.depth import layers_of
from crl_lightning.networks.weights import load_weights
from tests.support import TinyNet, same_weights


def first_names(network):
    names = {parameter: name for name, parameter in network.named_parameters()}
    layers = layers_of(network)
    assert sorted(map(id, sum(layers, []))) == sorted(map(id, names))  # noqa: RUF017
    return [names[layer[0]] for layer in layers]


def test_layers_are_the_blocks_in_order():
    with torch.device("meta"):
        resnet, convnext = models.resnet18(), timm.create_model("convnext_atto", num_classes=0)
        vit = timm.create_model("vit_tiny_patch16_224", num_classes=0)
    blocks = [f"layer{stage}.{block}.conv1.weight" for stage in range(1, 5) for block in range(2)]
    assert first_names(resnet) == ["conv1.weight", *blocks]
    assert first_names(vit) == ["cls_token", *(f"blocks.{n}.norm1.weight" for n in range(12))]
    assert len(first_names(convnext)) == 1 + 12 + 3  # the stem, the blocks and the downsampling
    assert first_names(build_encoder("small_cnn", 16).backbone) == [
        f"{n}.weight" for n in range(0, 15, 3)
    ]
    plain = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.LayerNorm(2), "c": nn.Linear(2, 2)})
    plain["tied"] = plain["a"]
    assert first_names(plain) == ["a.weight", "c.weight"]


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


@pytest.fixture(scope="module")
def state():
    return {name: value + 1 for name, value in TinyNet().state_dict().items()}


def test_weights_load_as_people_save_them_and_the_rest_is_named(state, tmp_path):
    extra, old = {"fc.weight": torch.ones(1)}, {k: v for k, v in state.items() if "num_b" not in k}
    nested = {"epoch": 3, "state_dict": prefixed("module.net.", old) | {"queue": torch.ones(1)}}
    safetensors.torch.save_file(state | extra, tmp_path / "a.safetensors")
    torch.save(nested, tmp_path / "b.pth.tar")
    for name, left in {"a.safetensors": ["fc.weight"], "b.pth.tar": ["state_dict.queue"]}.items():
        network = TinyNet()
        assert load_weights(network, tmp_path / name).left_out == left
        assert same_weights({key: network.state_dict()[key] for key in old}, old)


def test_weights_that_do_not_fit_are_refused(state, tmp_path):
    path, network = tmp_path / "w.pt", TinyNet()
    torch.save(state, path)
    whole = path.read_bytes()
    before = {name: value.clone() for name, value in network.state_dict().items()}
    for content, message in [
        (TinyNet(norm=False).state_dict(), "lacks norm.weight, norm.bias"),
        (TinyNet(width=4).state_dict(), r"convolution.weight is \[4, 3, 4, 4\], not \[8"),
        (state | {"deeper.weight": torch.ones(1)}, "has no deeper.weight"),
        (state | {"norm.bias": torch.full((8,), torch.nan)}, "NaN"),
        ({"left": state, "right": state}, "several such networks: left, right. Choose"),
        (TinyNet(), "If it is a pickled model"),
        ([1, 2], "no state dict"),
        (whole[: len(whole) // 2], "damaged"),
    ]:
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
        with pytest.raises(UserError, match=message):
            load_weights(network, path)
    assert same_weights(network.state_dict(), before)


def test_the_small_cnns_own_classifier_is_left_out(tmp_path):
    backbone = build_encoder("small_cnn", 16).backbone
    torch.save(nn.Sequential(*backbone, nn.Linear(512, 3)).state_dict(), tmp_path / "w.pt")
    assert load_weights(backbone, tmp_path / "w.pt").left_out == ["16.weight", "16.bias"]
