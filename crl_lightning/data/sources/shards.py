"""Tar files in the WebDataset layout, or of class folders. Members are read where they lie."""

import itertools
import json
import lzma
import os
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import numpy as np

from crl_lightning.data.decoding import cache
from crl_lightning.data.processes.parallel import parallel_map, processes
from crl_lightning.data.sources.files import Files
from crl_lightning.data.sources.folder import count_suffixes, is_hidden, is_image
from crl_lightning.data.sources.layouts import interpret
from crl_lightning.data.sources.listing import (
    MISSING_LABELS,
    SPLIT_NAMES,
    Groups,
    Listing,
    Names,
    Stamp,
    group_from,
    name_from,
)
from crl_lightning.errors import UserError, brief, require
from crl_lightning.files import write_text

SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
_REMEMBERED_BYTES = 2**25
_MAX_NOTE_BYTES = 2**26
_ANNOTATION = re.compile(r"\.(mask|seg|depth|label|annot|normal|alpha|gt)\w*\.", re.IGNORECASE)
_PART_NAMES = {"part", "shard", "chunk", "batch"}
_NOTES = (".json", ".cls")
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError)


class _Member(NamedTuple):
    """An image, where its bytes are, and what its sample says of it."""

    name: str
    start: int
    size: int
    label: str
    group: str
    split: str
    sample: str  # its key, if the sample has other images, which must stay on its side


class _Shards(Files):
    """`spans` [N, 3] holds each image's shard, start and size."""

    def __init__(self, root: Path, names: list[str], shards: list[Path], spans: np.ndarray) -> None:
        super().__init__(root, names)
        self._files, self._spans = [bytes(_uncompressed(shard)) for shard in shards], spans
        self._stamps = [Stamp.of(shard, shard.stat()) for shard in shards]

    def _span(self, index: int) -> tuple[bytes, int, int]:
        shard, start, size = self._spans[index].tolist()
        return self._files[shard], start, size

    def stamp(self, index: int) -> Stamp:
        shard, start, size = self._spans[index].tolist()
        return self._stamps[shard].part(start, size)


def is_shard(name: str) -> bool:
    """Return whether a file's name is that of a tar file."""
    return name.lower().endswith(SHARD_SUFFIXES)


def list_shards(source: str, root: Path, names: Sequence[str], literal: bool) -> Listing:
    """List the images of the tar files at `names` under `root`, in their stored order."""
    shards = [root / name for name in names]
    contents = _remembered(source, shards, literal)
    found = [(shard, _Member(*row)) for shard, (rows, _) in enumerate(contents) for row in rows]
    by_name = [_split_in_name(shard) for shard in shards]
    if len(set(by_name)) == 1:  # like the name of a folder that is given alone, it divides nothing
        by_name = [0] * len(shards)
    inner = [member.name for _, member in found]
    if not literal:
        inner = _without_parts(inner, [shard for shard, _ in found])
    inner = _unwrapped(inner, [by_name[shard] for shard, _ in found])
    places = [
        f"{os.path.dirname(names[s])}/{name}" for (s, _), name in zip(found, inner, strict=True)
    ]
    labels, splits, folders, doubt = interpret(places, literal)
    if any(member.label for _, member in found):
        labels = ["" if m.label in MISSING_LABELS and not literal else m.label for _, m in found]
        folders = []
    for row, (shard, member) in enumerate(found):
        if member.split:
            splits[row] = max(splits[row], SPLIT_NAMES[member.split])
        elif by_name[shard] and (
            # A folder's split comes first, unless its name was taken for the class.
            labels[row].lower() in SPLIT_NAMES
            or SPLIT_NAMES.keys().isdisjoint(places[row].lower().split("/"))
        ):
            splits[row] = max(splits[row], by_name[shard])
    groups = [m.group or (m.sample and f"{names[shard]}/{m.sample}") for shard, m in found]
    by_folder = any(folders) and not any(groups)
    spans = np.array([(shard, member.start, member.size) for shard, member in found], np.int64)
    return Listing(
        _Shards(root, [f"{names[shard]}/{member.name}" for shard, member in found], shards, spans),
        Names.of(labels, numeric=True),
        splits,
        Groups.of(Names.of(folders if by_folder else groups)),
        count_suffixes(name for _, others in contents for name in others),
        by_folder,
        f"{doubt} Folders inside one shard must be unpacked first."
        * (bool(doubt) and not splits.any()),
    )


def _without_parts(names: list[str], shards: list[int]) -> list[str]:
    """Return the names without the folders, such as `part0/`, that each wrap one shard's files."""
    tops, seconds = defaultdict[int, set[str]](set), defaultdict[str, set[int]](set)
    for name, shard in zip(names, shards, strict=True):
        folders = name.split("/")[:-1]
        tops[shard].add("".join(folders[:1]))
        seconds["".join(folders[1:2])].add(shard)
    every = set().union(*tops.values())
    if "" in every or any(len(some) > 1 for some in tops.values()):
        return names
    series = {re.sub(r"[\W\d_]+", "", top.lower()) for top in every}
    # `n01/` and `n02/` may be classes, unless the same classes are inside each.
    alike = "" not in seconds and len(seconds) > 1 and any(len(s) > 1 for s in seconds.values())
    if len(series) == 1 and len(every) > 1 and (series <= _PART_NAMES or alike):
        return [name.partition("/")[2] for name in names]
    if len(every) == 1 and "" not in seconds and len(seconds) > 1:  # perhaps inside one wrapper
        inner = _without_parts([name.partition("/")[2] for name in names], shards)
        return [f"{next(iter(every))}/{name}" for name in inner]
    return names


def _unwrapped(names: list[str], splits: list[int]) -> list[str]:
    """Strip the folder that `tar cf photos.tar photos` puts around everything, or each split."""
    tops: dict[int, set[str]] = defaultdict(set)
    for name, split in zip(names, splits, strict=True):
        tops[split].add(name.partition("/")[0])
    every = set().union(*tops.values())
    each = all(len(some) == 1 for some in tops.values()) and all(n.count("/") > 1 for n in names)
    if (len(every) == 1 or each) and SPLIT_NAMES.keys().isdisjoint(map(str.lower, every)):
        return [name.split("/", 1)[-1] for name in names]
    return names


def _split_in_name(shard: Path) -> int:
    """Return the split in a name like `imagenet-val-0001.tar`. `train_val.tar` names none."""
    words = re.findall("[a-z]+", shard.name.lower())
    splits = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else 0


def _remembered(source: str, shards: list[Path], literal: bool) -> list[Any]:
    """Return each shard's contents. Reading every header is slow, so a large set's are cached."""
    stamps = [Stamp.of(shard, shard.stat()) for shard in shards]
    large = sum(stamp.size for stamp in stamps) >= _REMEMBERED_BYTES
    version = repr([stamps, literal]).encode()
    with cache.optional_entry(source, "members 2", version, large) as path:
        if path and path.exists():
            return json.loads(path.read_bytes())
        read = partial(_contents, literal=literal)
        texts = parallel_map(read, shards, "Reading shards", processes(whole_node=bool(path)))
        text = f"[{','.join(texts)}]"
        if path:
            with suppress(OSError):
                write_text(path, text)
        return json.loads(text)


def _damaged(shard: Path, error: Exception) -> UserError:
    return UserError(
        f"{shard} is not a whole tar file ({brief(error)}). Fetch it again, or remove it."
    )


def _uncompressed(shard: Path) -> Path:
    """Return the shard or, since compression prevents random access, a cached plain copy."""
    try:
        with shard.open("rb") as file, tarfile.open(fileobj=file) as archive:
            stream = cast(IO[bytes], archive.fileobj)
            if stream is file:
                return shard
            stream.seek(0)
            return cache.unpacked(shard, "", stream)
    except _DAMAGE as error:
        raise _damaged(shard, error) from error


def _contents(shard: Path, literal: bool) -> str:
    """Return the shard's images and the names of its other files, as JSON."""
    entries: list[tuple[str, str, tarfile.TarInfo]] = []
    stored: dict[str, tarfile.TarInfo] = {}
    members, others = [], []
    try:
        with _uncompressed(shard).open("rb") as file, tarfile.open(None, "r:", file) as archive:
            for entry in archive:
                parts = [part for part in entry.name.split("/") if part not in ("", ".", "..")]
                # tar stores a file's second name as a link to its first.
                stored[entry.name] = entry = (
                    stored.get(entry.linkname, entry) if entry.islnk() else entry
                )
                if entry.isdir() or not parts or any(map(is_hidden, parts)):
                    continue
                key = "/".join([*parts[:-1], parts[-1].partition(".")[0]])
                name = "/".join(parts)
                if not literal and (suffix := name.removeprefix(key).lower()) in _NOTES:
                    name = key + suffix
                entries.append((key, name, entry))
            samples = _samples(entries, literal)
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile ends silently
                raise EOFError("it is cut short or damaged")
            masked = len(samples) > 1 and all(
                {f"{key}.jpg", f"{key}.png"} <= files.keys() for key, files in samples
            )
            for key, files in samples:
                images = _sample(shard, file, key, files, masked)
                members += images
                used = {f"{key}.cls", f"{key}.json", *(image.name for image in images)}
                others += [name for name in files if name not in used]
    except _DAMAGE as error:
        raise _damaged(shard, error) from error
    return json.dumps([members, others])


def _samples(
    entries: list[tuple[str, str, tarfile.TarInfo]], literal: bool
) -> list[tuple[str, dict[str, tarfile.TarInfo]]]:
    """Group the files by their key. Where a key comes back with the same files, it is a new sample.

    Its other files need not be adjacent, since `tar` packs a folder in no order.
    """
    samples, latest = [], dict[str, dict[str, tarfile.TarInfo]]()
    for key, adjacent in itertools.groupby(entries, key=lambda entry: entry[0]):
        files = {name: entry for _, name, entry in adjacent}
        if key in latest and (literal or latest[key].keys().isdisjoint(files)):
            latest[key] |= files
        else:
            latest[key] = files
            samples.append((key, files))
    return samples


def _sample(
    shard: Path, file: IO[bytes], key: str, files: dict[str, tarfile.TarInfo], masked: bool
) -> list[_Member]:
    """Return the images among the `files` whose names are the same up to the first dot.

    In a `masked` shard, every JPEG has a PNG beside it, which is taken to be its mask.
    """
    pictures = [name for name in files if is_image(name)]
    masks = {name for name in pictures if _ANNOTATION.match(name, len(key))}
    masks |= {f"{key}.png"} if masked else set()
    images = [name for name in pictures if name not in masks] or pictures
    if not images:
        return []
    label, group, split = _notes(shard, file, key, files)
    require(
        not split or split.lower() in SPLIT_NAMES,
        f"{shard}: the split of {key} is {split!r}; use train, val or test.",
    )
    # With nothing but images, the dot in `cat.1.jpg` is just part of a name.
    sample = key if len(files) > len(images) > 1 else ""
    return [
        _Member(
            name, files[name].offset_data, files[name].size, label, group, split.lower(), sample
        )
        for name in images
    ]


def _notes(shard: Path, file: IO[bytes], key: str, files: dict[str, tarfile.TarInfo]) -> list[str]:
    """Return the label, group and split in a sample's `.json` and `.cls` files."""
    notes: dict[str, Any] = {}
    for name in (f"{key}.json", f"{key}.cls"):
        if (entry := files.get(name)) is None:
            continue
        require(
            entry.size <= _MAX_NOTE_BYTES,
            f"{shard}: {name} is over the limit of {_MAX_NOTE_BYTES // 2**20} MiB. Shorten it.",
        )
        file.seek(entry.offset_data)
        content = file.read(entry.size)
        try:
            is_json = name.endswith(".json")
            value = json.loads(content) if is_json else {"label": content.decode("utf-8-sig")}
        except (ValueError, RecursionError) as error:
            raise UserError(f"{shard}: {name} cannot be read ({error}). Correct it.") from error
        notes |= value if isinstance(value, dict) else {}
    return [
        name_from(notes.get("label")),
        group_from(notes.get("group")),
        name_from(notes.get("split")),
    ]
