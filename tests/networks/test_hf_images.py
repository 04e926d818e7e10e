"""Image models of transformers, against that library's own outputs."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from PIL import Image

import crl_lightning as crl
from crl_lightning.networks import build_encoder, to_float
from tests.gpus import needs_gpus
from tests.support import QUICK, noise, same_weights

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT = {**SMALL, "intermediate_size": 16, "image_size": 16, "patch_size": 4}
OWN = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.6, 0.8]}
MODELS = {
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**VIT)),
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    ),
    "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(**SMALL, image_size=32, patch_size=4)),
    "mae": lambda: hf.ViTMAEModel(hf.ViTMAEConfig(**VIT)),
    "clip": lambda: hf.CLIPModel(hf.CLIPConfig(vision_config=VIT, text_config=SMALL)),
}


def saved(kind, folder):
    torch.manual_seed(0)
    model = MODELS[kind]().eval()
    model.save_pretrained(folder)
    hf.ViTImageProcessor(size={"height": 16, "width": 16}, **OWN).save_pretrained(folder)
    return model


@torch.no_grad()
def compare(place, model, size):
    """Assert that the features are the classifier's input, or else the model's pooled output."""
    pixels = noise(2, size, size, 3)
    options = {"do_resize": False, "do_center_crop": False, "return_tensors": "pt"}
    processor = hf.AutoImageProcessor.from_pretrained(place)
    inputs = processor(list(map(Image.fromarray, pixels)), **options).pixel_values
    ours = build_encoder(f"hf:{place}", size).eval()(to_float(torch.from_numpy(pixels)))
    kind = model.config.model_type
    options = {"interpolate_pos_encoding": True} if kind in ("vit", "vit_mae", "clip") else {}
    if hasattr(model, "classifier"):
        ours, theirs = model.classifier(ours), model(inputs, **options).logits
    elif kind == "vit_mae":
        model.config.mask_ratio = 0.0
        theirs = model(inputs, **options).last_hidden_state[:, 0]
    else:
        theirs = getattr(model, "vision_model", model)(inputs, **options).pooler_output
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("kind", MODELS)
def test_features_are_the_librarys_at_two_sizes(tmp_path, kind):
    model = saved(kind, tmp_path)
    for size in (16, 24):
        compare(tmp_path, model, size)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "maker"),
    [
        ("facebook/dinov2-small", "AutoModel"),
        ("microsoft/resnet-50", "AutoModelForImageClassification"),
        ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    ],
)
def test_published_models_give_the_librarys_outputs(name, maker):
    try:
        hf_hub_download(name, "model.safetensors")
    except Exception as error:
        pytest.skip(f"cannot download {name}: {error!r}")
    model = getattr(hf, maker).from_pretrained(name)
    for size in (112, 224):
        compare(name, model, size)


def test_no_model_fetches_kernels_from_the_hub(tmp_path):
    saved("dinov2", tmp_path)
    assert not build_encoder(f"hf:{tmp_path}", 16).backbone.model.use_kernels


def test_mistakes_are_explained(tmp_path):
    saved("vit", tmp_path)
    with pytest.raises(crl.UserError, match="Use --image_size 16"):
        build_encoder(f"hf:{tmp_path}", 17)
    with pytest.raises(crl.UserError, match="takes no encoder_args"):
        build_encoder(f"hf:{tmp_path}", 16, args={"window": 3})
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del state["vit.layernorm.weight"]
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(crl.UserError, match=r"lack 1 tensor\(s\), of layernorm"):
        build_encoder(f"hf:{tmp_path}", 16)
    hf.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(crl.UserError, match="not an encoder of images"):
        build_encoder(f"hf:{tmp_path}", 16)


@pytest.mark.slow
@pytest.mark.usefixtures("brisk")
@pytest.mark.parametrize("kind", ["dinov2", "resnet"])
def test_a_run_opens_and_exports_without_the_model(photos, tmp_path, kind):
    saved(kind, folder := tmp_path / "model")
    settings = {"data": photos, "max_steps": 2, "out": tmp_path / "a", **QUICK}
    run = crl.pretrain(encoder=f"hf:{folder}", **settings)
    assert "pretrained start" in run.state.history().unknown_history
    shutil.rmtree(folder)
    (run.path / "summary.json").unlink()
    encoder = crl.pretrain(**settings).encoder()
    assert encoder.preprocessing()["mean"] == OWN["image_mean"] and encoder.image_size == 16
    child = crl.pretrain(init_from=run, epochs=0, out=tmp_path / "b", **QUICK)
    assert same_weights(child.encoder().state_dict(), encoder.state_dict())
    tuned = crl.finetune(run, max_steps=1, out=tmp_path / "c", **QUICK)
    weights = safetensors.torch.load_file(crl.export(tuned, out=tmp_path / "e.safetensors"))
    assert torch.equal(weights["1.weight"], tuned.classifier.head.weight)

    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(crl.export(run, out=tmp_path / "e.onnx"))
    images = encoder.samples(3)
    (features,) = session.run(None, {"images": encoder.normalized(images).contiguous().numpy()})
    np.testing.assert_allclose(features, encoder(images).detach(), atol=1e-4)


class TestOnGpus:
    pytestmark = needs_gpus(1)

    @pytest.mark.usefixtures("brisk")
    def test_a_model_trains_from_its_published_weights(self, photos, tmp_path):
        model = saved("dinov2", tmp_path / "model")
        settings = {**QUICK, "trainer": {"accelerator": "cuda"}, "devices": 1, "max_steps": 2}
        settings["keep"] = "end"  # two steps show no gain, so the default would keep the start
        run = crl.pretrain(
            data=photos, encoder=f"hf:{tmp_path}/model", out=tmp_path / "a", **settings
        )
        trained, first = (each.backbone.model.state_dict() for each in run.source().encoders())
        assert same_weights(first, model.state_dict()) and not same_weights(trained, first)
