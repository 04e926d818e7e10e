"""The images of one run, and what each may be used for."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from crl_lightning.data.indexing.data_index import DataIndex, Rules, open_indexes, source_name
from crl_lightning.data.near.search import NearCopies, find_near_copies
from crl_lightning.data.sources import Source, is_path
from crl_lightning.data.sources.listing import UNLABELED, Groups
from crl_lightning.data.splitting.held_out import set_aside
from crl_lightning.data.splitting.record import Role, SplitRecord
from crl_lightning.data.splitting.splits import keep_divided_folders, split
from crl_lightning.data.text.documents import Documents
from crl_lightning.errors import UserError, require

log = logging.getLogger(__name__)

MAX_CLASSES = 25_000
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 256
_FOLDER_ADVICE = "Put each class in its own folder, or add a label column."


@dataclass(frozen=True)
class Corpus:
    """Pretraining draws from `pretrain_rows` of `data`; scoring uses `labeled` by its `roles`.

    Of text, a few `held_out_rows` of `data` are not trained on, to measure perplexity.
    """

    data: DataIndex
    pretrain_rows: np.ndarray
    groups: Groups | None
    labeled: DataIndex
    roles: np.ndarray
    split: SplitRecord
    held_out_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    def training_texts(self) -> Iterator[str]:
        """Yield the documents that a tokenizer may be trained on, in the order of their hashes."""
        rows = self.pretrain_rows
        return self.data.documents.texts(rows[np.argsort(self.data.hashes[rows], kind="stable")])

    @property
    def has_labels(self) -> bool:
        """Whether the encoder can be scored."""
        return len(self.rows(Role.TEST)) > 0

    def rows(self, *roles: Role) -> np.ndarray:
        """Return the rows of `labeled` with any of these roles."""
        return np.flatnonzero(np.isin(self.roles, roles))

    def rows_for_health(self) -> np.ndarray:
        """Return the rows of `data` for health metrics: the training rows, or all if none is."""
        return self.pretrain_rows if len(self.pretrain_rows) else np.arange(len(self.data))

    def record(self, pretrained: bool) -> SplitRecord:
        """Return the split, marking what a probe trains on and, if `pretrained`, the encoder."""
        used = self.labeled.hashes[self.rows(Role.TRAIN, Role.MONITOR, Role.VALIDATION)]
        split, rows = self.split, self.pretrain_rows if pretrained else self.pretrain_rows[:0]
        encoded = np.isin(split.hashes, self.data.hashes[rows])
        trained = split.trained | encoded | np.isin(split.hashes, used)
        return replace(split, trained=trained, encoded=split.encoded | encoded)

    def units(self, rows: np.ndarray) -> np.ndarray:
        """Return a number for each of `labeled`'s `rows`, shared by its copies and its groups."""
        return self.split.units[np.searchsorted(self.split.hashes, self.labeled.hashes[rows])]

    def test_examples_seen(self) -> int:
        """Count the test images that are trained on: themselves, their group or a near copy."""
        units, split = self.units(self.rows(Role.TEST)), self.split
        seen = np.hstack([split.units[split.trained], split.near_the_training_set()])
        return int(np.isin(units, seen).sum())

    def unreadable(self) -> set[tuple[str, str]]:
        """Return the source's name and the problem of each image skipped by this process."""
        ledgers = self.data.inputs.ledger, self.labeled.inputs.ledger
        return {(ledger.name, problem) for ledger in ledgers for problem in ledger.problems}

    def fingerprint(self) -> str:
        """Return a hash of the images, labels, groups and roles, but not of the files' paths."""
        data, labeled = self.data, self.labeled
        arrays = [data.contents, self.pretrain_rows, labeled.contents, labeled.labels]
        arrays += [self.roles, *(self.groups[:2] if self.groups else ())]
        return hashlib.sha256(b"".join(a.astype("<i8").tobytes() for a in arrays)).hexdigest()


def load_corpus(
    data: Source | DataIndex,
    labeled: Source | DataIndex | None = None,
    *,
    use_groups: bool = False,
    split_seed: int = 0,
    inherited: SplitRecord | None = None,
    encoding: str | None = None,
    resumed: SplitRecord | None = None,
    earlier_data: Sequence[DataIndex] = (),
    rules: Rules | None = None,
) -> Corpus:
    """Read and split the data.

    Args:
        data: The images to pretrain on.
        labeled: The images to score on; by default `data`, if its labels allow.
        use_groups: Whether training draws its pairs from groups: the `group` column, else classes.
        split_seed: Decides the splits that the data does not declare.
        inherited: An earlier run's split, which is kept.
        encoding: The encoding of text files and tables; by default UTF-8.
        resumed: This run's own split, whose near copies are kept as they were found and joined.
        earlier_data: What an earlier run trained on, if it stored no signatures of that.
        rules: In place of `encoding`, all that decides how the sources are read.
    """
    inherited = inherited or SplitRecord.empty()
    rules = rules or Rules(encoding, levels=inherited.levels)
    rules = rules._replace(sign=resumed is None or not resumed.searched)

    def check_labels(scored: DataIndex) -> None:
        require(not scored.doubt, f"{scored.name} {scored.doubt}")
        if labeled is not None:
            check_classes(scored)

    given = [data if labeled is None else labeled]
    given = given if is_same_source(data, labeled) else [data, *given]
    data_indexes = open_indexes(given, rules, check_last=check_labels)
    data_index, scored = data_indexes[0], data_indexes[-1]
    levels = (scored if scored.deep else data_index).levels
    groups, is_text = None, isinstance(data_index.inputs, Documents)
    require(
        is_text == isinstance(scored.inputs, Documents),
        f"One of {data_index.name} and {scored.name} is text, and the other images. Give one kind.",
    )
    if use_groups and not is_text:  # the groups of text are its documents
        declared = data_index.groups.names and not data_index.groups_are_folders
        groups = data_index.groups if declared else data_index.classes_as_groups()
    if scored is data_index:
        scored, inherited = data_index, inherited = keep_divided_folders(data_index, inherited)
    else:
        data_index, inherited = keep_divided_folders(data_index, inherited)
        scored, inherited = keep_divided_folders(scored, inherited)

    if resumed is not None and resumed.searched:
        near = NearCopies.stored_in(resumed)
    else:
        others = [each for each in earlier_data if type(each.inputs) is type(data_index.inputs)]
        sources = [data_index] if scored is data_index else [data_index, scored]
        near = find_near_copies([*others, *sources], inherited)
        if resumed is not None:  # its split must not move
            pairs = np.hstack([inherited.hashes[inherited.near], near.pairs])
            near = near._replace(pairs=pairs, joined=np.zeros(pairs.shape[1], bool))

    def build(labels: np.ndarray) -> Corpus:
        roles = split(data_index, scored, labels, groups, inherited, split_seed, near)
        allowed = roles.data_roles <= (Role.TRAIN if roles.record.used_labels else Role.MONITOR)
        rows = np.flatnonzero(allowed)
        if groups is not None:
            rows = np.intersect1d(rows, groups.rows)
        held = np.zeros(len(rows), bool)
        if is_text and (wanted := min(_MOST_HELD_OUT, round(_HELD_OUT_SHARE * len(rows)))):
            held = set_aside(roles.record, data_index.hashes[rows], wanted, or_seen=False)
        parts = scored, roles.labeled_roles, replace(roles.record, levels=levels), rows[held]
        return Corpus(data_index, rows[~held], groups, *parts)

    try:
        check_classes(scored)
        corpus = build(scored.labels)
        require(
            corpus.has_labels,
            f"No image of {scored.name} can be held out: each class is one image, or one group "
            "with its copies. Add images, or declare a test split.",
        )
    except UserError as error:
        if labeled is not None:
            raise
        if scored.classes:  # nobody asked for scores, so pretraining goes on without them
            log.warning("The encoder will not be scored. %s", error)
        return build(np.full(len(scored), UNLABELED))
    _check_training_classes(corpus)
    return corpus


def is_same_source(data: Source | DataIndex, labeled: Source | DataIndex | None) -> bool:
    """Return whether the labels come from `data` itself, or from the same path."""
    if labeled is None or labeled is data:
        return True
    return is_path(data) and source_name(data) == source_name(labeled)


def check_classes(data_index: DataIndex, advice: str = _FOLDER_ADVICE) -> None:
    """Refuse labels that cannot be scored."""
    count = len(data_index.classes)
    found = f"only one class, {data_index.classes[0]!r}" if count else "no labels"
    require(
        count > 1,
        f"{data_index.name} has {found}; scoring needs two classes or more. {advice}",
    )
    require(
        count <= MAX_CLASSES,
        f"{data_index.name} has {count:,} classes; scoring takes at most {MAX_CLASSES:,}. "
        "Give a smaller labelled set.",
    )


def _check_training_classes(corpus: Corpus) -> None:
    labeled = corpus.labeled
    trainable = labeled.labels[corpus.rows(Role.TRAIN, Role.MONITOR)]
    missing = [labeled.classes[i] for i in np.setdiff1d(np.arange(len(labeled.classes)), trainable)]
    require(
        not missing,
        f"{labeled.name}: every image of class {', '.join(map(repr, missing[:5]))} is held out "
        "(val, test, or a copy or group mate of those). Add training images or fix its name.",
    )
