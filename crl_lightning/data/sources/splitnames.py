"""The names that people give to the training, validation and test sets."""

import re
import unicodedata
from collections.abc import Iterable

from crl_lightning.data.sources.listing import SPLIT_NAMES, Declared

UNLABELED_NAMES = {"unlabeled", "unlabelled", "unsup", "unsupervised"}
_SPLIT_WORDS = SPLIT_NAMES | {"dev": Declared.VAL, "eval": Declared.VAL}
_FILLERS = {"set", "data", "dataset", "split", "folder", "files"}
IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages"}
_WORD = re.compile(rf"({'|'.join(_SPLIT_WORDS)})(?=(?:set|data)\b)|([a-z]+)")


def words_of(name: str) -> list[str]:
    """Return the words of a name such as `seg_train`, `val2017`, `TestSet` or `trainset`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", " ", name).lower()
    return [split or other for split, other in _WORD.findall(spaced)]


def subject_of(name: str) -> frozenset[str]:
    """Return the words of a name that are neither a split nor a filler such as `set`."""
    return frozenset(words_of(name)).difference(_SPLIT_WORDS, _FILLERS)


def split_in(name: str) -> Declared | None:
    """Return the split that a name mentions, unless it mentions none or several."""
    splits = {_SPLIT_WORDS[word] for word in words_of(name) if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def split_of_cell(value: str) -> Declared | None:
    """Return the split that a table's cell names. Blank and unlabelled rows are for training."""
    value = unicodedata.normalize("NFKC", value)  # as typed on an East Asian keyboard
    if not value or value.lower() in UNLABELED_NAMES:
        return Declared.TRAIN
    return None if subject_of(value) else split_in(value)


def matching_splits(siblings: Iterable[str]) -> dict[str, Declared]:
    """Return the folders that are the training set and the held-out sets of one family.

    `seg_train` beside `seg_test` are. The classes `bullet_train` and `test_tube` are not.
    """
    families: dict[frozenset[str], dict[str, Declared]] = {}
    for name in siblings:
        if (split := split_in(name)) is not None:
            families.setdefault(subject_of(name) - IMAGE_WORDS, {})[name] = split
    return {
        name: split
        for family in families.values()
        if min(family.values()) == Declared.TRAIN < max(family.values())
        for name, split in family.items()
    }
