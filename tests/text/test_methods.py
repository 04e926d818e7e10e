"""The losses against brute force and against `transformers`, and the encoders' pooling."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st

from crl_lightning.data import load_corpus
from crl_lightning.losses import neighbor_loss, tiles
from crl_lightning.methods import MaskedText
from crl_lightning.networks import TextEncoder
from crl_lightning.networks.text import transformer
from crl_lightning.networks.text.transformer import Transformer
from tests.support import text_encoder


@pytest.fixture(scope="module")
def corpus(articles):
    return load_corpus(articles)


def ragged(lengths, width=None):
    shape = len(lengths), width or max(lengths)
    ids = torch.randint(4, 280, shape, generator=torch.Generator().manual_seed(0))
    return ids.where(torch.arange(shape[1]) < torch.tensor(lengths)[:, None], -1)


@given(st.lists(st.integers(2, 4), min_size=2, max_size=6), st.booleans())
def test_the_neighbours_share_the_target(lengths, tiled):
    torch.manual_seed(0)
    embeddings = torch.randn(4, len(lengths), 5, dtype=torch.float64, requires_grad=True)
    present = torch.arange(4)[:, None] < torch.tensor(lengths)
    places = present.nonzero()
    units = F.normalize(embeddings[present])
    adjacent = (places[:, None] - places).abs().eq(torch.tensor([1, 0])).all(dim=2).double()
    logits = (units @ units.T / 0.2).fill_diagonal_(-1e9)
    expected = F.cross_entropy(logits, adjacent / adjacent.sum(dim=1, keepdim=True))
    with pytest.MonkeyPatch.context() as patch:
        if tiled:
            patch.setattr(tiles, "TILE_SCORES", {"cpu": 0, "cuda": 0})
            patch.setattr(tiles, "_FEWEST_ROWS", 3)
        found = neighbor_loss(embeddings, present, 0.2)
    for ours, theirs in [
        (found, expected),
        [torch.autograd.grad(x, embeddings) for x in (found, expected)],
    ]:
        torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["bag", "gru", "transformer"])
def test_a_long_document_is_the_mean_of_its_windows_whatever_is_beside_it(corpus, name):
    encoder = text_encoder(name, corpus).eval()
    ids, room = ragged([3, 60, 0, 24]), encoder.form.room
    features, parts = encoder(ids), ids[1].split(room)
    expected = sum(len(part) * encoder(part[None])[0] for part in parts) / 60
    assert len(parts) == 3
    torch.testing.assert_close(features[1], expected)
    torch.testing.assert_close(features[0], encoder(ids[:1, :3])[0])
    assert not features[2].any()


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_the_masked_loss_and_its_gradient_are_those_of_transformers(corpus, kind, chunk_size):
    own = text_encoder("transformer", corpus)
    config = {"model_type": kind, "vocab_size": 320, "hidden_size": 8, "num_attention_heads": 2}
    config |= {"num_hidden_layers": 1, "intermediate_size": 8, "hidden_dim": 8, "pad_token_id": 0}
    encoder = TextEncoder(Transformer.from_config(config, own.backbone.special), own.form)
    method, ids, keys = MaskedText(encoder).eval(), ragged([22, 1, 9, 15, 20]), torch.arange(5)
    encoder.chunk_size, method.keys_of = chunk_size, lambda _: keys
    shown, chosen = method.blank(ids, keys)
    inputs = encoder.normalized(shown)
    assert (inputs[:, 0] == 1).all() and inputs[range(5), [23, 2, 10, 16, 21]].tolist() == [2] * 5
    labels = F.pad(ids.where(chosen, -100), (1, 1), value=-100)
    theirs = encoder.backbone.model(inputs.clamp(min=0), inputs >= 0, labels=labels).loss
    ours, weights = method.compute_loss(ids[None]), list(encoder.parameters())
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, weights) for loss in (ours, theirs)))


def test_the_rates_are_berts_and_those_of_transformers_collator(corpus, tmp_path):
    encoder = text_encoder("transformer", corpus)
    method, ids = MaskedText(encoder), ragged([22, 10, 15] * 4000)
    encoder.backbone.save(tmp_path, encoder.form)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    torch.manual_seed(0)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    inputs, labels = collator.torch_mask_tokens(ids.clamp(min=0), special_tokens_mask=ids < 0)
    for shown, chosen in (method.blank(ids, torch.arange(len(ids))), (inputs, labels != -100)):
        assert not chosen[ids < 0].any() and torch.equal(
            shown[~chosen].clamp(0), ids[~chosen].clamp(0)
        )
        blank, same = shown[chosen] == method.mask, shown[chosen] == ids[chosen]
        luck = 0.1 / method.vocabulary  # a random token can be the mask, or the same one
        cases = (chosen[ids >= 0], 0.15), (blank, 0.8 + luck), (same, 0.1 + luck)
        for events, rate in cases:
            assert abs(events.float().mean() - rate) < 4 * (rate * (1 - rate) / len(events)) ** 0.5
    chosen = method.blank(ragged([1, 2, 22] * 500), torch.arange(1500)).chosen
    assert chosen.any(dim=1).all() and (chosen[2::3].float().mean(dim=0) - 0.15).abs().max() < 0.07


@pytest.mark.parametrize("family", transformer._TAKE_SQUARE_MASKS)
def test_a_square_mask_gives_the_librarys_own_states(family):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    model = transformer.Transformer.from_config({"model_type": family, **sizes}, {}).eval()
    ids = torch.tensor([[5, 6, 7, 8], [9, 10, -1, -1]])
    assert model._inputs(ids)["attention_mask"].ndim == 4
    for row, features in zip(ids, model(ids), strict=True):
        expected = model.model.base_model(row[row >= 0][None])[0][0].mean(dim=0)
        torch.testing.assert_close(features, expected)
