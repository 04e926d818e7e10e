"""The arrays beside images or embeddings that give each row's label, group and split."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from crl_lightning.data.sources.listing import UNLABELED, Declared, Names, canonical
from crl_lightning.data.sources.splitnames import split_of_cell
from crl_lightning.errors import require


class Columns:
    """The `arrays` of the file at `path`, which has `count` `things`."""

    def __init__(self, path: Path, arrays: Mapping[str, np.ndarray], count: int, things: str):
        self.path, self.arrays, self.count, self.things = path, arrays, count, things

    def __getitem__(self, name: str) -> np.ndarray:
        array = self.arrays.get(name, np.full(self.count, ""))
        require(
            array.shape in ((self.count,), (self.count, 1)),
            f"{self.path} has {self.count:,} {self.things}, and {name} of shape "
            f"{list(array.shape)}. Give one value for each row.",
        )
        return array.ravel()

    def names(self, name: str, column: np.ndarray | None = None) -> Names:
        """Read a column of whole numbers or of text as names. Empty text is no name."""
        column = self[name] if column is None else column
        kind = column.dtype.kind
        require(
            kind in "iubSU"
            or (kind == "f" and (np.isfinite(column) & (column == column.round())).all()),
            f"{self.path}: {name} must be whole numbers or text, with no NaN. "
            "Convert or remove the rest.",
        )
        distinct, places = np.unique(column, return_inverse=True)
        if kind not in "SU":
            return Names(places, [str(int(value)) for value in distinct.tolist()])
        texts = np.char.decode(distinct, errors="backslashreplace") if kind == "S" else distinct
        ids, names = Names.of([canonical(text.strip()) for text in texts.tolist()])
        return Names(ids[places], names)

    def labels(self, name: str = "labels") -> Names:
        """Read the labels. Beside `classes`, as `crl embed` writes, they index it; -1 is none."""
        column, classes = self[name], self.arrays.get("classes")
        if classes is None or column.dtype.kind not in "iu":
            return self.names(name)
        require(
            classes.ndim == 1
            and len(np.unique(classes)) == len(classes) > int(column.max())
            and int(column.min()) >= UNLABELED,
            f"{self.path}: {name} must be indices into classes, which must name each class once. "
            "Correct or remove classes.",
        )
        ids, names = self.names("classes", classes)
        return Names(np.append(ids, UNLABELED), names).select(column)

    def splits(self) -> np.ndarray:
        """Return each row's `Declared` split."""
        ids, names = self.names("split")
        splits = {name: split_of_cell(name) for name in names}
        unknown = [name for name, split in splits.items() if split is None]
        require(not unknown, f"{self.path}: split holds {unknown[:5]}; use train, val or test.")
        return np.array([*splits.values(), Declared.TRAIN])[ids]
