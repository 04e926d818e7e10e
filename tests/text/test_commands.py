"""Every command, on text."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

import crl_lightning as crl
from crl_lightning.cli import main
from crl_lightning.data import load_corpus
from crl_lightning.data.sampling.input_specs import scoring_transform
from crl_lightning.data.splitting.record import Role
from crl_lightning.methods import MaskedText
from crl_lightning.networks import build_encoder
from tests.support import QUICK, briskly, same_weights, write_csv

pytestmark = pytest.mark.usefixtures("brisk")
FP32 = {**QUICK, "trainer.precision": "32-true"}
SMALL = {**FP32, "encoder_args": {"width": 16, "window": 24}}
SENTENCE = "Xak yek the of zim."
STRANGER = """
import json, sys
import safetensors.torch, tokenizers, torch, transformers

sys.modules["crl_lightning"] = None  # importing it now fails
inputs = transformers.AutoTokenizer.from_pretrained("bert")(sys.argv[1], return_tensors="pt")
features = transformers.AutoModel.from_pretrained("bert")(**inputs).last_hidden_state.mean(dim=1)
head = safetensors.torch.load_file("bert/classifier.safetensors")
assert len(transformers.pipeline("fill-mask", "bert")("xak [MASK]")) == 5

facts = json.load(open("gru.safetensors.json"))
exec("\\n".join(facts["constructor"]), names := {})
names["model"].load_state_dict(safetensors.torch.load_file("gru.safetensors"))
ids = tokenizers.Tokenizer.from_str(facts["preprocessing"]["tokenizer"]).encode(sys.argv[1]).ids
torch.save([features @ head["weight"].T + head["bias"], names["model"](torch.tensor([ids]))], "out")
"""


@pytest.fixture(scope="module")
@briskly()
def masked(articles, tmp_path_factory):
    out = tmp_path_factory.mktemp("masked")
    settings = {"method": "masked", "max_steps": 60, "optimizer.lr": 0.01, **SMALL}
    return crl.pretrain(data=articles, out=out, **settings)


@pytest.mark.slow
def test_a_masked_run_learns_and_serves_every_command(masked, articles, tmp_path):
    summary = masked.summary
    assert summary["health/perplexity"] < summary["untrained/health/perplexity"] / 3
    assert summary["certificate/units"] == summary["data/reported"] == 18
    again = crl.diagnose(masked, out=tmp_path / "a").summary
    assert again["health/perplexity"] == pytest.approx(summary["health/perplexity"], rel=0.02)
    probed = crl.probe(masked, out=tmp_path / "b", label_curve=False, **FP32)
    assert probed.summary["probe/top1"] == summary["probe/top1"]

    settings = {"unlabeled": articles, "max_steps": 100, "optimizer.lr": 0.02, **FP32}
    tuned = crl.finetune(masked, out=tmp_path / "c", scratch=True, **settings)
    assert tuned.summary["finetune/top1"] > 0.9 and "scratch/top1" in tuned.summary
    assert tuned.summary["regularization/held_out"] < np.log(summary["untrained/health/perplexity"])
    assert "bound/L_mu" in crl.diagnose(tuned, out=tmp_path / "d").summary

    texts = [(articles / name / "000.txt").read_text() for name in ("cow", "ant")]
    table = write_csv(tmp_path / "new.csv", ["text", "id"], [[texts[0], 1], ["", 2], [texts[1], 3]])
    with crl.predict(tuned, data=table, out=tmp_path / "p.csv").open() as file:
        assert [row[:2] for row in csv.reader(file)][1:] == [["line 2", "cow"], ["line 4", "ant"]]
    arrays = np.load(crl.embed(tuned, data=table, out=tmp_path / "e.npz"))
    encoder, transform = crl.load(tuned)
    assert arrays["rows"].tolist() == [0, 2]
    expected = encoder(transform(texts[1])[None])[0].detach()
    np.testing.assert_allclose(arrays["embeddings"][1], expected, atol=1e-5)


@pytest.mark.slow
def test_exports_load_where_this_package_is_absent(masked, articles, tmp_path):
    probed = crl.probe(masked, out=tmp_path / "a", label_curve=False, **FP32)
    settings = {"method": "latent_class", "encoder": "gru", "max_steps": 2, **SMALL}
    recurrent = crl.pretrain(data=articles, out=tmp_path / "b", **settings)
    assert recurrent.summary["used_labels"] is False
    for _ in range(2):
        crl.export(probed, out=tmp_path / "bert")
    crl.export(recurrent, out=tmp_path / "gru.safetensors")
    subprocess.run([sys.executable, "-c", STRANGER, SENTENCE], cwd=tmp_path, check=True)
    loaded = map(crl.load, (probed, recurrent))
    first, second = (encoder(transform(SENTENCE)[None]) for encoder, transform in loaded)
    expected = [probed.classifier.head(first), second]
    torch.testing.assert_close(torch.load(tmp_path / "out"), expected, rtol=1e-4, atol=1e-4)
    for run, name, message in [
        (masked, "a.pt", "exports as a folder"),
        (recurrent, "c", "Only a transformer"),
        (masked, "b", "is not an earlier export"),
    ]:
        with pytest.raises(crl.UserError, match=message):
            crl.export(run, out=tmp_path / name)


def test_a_run_from_a_published_model_needs_it_no_more(masked, articles, tmp_path):
    folder = crl.export(masked, out=tmp_path / "my.model-v1", format="transformers")
    settings = {"data": articles, "encoder": f"hf:{folder}", "method": "masked", "max_steps": 2}
    run = crl.pretrain(out=tmp_path / "a", **settings, **FP32)
    assert "pretrained start" in run.summary["certificate/withheld"]
    before = run.summary["untrained/health/perplexity"]
    assert before == pytest.approx(masked.summary["health/perplexity"], rel=1e-4)

    with pytest.raises(crl.UserError, match="windows of up to 24"):
        crl.finetune(run, out=tmp_path / "b", encoder_args={"window": 25})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attn_implementation": "own/kernel"}))
    assert build_encoder(f"hf:{folder}").backbone.model.config._attn_implementation == "sdpa"
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(crl.UserError, match="needs code of its own, which is never run"):
        crl.pretrain(out=tmp_path / "b", **settings, **FP32)
    assert not (tmp_path / "ran").exists()
    shutil.rmtree(folder)
    assert same_weights(
        run.source().encoders().untrained.state_dict(), masked.encoder().state_dict()
    )


@pytest.mark.slow
def test_a_run_reruns_on_two_processes_and_hands_its_encoding_to_its_own_data(articles, tmp_path):
    settings = {"method": "quick_thoughts", "max_steps": 3, "optimizer.name": "sgd", **SMALL}
    one = crl.pretrain(data=articles, encoding="cp1252", out=tmp_path / "a", **settings)
    two = crl.pretrain(one.path / "config.yaml", out=tmp_path / "b", devices=2)
    torch.testing.assert_close(two.encoder().state_dict(), one.encoder().state_dict())
    assert two.summary["knn/top1"] == one.summary["knn/top1"]
    assert crl.pretrain(out=one.path).summary == one.summary
    for name, data, encoding in (("c", None, "cp1252"), ("d", articles, None)):
        later = crl.pretrain(init_from=one, data=data, epochs=0, out=tmp_path / name, **QUICK)
        assert (later.state.config.encoding, later.encoder().form) == (encoding, one.encoder().form)


def test_fine_tuning_fits_its_tokenizer_on_no_monitoring_document(tmp_path):
    words = [f"{a}{b}{c}" * 2 for a in "bdfg" for b in "aeiou" for c in "kl"]
    rows = [(f"{word} " * 5, n % 2) for n, word in enumerate(words)]
    table = write_csv(tmp_path / "set.csv", ["text", "label"], rows)
    run = crl.finetune(encoder="bag", data=table, out=tmp_path / "a", max_steps=1, **SMALL)
    corpus = load_corpus(table)
    learned = np.flatnonzero([len(ids) == 1 for ids in run.encoder().form.encode(words)])
    assert len(corpus.rows(Role.MONITOR)) > 0
    assert set(learned) == set(corpus.rows(Role.TRAIN)) - set(corpus.held_out_rows)


def test_distilbert_by_name_gives_its_own_features_and_guesses():
    name, text = "distilbert/distilbert-base-uncased", "The capital of France is Paris. It is big."
    try:
        hf_hub_download(name, "model.safetensors")
    except Exception as error:
        pytest.skip(f"cannot download {name}: {error!r}")
    encoder = build_encoder(f"hf:{name}").eval()
    ids, method = scoring_transform(encoder.form)(text)[None], MaskedText(encoder).eval()
    inputs = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state
    torch.testing.assert_close(encoder(ids), states.mean(dim=1))
    chosen = torch.arange(ids.shape[1])[None] == 3
    guess = method.guess(ids.masked_fill(chosen, method.mask), chosen).argmax(dim=1)
    assert encoder.form.decode(guess.tolist()) == "france"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data {articles}", "SimCLR needs images. For text, use --method quick_thoughts"),
        ("--data {photos} --method quick_thoughts", "needs text"),
        ("--data {photos} --encoder bag", "bag encodes text"),
        ("--data {articles} --labeled {photos} --method masked", "Give one kind"),
        ("--data {articles} --method masked --encoder resnet18", "resnet18 encodes images"),
        ("--data {articles} --method masked --encoder bag", "needs a transformer"),
        ("--data {articles} --method masked --method.decoder_depth 1", "is for images"),
        ("--data {articles} --method masked --image_size 32", "Text has no image_size"),
        ("--data {articles} --method masked --views.flip 0", "Views are for images"),
        ("--data {articles} --method masked --encoder_args.window 2", "leaves no room"),
        ("--data {articles} --method masked --encoder_args.size 2", "has no encoder_args.size"),
        ("--data {articles} --method masked --encoder hf:{articles}", "Cannot load"),
        ("--data {articles} --method masked --encoding utf-9", "Unknown encoding"),
        ("--data lines.csv --method quick_thoughts", "that have two sentences or more"),
        ("probe --data {articles} --encoder small_cnn", "small_cnn encodes images"),
        ("inspect --data {articles}", "needs images"),
    ],
)
def test_a_mistake_is_refused_before_training(
    articles, photos, tmp_path, monkeypatch, capsys, flags, message
):
    monkeypatch.chdir(tmp_path)
    write_csv(tmp_path / "lines.csv", ["text"], [[f"Line {n}."] for n in range(9)])
    assert main([*flags.format(articles=articles, photos=photos).split(), "--out", "a"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "a").exists()


def test_a_missing_extra_gives_the_command(articles, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(crl.UserError, match=r'pip install "\.\[text\]"'):
        crl.pretrain(data=articles, method="quick_thoughts", out=tmp_path)


@pytest.mark.slow
def test_quick_thoughts_learns_the_topics_of_news(real_data, tmp_path):
    run = crl.pretrain(data=real_data("bbc_news"), method="quick_thoughts", out=tmp_path, **QUICK)
    assert run.summary["fewshot/5"] > 0.92 > run.summary["untrained/fewshot/5"] + 0.25
    assert (run.summary["verdict"], run.summary["data/unreadable"]) == ("learning", 1)
