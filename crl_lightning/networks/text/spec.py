"""What a text encoder takes: a tokenizer's ids, a window at a time."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from crl_lightning.errors import require
from crl_lightning.imports import import_extra

PAD = -1  # pads a batch on the right; no vocabulary has it
_TRAINING_CHARACTERS, _LONG_WORD = 2**26, re.compile(r"\S{100}")
SPECIAL = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}


@dataclass(frozen=True)
class TextSpec:
    """A tokenizer, as the JSON of `tokenizers`, and the most tokens in one forward pass.

    With `whole_documents`, a document has the ids that the tokenizer gives it anywhere else. Runs
    of version 0.5.0 and earlier tokenise each sentence apart, and read a "[MASK]" as plain text.
    """

    tokenizer_json: str
    window: int
    whole_documents: bool = True

    def __post_init__(self) -> None:
        require(self.room > 0, f"encoder_args.window is {self.window}, which leaves no room.")

    @cached_property
    def tokenizer(self) -> Any:
        """The `tokenizers.Tokenizer`, with padding and truncation turned off."""
        tokenizer = import_extra("tokenizers").Tokenizer.from_str(self.tokenizer_json)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = not self.whole_documents
        return tokenizer

    @cached_property
    def marks(self) -> tuple[list[int], list[int]]:
        """The special ids that go before a window's tokens, such as CLS, and after them."""
        sample = self.tokenizer.encode("a")
        own = [place for place, mark in enumerate(sample.special_tokens_mask) if not mark]
        return sample.ids[: own[0]], sample.ids[own[-1] + 1 :]

    @property
    def room(self) -> int:
        """How many tokens of text fit in a window beside the special tokens."""
        return self.window - sum(map(len, self.marks))

    @property
    def text_steps(self) -> str:
        """How a document reaches the tokenizer, in words for an export's description."""
        cleaning = "strip the ends; end lines with LF; normalise to NFC"
        apart = "; tokenise each sentence apart, after one space, with special tokens read as text"
        return cleaning if self.whole_documents else cleaning + apart

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids, without special tokens."""
        found = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [each.ids for each in found]

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`, as the tokenizer has normalised it."""
        return str(self.tokenizer.decode([i for i in ids if i != PAD], skip_special_tokens=False))

    def __str__(self) -> str:
        return f"windows of {self.window} tokens, of {self.tokenizer.get_vocab_size():,} kinds"

    def __getstate__(self) -> dict[str, Any]:
        return asdict(self)


def train_tokenizer(texts: Iterable[str], vocabulary: int, marked: bool) -> str:
    """Train a lower-case byte-level BPE tokenizer. If `marked`, it adds CLS and SEP.

    It reads any script, and unlike WordPiece it trains deterministically, so all nodes agree.
    """
    library = import_extra("tokenizers")
    tokenizer, steps = library.Tokenizer(library.models.BPE()), library.normalizers
    one_space = steps.Replace(library.Regex(r"\s+"), " ")
    tokenizer.normalizer = steps.Sequence(
        [steps.NFKC(), steps.Lowercase(), one_space, steps.Strip()]
    )
    tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = library.decoders.ByteLevel()
    trainer = library.trainers.BpeTrainer(
        vocab_size=vocabulary,
        min_frequency=2,
        special_tokens=list(SPECIAL.values()),
        initial_alphabet=library.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_sample(texts), trainer)
    if marked:
        marks = [(mark, tokenizer.token_to_id(mark)) for mark in ("[CLS]", "[SEP]")]
        tokenizer.post_processor = library.processors.TemplateProcessing(
            single="[CLS] $A [SEP]", special_tokens=marks
        )
    return str(tokenizer.to_str())


def _sample(texts: Iterable[str]) -> Iterator[str]:
    """Yield the first texts, with very long words cut up, since those take quadratic time."""
    characters = 0
    for text in texts:
        yield _LONG_WORD.sub(r"\g<0> ", text)
        if (characters := characters + len(text)) > _TRAINING_CHARACTERS:
            return
