import pytest
import torch
from torch import nn
from torchvision import models
from torchvision.transforms.v2 import functional as TF

from crl_lightning.errors import UserError
from crl_lightning.networks import Encoder, build_encoder


@pytest.mark.parametrize(
    ("name", "args", "width"),
    [
        ("small_cnn", None, 512),
        ("resnet50", None, 2048),
        ("tests.support.TinyNet", {"width": 2}, 128),
    ],
)
def test_a_name_gives_an_encoder_that_is_ready_to_train(name, args, width):
    encoder = build_encoder(name, 32, args=args)
    assert all(layer.training for layer in encoder.modules())
    assert encoder(torch.rand(2, 3, 32, 32)).shape == (2, width) == (2, encoder.width)


def test_small_images_get_the_small_stem():
    backbone = build_encoder("resnet18", 32).backbone
    assert (backbone.conv1.kernel_size, backbone.conv1.stride) == ((3, 3), (1, 1))
    assert isinstance(backbone.maxpool, nn.Identity)


def test_a_standard_resnet_is_torchvisions():
    encoder = build_encoder("resnet18", 96).eval()
    stock = models.resnet18().eval()
    stock.fc = nn.Identity()
    stock.load_state_dict(encoder.backbone.state_dict())
    images = torch.rand(2, 3, 96, 96)
    preset = models.ResNet18_Weights.DEFAULT.transforms()
    expected = stock(TF.normalize(images, preset.mean, preset.std))
    torch.testing.assert_close(encoder(images), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("resnet17", None, "Unknown encoder"),
        ("resnet18", {"width": 2}, "no encoder_args"),
        ("no_such_package.Net", None, "Cannot import"),
        ("pathlib.Path", None, "not a subclass"),
        ("tests.support.TinyNet", {"depth": 2}, "encoder_args"),
        ("torch.nn.Identity", None, "Pool or flatten"),
    ],
)
def test_bad_encoders_are_refused(name, args, message):
    with pytest.raises(UserError, match=message):
        build_encoder(name, 16, args=args)


def test_a_module_that_needs_another_size_says_so():
    with pytest.raises(UserError, match="image_size"):
        Encoder(nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 4)), 16)
