import pytest
import timm
import torch
from torch import nn
from torchvision import models
from torchvision.transforms.v2 import functional as TF

from crl_lightning import PretrainConfig
from crl_lightning.errors import UserError
from crl_lightning.methods import SimCLR
from crl_lightning.networks import Encoder, build_encoder
from crl_lightning.networks.batchnorm import (
    SynchronizedBatchNorm,
    batch_norms,
    synchronize_batch_norms,
)
from crl_lightning.networks.small import PatchConv
from crl_lightning.optim import OptimizerConfig, build_optimizer
from crl_lightning.runs.source import ModelSource
from tests.support import tiny_vit


@pytest.mark.parametrize(
    ("name", "args", "width"),
    [
        ("small_cnn", None, 512),
        ("whitened_cnn", None, 512),
        ("wide_cnn", None, 1024),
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
        ("small_cnn", {"width": 2}, "no encoder_args"),
        ("resnet18", {"width": 2}, "Check --image_size and encoder_args"),
        ("resnet18", {"weights": "DEFAULT"}, "Weights go in the encoder's name"),
        ("torchvision:resnet18.best", None, "Use IMAGENET1K_V1, DEFAULT"),
        ("timm:resnet_18", None, "Use resnet18"),
        ("timm:resnet18.best", None, "resnet18.a1_in1k"),
        ("timm:local-dir:/no/such/folder", None, "Cannot load the weights"),
        ("timm:vit_small_patch14_dinov2", {"depth": 1}, "Use --image_size 14"),
        ("vit_b_32", None, "indivisible by patch size"),
        ("no_such_package.Net", None, "Cannot import"),
        ("pathlib.Path", None, "not a subclass"),
        ("tests.support.TinyNet", {"depth": 2}, "encoder_args"),
        ("torch.nn.Flatten", {"start_dim": 2}, "Pool or flatten"),
    ],
)
def test_bad_encoders_are_refused(name, args, message):
    with pytest.raises(UserError, match=message):
        build_encoder(name, 16, args=args)


def test_a_module_that_needs_another_size_says_so():
    with pytest.raises(UserError, match="image_size"):
        Encoder(nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 4)), 16)


FAMILIES = {
    "alexnet": 4096,
    "convnext_tiny": 768,
    "densenet121": 1024,
    "efficientnet_b0": 1280,
    "googlenet": 1024,
    "inception_v3": 2048,
    "maxvit_t": 512,
    "mnasnet0_5": 1280,
    "mobilenet_v2": 1280,
    "mobilenet_v3_small": 1024,
    "regnet_y_400mf": 440,
    "torchvision:resnet18": 512,
    "shufflenet_v2_x0_5": 1024,
    "squeezenet1_1": 512,
    "swin_t": 768,
    "vgg11": 4096,
    "vit_b_32": 768,
    "timm:resnet10t": 512,
    "timm:convnext_atto": 320,
    "timm:efficientnet_lite0": 1280,
    "timm:mobilenetv4_conv_small": 1280,
    "timm:regnety_002": 368,
    "timm:test_nfnet": 192,
    "timm:vit_tiny_patch16_224": 192,
    "timm:deit_tiny_distilled_patch16_224": 192,
    "timm:eva02_tiny_patch14_224": 192,
    "timm:swin_tiny_patch4_window7_224": 768,
    "timm:mixer_s32_224": 512,
    "timm:mobilevit_xxs": 320,
    "timm:levit_128s": 384,
    "timm:pvt_v2_b0": 256,
}
SIZES = {"inception_v3": 96, "maxvit_t": 224, "timm:eva02_tiny_patch14_224": 56}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_of_each_family_gives_features_and_trains_every_weight(name):
    size = SIZES.get(name, 64)
    encoder = build_encoder(name, size)
    features = encoder(torch.rand(2, 3, size, size))
    assert features.shape == (2, FAMILIES[name])
    features.square().mean().backward()
    assert [name for name, weight in encoder.named_parameters() if weight.grad is None] == []


def test_a_transformers_tokens_and_positions_are_not_decayed():
    encoder = build_encoder("timm:test_vit", 32)
    decayed = set(build_optimizer(encoder, OptimizerConfig(), 256).param_groups[0]["params"])
    assert encoder.backbone.patch_embed.proj.weight in decayed
    assert not decayed & {encoder.backbone.cls_token, encoder.backbone.pos_embed}
    own = Encoder(encoder.backbone, 32)  # stored runs of users' modules have the plain two groups
    decayed = set(build_optimizer(own, OptimizerConfig(), 256).param_groups[0]["params"])
    assert own.backbone.cls_token in decayed


def test_a_pretrained_timm_model_computes_what_timm_does(published):
    name = published("resnet18.a1_in1k")
    stock, images = timm.create_model(name, True, num_classes=0).eval(), torch.rand(2, 3, 64, 64)
    facts = stock.pretrained_cfg
    expected = stock(TF.normalize(images, facts["mean"], facts["std"]))
    for given in (f"timm:{name}", f"timm:hf-hub:timm/{name}"):
        torch.testing.assert_close(
            build_encoder(given, 64).eval()(images), expected, rtol=1e-4, atol=1e-4
        )
    with pytest.raises(UserError, match="has no small stem"):
        build_encoder(f"timm:{name}", 32, "small")


@pytest.mark.parametrize("name", ["googlenet", "resnet18"])
def test_torchvisions_weights_load_as_in_its_own_builder(name, tmp_path, monkeypatch):
    torch.manual_seed(0)
    weights = models.get_model_weights(name).DEFAULT
    options = {"init_weights": False} if name == "googlenet" else {}
    (tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    file = tmp_path / "hub" / "checkpoints" / weights.url.rpartition("/")[2]
    torch.save(models.get_model(name, **options).state_dict(), file)  # in place of the download
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    stock, images = models.get_model(name, weights=weights).eval(), torch.rand(2, 3, 32, 32)
    stock.fc, preset = nn.Identity(), weights.transforms()
    encoder = build_encoder(f"torchvision:{name}.default", 32).eval()
    expected = stock(TF.normalize(images, preset.mean, preset.std))
    torch.testing.assert_close(encoder(images), expected, rtol=1e-4, atol=1e-6)

    file.write_bytes(b"damaged")
    source = ModelSource.of_encoder(
        encoder, PretrainConfig(encoder=f"torchvision:{name}.default"), True
    )
    assert torch.equal(source.untrained().eval()(images), encoder(images))
    with pytest.raises(UserError, match="Cannot get the weights"):
        build_encoder(f"torchvision:{name}.default", 32)


def test_synchronising_batchnorm_keeps_timms_activations_and_frozen_statistics():
    encoder, images = build_encoder("timm:test_efficientnet", 32), torch.rand(2, 3, 32, 32)
    encoder.freeze_batchnorm()
    method = SimCLR(encoder).train()
    expected = method.encoder(images)
    synchronize_batch_norms(method)
    assert all(isinstance(layer, SynchronizedBatchNorm) for layer in batch_norms(method))
    assert torch.equal(method.encoder(images), expected)
    assert [layer.training for layer in batch_norms(method.head)] == [True]


def test_a_vit_trains_by_plain_products_on_a_cpu_and_computes_the_same():
    encoder, images = tiny_vit(), torch.rand(2, 3, 8, 8)
    trained, attention = encoder.train()(images), encoder.backbone.blocks[0].attn
    assert not attention.fused_attn
    torch.testing.assert_close(encoder.eval()(images), trained)
    assert attention.fused_attn


@pytest.mark.parametrize(("kernel", "stride"), [(3, 2), (4, 2), (1, 1)])
@pytest.mark.parametrize("shape", [(6, 6), (5, 8), (2, 3)])
def test_a_convolution_by_patches_is_torchs(kernel, stride, shape):
    layer = PatchConv(3, 5, kernel, stride, (kernel - 1) // 2, bias=False).double()
    maps = torch.randn(4, 3, *shape, dtype=torch.float64, requires_grad=True)
    outputs = layer(maps), nn.functional.conv2d(maps, layer.weight, None, stride, layer.padding)
    assert "Convolution" not in outputs[0].grad_fn.name()
    slopes = torch.randn_like(outputs[1])
    found, expected = ((y, *torch.autograd.grad(y, (maps, layer.weight), slopes)) for y in outputs)
    torch.testing.assert_close(found, expected)
