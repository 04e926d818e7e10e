"""Models from Hugging Face: their own pooling, and heads that their weights lack."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download

import crl_lightning as crl
from crl_lightning.data import load_corpus
from crl_lightning.networks import build_encoder
from crl_lightning.networks.text.pooling import POOLING_FILE, Pooling
from tests.support import QUICK, checkpoint_of, text_encoder

pytestmark = pytest.mark.usefixtures("brisk")
FP32 = {**QUICK, "trainer.precision": "32-true"}
SENTENCE = "Xak yek the of zim."
DENSE = "backbone.model.cls.predictions.transform.dense.weight"
QUERY = "backbone.model.bert.encoder.layer.0.attention.self.query.weight"


@pytest.fixture
def whole(articles, tmp_path):
    """A folder with a masked language model, and no word on pooling."""
    encoder, folder = text_encoder("transformer", load_corpus(articles)), tmp_path / "whole"
    encoder.backbone.save(folder, encoder.form)
    shutil.rmtree(folder / POOLING_FILE.parent)
    return folder


@pytest.fixture
def headless(whole, tmp_path):
    """The same as sentence-transformers saves it, with no head, and pooled by its first token."""
    folder = shutil.copytree(whole, tmp_path / "headless")
    transformers.AutoModel.from_pretrained(whole).save_pretrained(folder)
    (folder / POOLING_FILE.parent).mkdir()
    switches = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (folder / POOLING_FILE).write_text(json.dumps(switches))
    return folder


def hidden_states(place):
    inputs = transformers.AutoTokenizer.from_pretrained(place)(SENTENCE, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(place)(**inputs).last_hidden_state


def features(run):
    encoder, transform = crl.load(run)
    return encoder(transform(SENTENCE)[None])


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, [[3], [-4]]),
        ({"pooling_mode_cls_token": True}, [[1], [-2]]),
        ({"pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": False}, [[6], [-2]]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, [[9 / 3**0.5], [-8 / 2**0.5]]),
        ({"pooling_mode": "weightedmean"}, [[19 / 6], [-14 / 3]]),
        ({"pooling_mode": "lasttoken"}, [[2], [-6]]),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}, [[1, 3], [-2, -4]]),
        ({"pooling_mode": ["mean", "cls"]}, [[3, 1], [-4, -2]]),
    ],
)
def test_each_pooling_skips_padding_and_is_saved_as_it_was_read(tmp_path, config, expected):
    states = torch.tensor([[1.0, 6, 2], [-2, -6, 99]])[..., None]
    pooling = Pooling.from_config(config)
    np.testing.assert_allclose(pooling(states, states[..., 0] != 99), expected, rtol=1e-6)
    pooling.save(tmp_path, 1)
    saved = json.loads((tmp_path / POOLING_FILE).read_bytes())
    assert Pooling.from_config(saved).name == pooling.name


def test_a_models_pooling_is_followed_stored_and_exported(headless, articles, tmp_path, capsys):
    states = hidden_states(headless)
    settings = {"data": articles, "encoder": f"hf:{headless}", "label_curve": False, **FP32}
    run = crl.probe(out=tmp_path / "a", **settings)
    assert "pooling    cls" in capsys.readouterr().out
    averaged = crl.probe(out=tmp_path / "b", encoder_args={"pooling": "mean"}, **settings)
    with pytest.raises(crl.UserError, match="Unknown pooling first"):
        crl.probe(out=tmp_path / "c", encoder_args={"pooling": "first"}, **settings)
    shutil.rmtree(headless)
    torch.testing.assert_close(features(run), states[:, 0])
    torch.testing.assert_close(features(averaged), states.mean(dim=1))

    folder = crl.export(run, out=tmp_path / "model")
    assert json.loads((folder / POOLING_FILE).read_bytes())["pooling_mode_cls_token"] is True
    assert json.loads((tmp_path / "model.json").read_bytes())["preprocessing"]["pooling"] == "cls"

    checkpoint = checkpoint_of(averaged)
    for name in ("pooling", "new_head"):  # which earlier releases did not store
        del checkpoint["encoder"]["args"][name]
    torch.save(checkpoint, averaged.checkpoint_path)
    torch.testing.assert_close(features(averaged.path), states.mean(dim=1))


@pytest.mark.slow
def test_a_head_that_the_weights_lack_trains_at_a_new_networks_rate(
    whole, headless, articles, tmp_path, capsys
):
    def first_step(name, command=crl.pretrain, **start):
        """Return the head's rate and a layer's, since AdamW's first step is as long as its rate."""
        optimizer = {"weight_decay": 0, "lr_scaling": "none"}
        settings = {"data": articles, "method": "masked", "max_steps": 1, "optimizer": optimizer}
        if command is crl.pretrain:
            settings |= {"train_layers": "all", "keep": "end"}
        run = command(out=tmp_path / name, **settings | start, **FP32)
        after, before = (encoder.state_dict() for encoder in run.source().encoders())
        steps = [float((after[key] - before[key]).abs().max()) for key in (DENSE, QUERY)]
        return steps, "head       new" in capsys.readouterr().out

    both_low, fast_head = (pytest.approx([rate, 5e-5], rel=0.05) for rate in (5e-5, 4e-3))
    assert first_step("a", encoder=f"hf:{whole}") == (both_low, False)
    assert first_step("b", encoder=f"hf:{headless}") == (fast_head, True)
    assert first_step("c", init_from=tmp_path / "b") == (both_low, False)
    first_step("d", encoder=f"hf:{headless}", method="quick_thoughts")
    assert first_step("e", init_from=tmp_path / "d") == (fast_head, True)
    (head, _), said = first_step("f", crl.finetune, encoder=f"hf:{headless}", unlabeled=articles)
    assert (head, said) == (pytest.approx(4e-3, rel=0.05), True)


@pytest.mark.parametrize(
    ("published", "method"), [(False, "quick_thoughts"), (True, "quick_thoughts"), (True, "masked")]
)
def test_an_export_has_a_head_for_masked_tokens_only_if_that_was_trained(
    headless, articles, tmp_path, published, method
):
    encoder, trained = f"hf:{headless}" if published else "transformer", method == "masked"
    settings = {"data": articles, "encoder": encoder, "method": method, "max_steps": 1, **FP32}
    run = crl.pretrain(out=tmp_path / "a", **settings)
    folder = crl.export(run, out=tmp_path / "model")
    assert json.loads((tmp_path / "model.json").read_bytes())["masked_head"] is trained
    again = build_encoder(f"hf:{folder}")
    model = again.backbone.model
    head = set(model.parameters()) - set(model.bert.parameters())
    assert set(again.new_weights()) == (set() if trained else head)
    assert torch.equal(again.get_parameter(QUERY), run.encoder().get_parameter(QUERY))


def test_weights_that_lack_part_of_the_encoder_are_refused(whole):
    state = safetensors.torch.load_file(whole / "model.safetensors")
    del state[QUERY.removeprefix("backbone.model.")]
    safetensors.torch.save_file(state, whole / "model.safetensors", {"format": "pt"})
    with pytest.raises(crl.UserError, match=r"lack 1 tensor\(s\), of bert.encoder.layer.0"):
        build_encoder(f"hf:{whole}")


def test_minilm_by_name_has_a_new_head_and_keeps_its_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        hf_hub_download(name, "model.safetensors")
    except Exception as error:
        pytest.skip(f"cannot download {name}: {error!r}")
    encoder = build_encoder(f"hf:{name}")
    model = encoder.backbone.model
    assert encoder.facts() == {"pooling": "mean"}
    assert set(encoder.new_weights()) == set(model.parameters()) - set(model.bert.parameters())


def test_masking_trains_the_last_block_and_a_new_head_that_outlives_a_return_to_the_start(
    headless, articles, tmp_path
):
    settings = {"encoder": f"hf:{headless}", "method": "masked", "max_steps": 3, **FP32}
    run = crl.pretrain(data=articles, out=tmp_path / "run", **settings)
    start, end = run.state.encoder.untrained, checkpoint_of(run)["kept"]["end"]
    assert run.summary["kept"] == "start" and QUERY.replace("layer.0", "layer.1") in end
    assert all(".layer.1." in name for name in end)
    changed = {
        name for name, value in run.state.encoder_weights.items() if (value != start[name]).any()
    }
    assert DENSE in changed and all(".cls." in name for name in changed)
