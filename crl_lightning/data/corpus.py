"""The images of one run, and what each may be used for."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from crl_lightning.data.catalog import Catalog, Rules, open_catalogs, source_name
from crl_lightning.data.near.search import NearCopies, find_near_copies
from crl_lightning.data.record import Role, SplitRecord
from crl_lightning.data.sources import Source, is_path
from crl_lightning.data.sources.listing import UNLABELED, Groups
from crl_lightning.data.spare import set_aside
from crl_lightning.data.splits import keep_divided_folders, split
from crl_lightning.data.text.documents import Documents
from crl_lightning.errors import UserError, require

log = logging.getLogger(__name__)

MAX_CLASSES = 25_000
_SPARE_SHARE, _MOST_SPARE = 0.05, 256
_FOLDER_CURE = "Put each class in its own folder, or add a label column."


@dataclass(frozen=True)
class Corpus:
    """Pretraining draws from `pretrain_rows` of `data`; scoring uses `labeled` by its `roles`.

    Of text, a few `spare_rows` of `data` are kept from pretraining too, to measure perplexity on.
    """

    data: Catalog
    pretrain_rows: np.ndarray
    groups: Groups | None
    labeled: Catalog
    roles: np.ndarray
    split: SplitRecord
    spare_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    def training_texts(self) -> Iterator[str]:
        """The documents that a tokenizer may be trained on, in an order that favours none."""
        rows = self.pretrain_rows
        return self.data.documents.texts(rows[np.argsort(self.data.hashes[rows], kind="stable")])

    @property
    def has_labels(self) -> bool:
        """Whether the encoder can be scored."""
        return len(self.rows(Role.REPORTED)) > 0

    def rows(self, *roles: Role) -> np.ndarray:
        """The rows of `labeled` with any of these roles."""
        return np.flatnonzero(np.isin(self.roles, roles))

    def unreported_rows(self) -> np.ndarray:
        """The rows of `data` on which to measure health: all of them if none may be trained on."""
        return self.pretrain_rows if len(self.pretrain_rows) else np.arange(len(self.data))

    def record(self, pretrained: bool) -> SplitRecord:
        """The split with the probe's training added, and the encoder's if `pretrained`."""
        used = self.labeled.hashes[self.rows(Role.TRAIN, Role.MONITOR, Role.VALIDATION)]
        split, rows = self.split, self.pretrain_rows if pretrained else self.pretrain_rows[:0]
        encoded = np.isin(split.hashes, self.data.hashes[rows])
        trained = split.trained | encoded | np.isin(split.hashes, used)
        return replace(split, trained=trained, encoded=split.encoded | encoded)

    def units(self, rows: np.ndarray) -> np.ndarray:
        """A number for each of `labeled`'s `rows`, which its copies and its groups share."""
        return self.split.units[np.searchsorted(self.split.hashes, self.labeled.hashes[rows])]

    def reported_but_seen(self) -> int:
        """How many reported images are trained on: themselves, their group or a near copy."""
        units, split = self.units(self.rows(Role.REPORTED)), self.split
        seen = np.hstack([split.units[split.trained], split.near_the_training_set()])
        return int(np.isin(units, seen).sum())

    def unreadable(self) -> set[tuple[str, str]]:
        """The images that this process has skipped so far, each after the name of its source."""
        ledgers = self.data.inputs.ledger, self.labeled.inputs.ledger
        return {(ledger.name, problem) for ledger in ledgers for problem in ledger.problems}

    def fingerprint(self) -> str:
        """Changes with any image, label, group or role, and not with where the files are."""
        arrays = [
            self.data.contents,
            self.pretrain_rows,
            self.labeled.contents,
            self.labeled.labels,
        ]
        arrays += [self.roles, *(self.groups[:2] if self.groups else ())]
        return hashlib.sha256(b"".join(a.astype("<i8").tobytes() for a in arrays)).hexdigest()


def load_corpus(
    data: Source | Catalog,
    labeled: Source | Catalog | None = None,
    *,
    use_groups: bool = False,
    split_seed: int = 0,
    inherited: SplitRecord | None = None,
    encoding: str | None = None,
    resumed: SplitRecord | None = None,
    earlier_data: Sequence[Catalog] = (),
    rules: Rules | None = None,
) -> Corpus:
    """Read and split the data.

    Args:
        data: The images to pretrain on.
        labeled: The images to score on; by default `data`, if its labels allow.
        use_groups: Whether training draws its pairs from groups: the `group` column, else classes.
        split_seed: Decides the splits that the data does not declare.
        inherited: An earlier run's split, which is kept.
        encoding: That of text files and tables; by default UTF-8.
        resumed: This run's own split, whose near copies are kept as they were found and joined.
        earlier_data: What an earlier run trained on, if it stored no signatures of that.
        rules: In place of `encoding`, all that decides how the sources are read.
    """
    inherited = inherited or SplitRecord.empty()
    rules = rules or Rules(encoding, levels=inherited.levels)
    rules = rules._replace(sign=resumed is None or not resumed.searched)

    def check_labels(scored: Catalog) -> None:
        require(not scored.doubt, f"{scored.name} {scored.doubt}")
        if labeled is not None:
            check_classes(scored)

    given = [data if labeled is None else labeled]
    given = given if is_same_source(data, labeled) else [data, *given]
    catalogs = open_catalogs(given, rules, check_last=check_labels)
    catalog, scored = catalogs[0], catalogs[-1]
    levels = (scored if scored.deep else catalog).levels
    groups, is_text = None, isinstance(catalog.inputs, Documents)
    require(
        is_text == isinstance(scored.inputs, Documents),
        f"One of {catalog.name} and {scored.name} is text, and the other images. Give one kind.",
    )
    if use_groups and not is_text:  # whose groups are its documents
        declared = catalog.groups.names and not catalog.groups_are_folders
        groups = catalog.groups if declared else catalog.classes_as_groups()
    if scored is catalog:
        scored, inherited = catalog, inherited = keep_divided_folders(catalog, inherited)
    else:
        catalog, inherited = keep_divided_folders(catalog, inherited)
        scored, inherited = keep_divided_folders(scored, inherited)

    if resumed is not None and resumed.searched:
        near = NearCopies.stored_in(resumed)
    else:
        others = [each for each in earlier_data if type(each.inputs) is type(catalog.inputs)]
        sources = [catalog] if scored is catalog else [catalog, scored]
        near = find_near_copies([*others, *sources], inherited)
        if resumed is not None:  # its split must not move
            pairs = np.hstack([inherited.hashes[inherited.near], near.pairs])
            near = near._replace(pairs=pairs, joined=np.zeros(pairs.shape[1], bool))

    def build(labels: np.ndarray) -> Corpus:
        roles = split(catalog, scored, labels, groups, inherited, split_seed, near)
        allowed = roles.data_roles <= (Role.TRAIN if roles.record.used_labels else Role.MONITOR)
        rows = np.flatnonzero(allowed)
        if groups is not None:
            rows = np.intersect1d(rows, groups.rows)
        spare = np.zeros(len(rows), bool)
        if is_text and (wanted := min(_MOST_SPARE, round(_SPARE_SHARE * len(rows)))):
            spare = set_aside(roles.record, catalog.hashes[rows], wanted, or_seen=False)
        parts = scored, roles.labeled_roles, replace(roles.record, levels=levels), rows[spare]
        return Corpus(catalog, rows[~spare], groups, *parts)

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


def is_same_source(data: Source | Catalog, labeled: Source | Catalog | None) -> bool:
    """Whether the labels come from `data` itself. Two objects of one class are not the same."""
    if labeled is None or labeled is data:
        return True
    return is_path(data) and source_name(data) == source_name(labeled)


def check_classes(catalog: Catalog, cure: str = _FOLDER_CURE) -> None:
    """Refuse labels that cannot be scored."""
    count = len(catalog.classes)
    found = f"only one class, {catalog.classes[0]!r}" if count else "no labels"
    require(
        count > 1,
        f"{catalog.name} has {found}; scoring needs two classes or more. {cure}",
    )
    require(
        count <= MAX_CLASSES,
        f"{catalog.name} has {count:,} classes; scoring takes at most {MAX_CLASSES:,}. "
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
