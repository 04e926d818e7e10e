"""The documents of a source, and what identifies them."""

import logging
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from crl_lightning.data.indexing.inputs import Inputs
from crl_lightning.data.indexing.scan import content_hash
from crl_lightning.data.indexing.unreadable import Ledger
from crl_lightning.data.near.documents import signature
from crl_lightning.data.processes.progress import shown
from crl_lightning.data.sources.texts import TextItems
from crl_lightning.data.splitting.record import SIGNATURE_BYTES
from crl_lightning.data.text.tokens import CHECKED_TOKENS, Tokens, sentence_ids, tokenized
from crl_lightning.errors import UserError, brief, require
from crl_lightning.networks import TextSpec
from crl_lightning.networks.text.models import NAMES, is_text_model
from crl_lightning.networks.text.spec import PAD

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Documents(Inputs):
    """A source's readable, non-empty documents. `sizes` [N] holds their lengths in characters.

    `hashes` are of their text, and `likenesses` are hashes that ignore case and spacing.
    """

    items: TextItems
    hashes: np.ndarray
    likenesses: np.ndarray
    empty: int
    _tokens: dict[tuple[str, bool], Tokens] = field(default_factory=dict)

    largest_batch = 32

    @classmethod
    def read(cls, name: str, items: TextItems, signing: bool = False) -> Documents:
        """Read each of the source's items once. With `signing`, they get their signatures too."""
        ledger, problems = Ledger(name, len(items), "documents"), []
        facts = np.zeros((len(items), 3), np.int64)
        signed = np.zeros((len(items), SIGNATURE_BYTES), np.int8)
        for index in shown(range(len(items)), len(items), "Checking documents"):
            try:
                text = _clean(items.text(index))
                likeness = _likeness(text)
                facts[index] = len(text), content_hash(text.encode()), content_hash(likeness)
                if signing:
                    signed[index] = signature(likeness)
            except (OSError, ValueError) as error:
                problems.append(f"{items.name(index)} ({brief(error)})")
                if len(problems) > ledger.limit:
                    break
        ledger.add(problems)
        kept = np.flatnonzero(facts[:, 0])
        require(len(kept), f"Every document of {name} is empty. Add some text.")
        if empty := len(items) - len(kept) - len(problems):
            log.warning("Skipping %d empty of %d documents.", empty, len(items))
        sizes, hashes, likenesses = facts[kept].T
        return cls(items, kept, sizes, ledger, hashes, likenesses, empty, signatures=signed[kept])

    def text(self, row: int) -> str:
        """Return a document's text, and refuse one that has changed since it was indexed."""
        try:
            text = _clean(self.items.text(self.indices.item(row)))
            if content_hash(text.encode()) != self.hashes[row]:
                raise ValueError("its text is another")
        except (OSError, ValueError) as error:
            raise UserError(
                f"{self.name(row)} has changed since this command began ({brief(error)}). "
                "Run it again."
            ) from error
        return text

    def texts(self, rows: np.ndarray) -> Iterator[str]:
        """Yield the texts of `rows`."""
        return map(self.text, rows.tolist())

    def sign(self, rows: np.ndarray) -> np.ndarray:
        """Return the signatures of `rows`, by reading them again."""
        return np.array([signature(_likeness(text)) for text in self.texts(rows)])

    def tokens(self, form: TextSpec) -> Tokens:
        """Return all the documents' tokens, from the cache if they are there."""
        if (key := (form.tokenizer_json, form.whole_documents)) not in self._tokens:
            texts = self.texts(np.arange(len(self)))
            self._tokens[key] = tokenized(self.ledger.name, self.hashes, texts, form)
        return self._tokens[key]

    @property
    def at_hand(self) -> bool:
        return True

    def usual_size(self, encoder: str, device: str, asked: int | None) -> None:
        require(
            is_text_model(encoder),
            f"{self.ledger.name} is text, and {encoder} encodes images. Use {NAMES}.",
        )
        require(asked is None, "Text has no image_size. Its length is --encoder_args.window.")

    def volume(self, rows: np.ndarray, form: TextSpec) -> int:
        return int(self.tokens(form).lengths(rows).clip(0, CHECKED_TOKENS).sum())

    def oddities(self, form: TextSpec) -> dict[str, int]:
        tokens = self.tokens(form)
        single = int((np.diff(tokens.firsts.array) == 1).sum())
        return {"data/empty": self.empty, "data/one_sentence": single, "data/long": tokens.long}


@dataclass(frozen=True)
class TextTransform:
    """Converts a document to its ids [L]. To batch several, pad them on the right with -1."""

    form: TextSpec

    def __call__(self, text: str) -> torch.Tensor:
        (sentences,) = sentence_ids([_clean(text)], self.form)
        return torch.tensor([token for ids in sentences for token in ids] or [PAD])


def _clean(text: str) -> str:
    """Normalise a text, so that it is the same however an editor saved it."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise ValueError("it holds null bytes, as UTF-16 and binary files do")
    return unicodedata.normalize("NFC", text.strip())


def _likeness(text: str) -> bytes:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).encode()
