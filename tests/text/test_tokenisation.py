"""Training reads the ids that the exported tokenizer gives, unless an earlier release began it."""

import json
import pickle

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import crl_lightning as crl
from crl_lightning.data import load_corpus
from crl_lightning.data.indexing.data_index import open_index
from crl_lightning.data.text.tokens import sentence_ids
from crl_lightning.networks import TextSpec
from crl_lightning.networks.text.folder import as_folder
from crl_lightning.networks.text.transformer import Transformer
from tests.support import QUICK, briskly, text_encoder, write_csv

SENTENCES = ["Größe 猫 is xak.", "\n\nYek [MASK] the [SEP] of.", "  猫だ。", "犬だ。"]
DOCUMENT = "".join(SENTENCES)


@pytest.fixture(scope="module")
def encoder(articles):
    return text_encoder("transformer", load_corpus(articles))


@pytest.fixture(scope="module")
@briskly()
def run(articles, tmp_path_factory):
    settings = {"method": "masked", "max_steps": 1, "encoder_args": {"width": 16}, **QUICK}
    return crl.pretrain(data=articles, out=tmp_path_factory.mktemp("run"), **settings)


@pytest.fixture
def documents(tmp_path):
    return open_index(write_csv(tmp_path / "a.csv", ["text"], [[DOCUMENT]])).documents


def trained_on(documents, form):
    """The ids of each sentence of the one document."""
    tokens = documents.tokens(form)
    return [part.tolist() for part in np.split(tokens.ids.array, tokens.starts.array)[1:-1]]


def test_training_and_the_transform_have_the_ids_of_the_exported_tokenizer(
    run, documents, tmp_path
):
    exported = transformers.AutoTokenizer.from_pretrained(crl.export(run, out=tmp_path / "model"))
    encoder, transform = crl.load(run)
    sentences, expected = trained_on(documents, encoder.form), exported(f"{DOCUMENT}\n").input_ids
    assert [token for ids in sentences for token in ids] == expected[1:-1]
    assert transform(f"{DOCUMENT}\n").tolist() == expected[1:-1]
    assert list(map(encoder.form.decode, sentences)) == [
        " größe 猫 is xak.",
        " yek[MASK] the[SEP] of. ",
        "猫だ。",
        "犬だ。",
    ]


@given(st.lists(st.sampled_from([*SENTENCES, " ", "\n", ".", '"', "ﬁ", "İ", "😀", "\x1f", "A"])))
def test_cutting_into_sentences_neither_loses_nor_repeats_a_token(encoder, parts):
    (sentences,) = sentence_ids([text := "".join(parts)], encoder.form)
    assert [token for ids in sentences for token in ids] == encoder.form.encode([text])[0]


def test_a_run_of_an_earlier_release_keeps_its_tokenisation(run, documents, articles, tmp_path):
    checkpoint = torch.load(run.checkpoint_path, weights_only=True)
    del checkpoint["encoder"]["args"]["whole_documents"]
    torch.save(checkpoint, old := tmp_path / "old.ckpt")
    trained_on(documents, run.encoder().form)  # the same tokenizer's other ids are then cached
    with briskly():
        later = crl.pretrain(init_from=old, data=articles, epochs=0, out=tmp_path / "a", **QUICK)
    apart = [" größe 猫 is xak.", " yek [mask] the [sep] of.", " 猫だ。", " 犬だ。"]
    for source in (old, later):
        encoder, transform = crl.load(source)
        form = pickle.loads(pickle.dumps(encoder.form))
        assert list(map(form.decode, trained_on(documents, form))) == apart
        assert form.decode(transform(DOCUMENT).tolist()) == "".join(apart)
    crl.export(old, out=tmp_path / "model")
    facts = json.loads((tmp_path / "model.json").read_bytes())
    assert "each sentence apart" in facts["preprocessing"]["text"]


def test_an_export_whose_tokenizer_loads_with_other_ids_is_refused(encoder, monkeypatch):
    def save_splitting_marks(self, folder, *arguments):
        save(self, folder, *arguments)
        config = json.loads((file := folder / "tokenizer_config.json").read_bytes())
        file.write_text(json.dumps(config | {"split_special_tokens": True}))

    save = Transformer.save
    monkeypatch.setattr(Transformer, "save", save_splitting_marks)
    with pytest.raises(crl.UserError, match="its tokenizer gives other ids"):
        as_folder(encoder, None)


def test_roberta_keeps_its_line_breaks_and_spaces(documents):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name := "FacebookAI/roberta-base")
    except Exception as error:
        pytest.skip(f"cannot download {name}: {error!r}")
    form = TextSpec(tokenizer.backend_tokenizer.to_str(), 128)
    sentences, expected = trained_on(documents, form), tokenizer(DOCUMENT).input_ids[1:-1]
    assert [token for ids in sentences for token in ids] == expected
    assert [form.decode(ids).strip() for ids in sentences] == [s.strip() for s in SENTENCES]
