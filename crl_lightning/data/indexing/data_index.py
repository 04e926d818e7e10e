"""A source, read into arrays with one row for each readable image or document."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import numpy as np

from crl_lightning.augment.config import SMALL_IMAGE_SIZE
from crl_lightning.data.decoding import cache
from crl_lightning.data.decoding.levels import UNDECIDED, Levels
from crl_lightning.data.decoding.ranges import settle_levels
from crl_lightning.data.decoding.store import Store
from crl_lightning.data.indexing.images import Images
from crl_lightning.data.indexing.inputs import Inputs
from crl_lightning.data.indexing.scan import scan, signature_entry
from crl_lightning.data.indexing.unreadable import Ledger
from crl_lightning.data.processes.parallel import MEMORY_BUDGET, local_ranks
from crl_lightning.data.sources import Source, list_source, name_of
from crl_lightning.data.sources.folder import IMAGE_SUFFIXES
from crl_lightning.data.sources.listing import Groups, Items, Listing, Names
from crl_lightning.data.sources.texts import TextItems
from crl_lightning.data.text.documents import Documents
from crl_lightning.errors import UserError

log = logging.getLogger(__name__)

# Files that hold pictures, so that a user may well expect them to be read.
_PICTURES = {".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".nef", ".arw", ".dcm", ".exr"}
_PICTURES |= {".tar", ".tgz", ".npy", ".npz", *IMAGE_SUFFIXES}
_PRELOADED_IMAGES = 200_000


class Rules(NamedTuple):
    """How to read a source. See `list_source` for `encoding` and `literal`.

    With `preload`, small images are decoded once. With `check_range`, a pixel range in `levels`
    must suit the source. With `sign`, the scan prepares for a search for near copies.
    """

    encoding: str | None = None
    literal: bool = False
    levels: Levels | None = UNDECIDED
    preload: bool = True
    check_range: bool = True
    sign: bool = True


@dataclass(frozen=True)
class DataIndex:
    """A source's usable rows. `labels` index `classes`, and `splits` holds `Declared` values.

    The three kinds of hash are those of the scan's `Facts`: rows with equal `hashes` or `pictures`
    are copies, and `contents` change with what training sees. `ignored` counts other files.
    """

    name: str
    inputs: Inputs
    hashes: np.ndarray
    pictures: np.ndarray
    contents: np.ndarray
    labels: np.ndarray
    classes: list[str]
    splits: np.ndarray
    groups: Groups
    decoded: bool = True
    ignored: Counter[str] = field(default_factory=Counter)
    groups_are_folders: bool = False
    doubt: str = ""
    levels: Levels | None = UNDECIDED
    deep: bool = False  # whether it has values that need the levels' range

    def __len__(self) -> int:
        return len(self.hashes)

    @property
    def images(self) -> Images:
        """The inputs, which must be images."""
        if not isinstance(self.inputs, Images):
            raise UserError(f"{self.name} is text, and this encoder or command needs images.")
        return self.inputs

    @property
    def documents(self) -> Documents:
        """The inputs, which must be text."""
        if not isinstance(self.inputs, Documents):
            raise UserError(f"{self.name} holds images, and this encoder needs text.")
        return self.inputs

    def by_bytes(self) -> DataIndex:
        """Return the index with only byte-identical files counted as copies."""
        return replace(self, pictures=self.hashes)

    def classes_as_groups(self) -> Groups:
        """Return one group for each class."""
        return Groups.of(Names(self.labels, self.classes))


def source_name(source: Source | DataIndex) -> str:
    """Return a name for the source that holds from any working directory."""
    return source.name if isinstance(source, DataIndex) else name_of(source)


def open_index(
    source: Source | DataIndex, thorough: bool = False, rules: Rules | None = None
) -> DataIndex:
    """Read a source. With `thorough`, every image is decoded, and any number may be unreadable."""
    if isinstance(source, DataIndex):
        return source
    rules = rules or Rules()
    name, listing = name_of(source), list_source(source, rules.encoding, rules.literal)
    _check_files(name, listing)
    inputs: Inputs
    levels, deep = rules.levels, False
    if listing.items.holds_text:
        signing = rules.sign and not cache.has_entry(*signature_entry(name, levels))
        inputs = documents = Documents.read(name, cast(TextItems, listing.items), signing)
        hashes, decoded = (documents.hashes, documents.likenesses, documents.hashes), True
    else:
        if levels is not None:
            levels, deep = settle_levels(name, listing.items, levels, rules.check_range)
        listing.items.use(levels)
        inputs, hashes, decoded = _read_images(name, listing.items, thorough, rules)
    rows, groups = inputs.indices, listing.groups
    members = np.flatnonzero(np.isin(groups.rows, rows))
    names = Names(groups.ids, list(groups.names)).select(members)
    return DataIndex(
        name,
        inputs,
        *hashes,
        *listing.labels.select(rows),
        listing.splits[rows],
        Groups(np.searchsorted(rows, groups.rows[members]), *names),
        decoded,
        listing.ignored,
        listing.groups_are_folders,
        listing.doubt,
        levels,
        deep,
    )


def open_indexes(
    sources: Sequence[Source | DataIndex],
    rules: Rules,
    thorough: bool = False,
    check_last: Callable[[DataIndex], None] = lambda _: None,
) -> list[DataIndex]:
    """Read the data and any labelled source with one pixel range, which the data decides.

    The labelled source comes last, but is the small one, so it is read and checked first.
    """
    last = open_index(sources[-1], thorough, rules)
    check_last(last)
    if len(sources) == 1:
        return [last]
    first = open_index(sources[0], thorough, rules)
    if first.deep and last.deep and first.levels != last.levels:
        last = open_index(sources[-1], thorough, rules._replace(levels=first.levels))
    return [first, last]


def _read_images(
    name: str, items: Items, thorough: bool, rules: Rules
) -> tuple[Images, tuple[np.ndarray, np.ndarray, np.ndarray], bool]:
    """Return the readable images, their three hashes, and whether all were decoded."""
    ledger = Ledger(name, len(items))
    facts = scan(name, items, len(items) if thorough else ledger.limit, thorough, rules.sign)
    problems = [f"{items.name(index)} ({reason})" for index, reason in facts.problems.items()]
    if thorough and len(problems) < len(items):
        ledger.problems = dict.fromkeys(problems)
    else:
        ledger.add(problems)
    rows = np.flatnonzero(facts.sizes[:, 0] > 0)
    known = {"contents": facts.contents[rows], "signatures": facts.signatures[rows]}
    images = Images(items, rows, facts.sizes[rows], ledger, **known)
    hashes = facts.hashes[rows], facts.pictures[rows], facts.contents[rows]
    return _preloaded(images) if rules.preload else images, hashes, facts.decoded


def _check_files(name: str, listing: Listing) -> None:
    def counted(suffixes: list[str]) -> str:
        return ", ".join(f"{listing.ignored[suffix]:,} {suffix or 'other'}" for suffix in suffixes)

    if not len(listing.items):
        others = counted([suffix for suffix, _ in listing.ignored.most_common(3)])
        raise UserError(
            f"{name} holds no images{others and f', only {others} file(s)'}. Add files such as "
            f"{' '.join(IMAGE_SUFFIXES[:5])}, or give the path of a .csv or .npz file itself."
        )
    if unread := sorted(_PICTURES & listing.ignored.keys()):
        log.warning("Ignoring %s file(s) in %s.", counted(unread), name)


def _preloaded(images: Images) -> Images:
    """Decode small images of one size once, since they serve training and scoring alike."""
    if len(images) > _PRELOADED_IMAGES or not images.alike_up_to(SMALL_IMAGE_SIZE):
        return images
    store, rows = Store(images), np.arange(len(images))
    if store.nbytes * local_ranks() <= MEMORY_BUDGET:
        store.keep_in_memory(rows)
    return replace(images, pixels=store.stacked(rows))
