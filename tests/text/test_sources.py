"""Documents as people save them, and their tokens."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from crl_lightning import UserError
from crl_lightning.data import (
    LatentClassDataModule,
    NeighborDataModule,
    SupervisedDataModule,
    UnlabeledDataModule,
    load_corpus,
)
from crl_lightning.data.indexing.data_index import Rules, open_index
from crl_lightning.data.modules.labeled import scoring_loader
from crl_lightning.data.splitting.record import Role
from crl_lightning.data.text import tokens as token_cache
from crl_lightning.data.text.documents import TextTransform
from crl_lightning.networks.text.spec import train_tokenizer
from tests.support import label_names, text_encoder, write_csv

TEXTS = ['Größe, "so" he said.\n\nA second line.', "猫 is a cat; =1+1.", "Long. " * 30_000]
LABELS = ["a", "b", "a"]


@pytest.fixture(scope="module")
def corpus(articles):
    return load_corpus(articles)


@pytest.fixture(scope="module")
def form(corpus):
    return text_encoder("transformer", corpus).form


def texts_of(data_index):
    return list(data_index.documents.texts(np.arange(len(data_index))))


@pytest.mark.parametrize(
    ("stored", "told", "newline"),
    [("utf-8", None, "\n"), ("utf-8-sig", None, "\r\n"), ("gb18030", "gb18030", "\r")],
)
def test_every_kind_of_source_gives_the_same_documents(tmp_path, stored, told, newline):
    rows = [(text.replace("\n", newline), label) for text, label in zip(TEXTS, LABELS, strict=True)]
    for index, (text, label) in enumerate(rows):
        (folder := tmp_path / "folder" / label).mkdir(parents=True, exist_ok=True)
        (folder / f"{index}.TXT").write_bytes(text.encode(stored))
    for name in ("README.txt", "a/0.json", "b/1.json", "a/2.json"):
        (tmp_path / "folder" / name).write_text("Not a document.")
    table = write_csv(tmp_path / "a.csv", ["Text ", "label"], rows)
    table.write_bytes(table.read_bytes().decode().encode(stored))
    lines = [json.dumps({"text": t, "label": label}, ensure_ascii=False) for t, label in rows]
    (tmp_path / "a.jsonl").write_bytes((newline * 2).join(lines).encode(stored))
    expected = sorted(zip(map(str.strip, TEXTS), LABELS, strict=True))
    for name in ("folder", "a.csv", "a.jsonl"):
        data_index = pickle.loads(
            pickle.dumps(open_index(tmp_path / name, rules=Rules(encoding=told)))
        )
        assert sorted(zip(texts_of(data_index), label_names(data_index), strict=True)) == expected


def test_odd_documents_are_handled_and_counted(tmp_path, form, caplog):
    files = {"empty": b"", "blank": b" \r\n", "one": b"Only one.", "two": b"One. Two."}
    files |= {"line": b"xak " * 5000, "latin": b"caf\xe9", "wide": "Hi".encode("utf-16-le")}
    for name, content in files.items():
        (tmp_path / f"{name}.txt").write_bytes(content)
    documents = open_index(tmp_path).documents
    assert [documents.name(row) for row in range(3)] == ["line.txt", "one.txt", "two.txt"]
    assert "latin.txt (not utf-8)" in caplog.text and "wide.txt (it holds null" in caplog.text
    assert documents.oddities(form) == {"data/empty": 2, "data/one_sentence": 1, "data/long": 1}
    tokens = documents.tokens(form)
    assert np.diff(tokens.starts.array).max() <= token_cache.LONGEST_SENTENCE
    assert form.decode(tokens.load(np.array([0]))[0]).split() == ["xak"] * 5000
    for index in range(9):
        (tmp_path / f"{index}.txt").write_bytes(b"\xff")
    with pytest.raises(UserError, match=r"(?s)11 of the 16 documents.*--encoding"):
        open_index(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2 is not a JSON object with a text"),
        ("a.jsonl", b'[{"text": "a"}]', "line 1 is not a JSON object"),
        ("a.jsonl", b'{"text": ["a"]}', "text must be a string"),
        ("a.jsonl", b'{"text": "a", "split": "fold2"}', "use train, val or test"),
        ("a.csv", b"text\ncaf\xe9\n", "give its --encoding"),
        ("a.csv", b"text,label\nyes, it is,a\n", "Put quotes around"),
        ("a.csv", b"text,label\n,a\n", "holds no text"),
        ("a.tsv", b'text\nfine, this\n"Great" film\n', "at line 3"),
        ("a.tsv", b'label\ttext\na\t"Open\nb\tshut"\n', "line 2 opens a quote"),
    ],
)
def test_an_ambiguous_file_names_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        open_index(tmp_path / name)


def test_copies_and_groups_of_held_out_documents_are_not_trained_on(corpus, tmp_path):
    texts = texts_of(corpus.data)
    held = {texts[row] for row in corpus.rows(Role.TEST)}
    rows = [("  " + text.upper().replace(" ", "\t"), index) for index, text in enumerate(texts)]
    rows += [(f"A mate of {index}. Yes.", index) for index in range(len(texts))]
    other = load_corpus(write_csv(tmp_path / "a.csv", ["text", "group"], rows), corpus.labeled)
    used = {row % len(texts) for row in (*other.pretrain_rows, *other.held_out_rows)}
    hidden = {texts[row] for row in other.rows(Role.TEST)}
    assert len(hidden) == len(held) and {texts[row] for row in used} == set(texts) - hidden
    spare = other.held_out_rows % len(texts)
    assert len(spare) and not np.isin(other.pretrain_rows % len(texts), spare).any()


def test_tokens_are_made_once_and_follow_the_text(articles, form, tmp_path, cache_dir, monkeypatch):
    folder = shutil.copytree(articles, tmp_path / "copy")
    documents = open_index(folder).documents
    first = documents.tokens(form)
    assert isinstance(first.ids.array.base, np.memmap)
    assert first.load(np.array([5]))[0].tolist() == TextTransform(form)(documents.text(5)).tolist()
    with monkeypatch.context() as patch:
        patch.setattr(token_cache, "_write", None)
        assert np.array_equal(open_index(folder).documents.tokens(form).ids.array, first.ids.array)
    (folder / "ant/000.txt").write_text("Another text.")
    changed = open_index(folder).documents.tokens(form)
    assert form.decode(changed.load(np.array([0]))[0]) == " another text."
    with pytest.raises(UserError, match="has changed"):
        documents.text(0)


def test_a_long_document_has_a_batch_to_itself_and_checks_read_its_start(form, tmp_path):
    rows = [["xak " * (200_000 if n == 2 else 3 + n)] for n in range(70)]
    data_index = open_index(write_csv(tmp_path / "a.csv", ["text"], rows))
    whole, brief = (
        [
            batch.inputs.shape
            for batch in scoring_loader(data_index, np.arange(70), form, "cpu", brief=b)
        ]
        for b in (False, True)
    )
    assert whole == [(2, 4), (2, 200_000), (64, 70), (2, 72)]
    assert brief == [(64, 4096), (6, 72)]


def test_spare_documents_are_never_ones_that_the_encoder_has_seen(corpus, tmp_path):
    record, texts = corpus.record(pretrained=True), texts_of(corpus.data)
    assert np.array_equal(
        load_corpus(corpus.data, inherited=record).held_out_rows, corpus.held_out_rows
    )
    rows = [[texts[row]] for row in corpus.pretrain_rows]
    seen = load_corpus(write_csv(tmp_path / "a.csv", ["text"], rows), inherited=record)
    assert (len(corpus.held_out_rows), len(seen.held_out_rows)) == (4, 0)


def test_the_tokenizer_is_reproducible(corpus, form):
    assert train_tokenizer(corpus.training_texts(), 320, True) == form.tokenizer_json


def epoch(data):
    return [data.on_after_batch_transfer(batch, 0).views for batch in data.train_dataloader()]


def decoded(form, views):
    return [[form.decode(ids) for ids in example] for example in views.transpose(0, 1).tolist()]


@given(st.integers(2, 5), st.integers(0, 9))
def test_a_run_of_sentences_never_crosses_a_documents_end(corpus, form, span, seed):
    data = NeighborDataModule(corpus, form=form, span=span, batch_size=64, seed=seed)
    documents = [" " + text.lower() for text in corpus.training_texts()]
    for run in decoded(form, epoch(data)[0]):
        assert run[0] and run[1]
        found = [text for text in documents if "".join(run) in text]
        assert found and (all(run) or any(text.endswith("".join(run)) for text in found))
    assert len(data.sampler.rows) == sum(text.count(".") - 1 for text in documents)


def test_latent_classes_are_documents_and_not_topics(articles, form):
    data = LatentClassDataModule(articles, form=form, block_size=2, batch_size=32)
    documents = [" " + text.lower() for text in data.corpus.training_texts()]
    for example in decoded(form, epoch(data)[0]):
        assert any(all(sentence in text for sentence in example) for text in documents)
    assert not data.corpus.split.used_labels


def test_windows_cover_every_token_once_and_views_stay_inside_a_document(corpus, form):
    data = UnlabeledDataModule(corpus, form=form, views_per_image=1)
    data.batch_size = len(data.sampler.rows)
    (ids,) = epoch(data)
    whole = torch.from_numpy(corpus.data.documents.tokens(form).load(corpus.pretrain_rows))
    assert ids.shape[2] <= form.room < whole.shape[1]
    assert torch.equal(ids[ids >= 0].bincount(), whole[whole >= 0].bincount())
    supervised = SupervisedDataModule(corpus, form=form)
    batch = supervised.on_after_batch_transfer(next(iter(supervised.train_dataloader())), 0)
    views, labels = batch.views, batch.labels
    texts = [" " + text.lower() for text in texts_of(corpus.labeled)]
    owners = [next(n for n, t in enumerate(texts) if view in t) for (view,) in decoded(form, views)]
    assert corpus.labeled.labels[owners].tolist() == labels.tolist()
    assert not all(
        texts[n].startswith(v) for n, (v,) in zip(owners, decoded(form, views), strict=True)
    )
