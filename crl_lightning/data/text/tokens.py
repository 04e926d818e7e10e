"""A source's tokens, made once and mapped from the cache."""

import array
import bisect
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np

from crl_lightning.data.decoding import cache
from crl_lightning.data.processes.progress import shown
from crl_lightning.files import atomic_write
from crl_lightning.imports import import_extra
from crl_lightning.networks import TextSpec
from crl_lightning.networks.text.spec import PAD

LONGEST_SENTENCE = 96  # tokens; one that is longer counts as several, and loses none
CHECKED_TOKENS = 4096  # the most of a document that an evaluation during training reads
_CHARACTERS_AT_ONCE, _PADDED_TOKENS = 2**20, 2**19
_SMALL_BYTES = 2**25
_FOOTER = 4  # numbers: of tokens, of sentences' bounds, of documents' bounds, of long sentences


@dataclass
class Tokens:
    """Sentence s is `ids[starts[s]:starts[s + 1]]`, and document d begins at sentence `firsts[d]`.

    `long` counts the sentences that were cut into several.
    """

    ids: cache.Mapped
    starts: cache.Mapped
    firsts: cache.Mapped
    long: int
    most: int | None = None  # of a document's tokens that `load` gives

    @cached_property
    def bounds(self) -> np.ndarray:
        """Where each document starts in `ids`, and then where the last one ends."""
        return self.starts.array[self.firsts.array]

    def padded(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return those spans of `ids` as [N, L], padded on the right to the longest."""
        batch = np.full((len(starts), (ends - starts).max(initial=1)), PAD, np.int32)
        for row, start, end in zip(batch, starts.tolist(), ends.tolist(), strict=True):
            row[: end - start] = self.ids.array[start:end]
        return batch

    def announce(self, rows: np.ndarray) -> None:
        """Do nothing, since tokens need no prefetching."""

    def load(self, rows: np.ndarray) -> np.ndarray:
        """Return the ids [N, L] of the documents at `rows`."""
        return self.padded(self.bounds[rows], self.bounds[rows] + self.lengths(rows))

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        """Return how many tokens `load` gives of each document."""
        return (self.bounds[rows + 1] - self.bounds[rows]).clip(0, self.most)

    def cuts(self, rows: np.ndarray, size: int) -> list[int]:
        """Return where batches of up to `size` rows start. Long documents get smaller ones."""
        cuts, longest = [0], 0
        for place, length in enumerate(self.lengths(rows).tolist()):
            count, longest = place - cuts[-1], max(longest, length)
            if count == size or (count and longest * (count + 1) > _PADDED_TOKENS):
                cuts.append(place)
                longest = length
        return cuts[: len(rows)]


def sentence_ids(texts: Sequence[str], form: TextSpec) -> list[list[list[int]]]:
    """Return each text's ids, without special tokens, in a list for each of its sentences."""
    if form.whole_documents:
        encodings = form.tokenizer.encode_batch(texts, add_special_tokens=False)
        return [
            _cut(text, each.ids, each.offsets) for text, each in zip(texts, encodings, strict=True)
        ]
    documents = [_sentences_of(text) for text in texts]
    encoded = iter(form.encode([each for document in documents for each in document]))
    return [list(itertools.islice(encoded, len(document))) for document in documents]


def _cut(text: str, ids: list[int], offsets: list[tuple[int, int]]) -> list[list[int]]:
    """Start a list at each token that reaches into a new sentence, beyond any leading space."""
    sentences = import_extra("sentencex").get_sentence_boundaries("en", text)
    starts = [s["end_index"] - len(words) for s in sentences if (words := s["text"].lstrip())]
    cuts = [bisect.bisect(offsets, start, key=lambda span: span[1]) for start in starts[1:]]
    return [ids[first:last] for first, last in itertools.pairwise([0, *cuts, len(ids)])]


def _sentences_of(text: str) -> list[str]:
    """Split a text into sentences. All but the first start with a space, as tokenizers need."""
    parts = (part.strip() for part in import_extra("sentencex").segment("en", text))
    return [" " * bool(place) + part for place, part in enumerate(filter(None, parts))]


def tokenized(source: str, hashes: np.ndarray, texts: Iterator[str], form: TextSpec) -> Tokens:
    """Return the tokens of `texts`, which have these `hashes` and are read only if they must be."""
    import_extra("sentencex")
    kind = f"tokens {hashlib.sha256(form.tokenizer_json.encode()).hexdigest()}"
    kind += " of whole documents" * form.whole_documents
    recipe = f"{version('sentencex')} {LONGEST_SENTENCE}".encode()
    with cache.entry(source, kind, recipe + hashes.tobytes()) as path:
        if not path.exists():
            with cache.writing():
                _write(path, shown(texts, len(hashes), "Tokenising"), form)
        footer = np.fromfile(path, np.int64, offset=path.stat().st_size - 8 * _FOOTER)
        ids, starts, firsts, long = footer.tolist()
        return Tokens(
            cache.Mapped(path, 0, np.dtype(np.int32), (ids,)),
            cache.Mapped(path, 4 * ids, np.dtype(np.int64), (starts,)),
            cache.Mapped(path, 4 * ids + 8 * starts, np.dtype(np.int64), (firsts,)),
            long,
        )


def _write(path: Path, texts: Iterable[str], form: TextSpec) -> None:
    starts, firsts, long = array.array("q", [0]), array.array("q", [0]), 0
    with atomic_write(path) as file:
        for documents in _batches(texts):
            cache.check_room(4 * _CHARACTERS_AT_ONCE, reserve=file.tell() > _SMALL_BYTES)
            for sentences in sentence_ids(documents, form):
                for ids in filter(None, sentences):
                    file.write(array.array("i", ids))
                    pieces, start = -(-len(ids) // LONGEST_SENTENCE), starts[-1]
                    starts.extend(start + len(ids) * (n + 1) // pieces for n in range(pieces))
                    long += pieces > 1
                firsts.append(len(starts) - 1)
        count = starts[-1] + 2 - starts[-1] % 2  # never empty, and what follows is aligned
        file.write(array.array("i", [PAD] * (count - starts[-1])))
        file.writelines([starts, firsts, array.array("q", [count, len(starts), len(firsts), long])])


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, characters = [], 0
    for text in texts:
        batch.append(text)
        if (characters := characters + len(text)) >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, characters = [], 0
    yield batch
