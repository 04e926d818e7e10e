"""Where a classifier goes wrong: by class, by pair of classes, and image by image."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torchmetrics.functional.classification import multiclass_confusion_matrix

from crl_lightning.evaluation.accuracy import Answers, with_interval
from crl_lightning.evaluation.suite import TestSet
from crl_lightning.files import atomic_write
from crl_lightning.reporting.gallery import Gallery
from crl_lightning.spreadsheet import as_text, csv_bytes

PER_CLASS, CONFUSION = "per_class.csv", "confusion.csv"
SHOWN_CLASSES, SHOWN_IMAGES = 20, 20
_COLUMNS = ("class", "images", "accuracy", "accuracy_low", "accuracy_high", "chosen", "precision")


def record_mistakes(
    folder: Path, test_set: TestSet, answers: Answers, gallery: Gallery
) -> dict[str, Any]:
    """Write `per_class.csv` and `confusion.csv`, and return the part that the report shows."""
    data_index, labels = test_set.corpus.labeled, test_set.features.labels
    names, wrong = data_index.classes, answers.choices != labels
    classes = _per_class(test_set, answers)
    codes, counts = (labels * len(names) + answers.choices).unique(return_counts=True)
    pairs = [
        (*divmod(code, len(names)), n)
        for code, n in zip(codes.tolist(), counts.tolist(), strict=True)
    ]
    tables: dict[str, list[Any]] = {
        PER_CLASS: [
            _COLUMNS,
            *([_cell(row.get(name, "")) for name in _COLUMNS] for row in classes),
        ],
        CONFUSION: [
            ("class", "predicted", "images"),
            *((as_text(names[own]), as_text(names[said]), n) for own, said, n in pairs),
        ],
    }
    for name, rows in tables.items():
        with atomic_write(folder / name) as file:
            file.write(csv_bytes(rows))

    shown = _most_confused(pairs, len(names))
    places = torch.full((len(names),), len(shown)).index_put_((shown,), torch.arange(len(shown)))
    matrix = multiclass_confusion_matrix(places[answers.choices], places[labels], len(shown) + 1)
    surest = answers.confidence.where(wrong, -1).argsort(descending=True, stable=True)
    return {
        "all_classes": len(names),
        "classes": [classes[index] for index in shown.tolist()],
        "matrix": matrix[:-1, : len(names)].tolist(),  # then a column for the rest, if any
        "worst": [
            gallery.card(data_index, int(test_set.features.rows[place]))
            | {"said": names[answers.choices[place]], "chance": float(answers.confidence[place])}
            for place in surest[: min(SHOWN_IMAGES, int(wrong.sum()))].tolist()
        ],
    }


def _cell(value: object) -> object:
    return f"{value:.6g}" if isinstance(value, float) else as_text(str(value))


def _per_class(test_set: TestSet, answers: Answers) -> list[dict[str, Any]]:
    labels, rows = test_set.features.labels, list[dict[str, Any]]()
    sizes, chosen = (
        torch.bincount(t, minlength=test_set.classes) for t in (labels, answers.choices)
    )
    members = labels.argsort(stable=True).split(sizes.tolist())
    for name, own, times in zip(
        test_set.corpus.labeled.classes, members, chosen.tolist(), strict=True
    ):
        hits = answers.rivals[own] == 0
        rows.append({"class": name, "images": len(own), "chosen": times})
        if len(own):
            rows[-1] |= with_interval("accuracy", hits, test_set.units[own])
        if times:
            rows[-1]["precision"] = int(hits.sum()) / times
    return rows


def _most_confused(pairs: list[tuple[int, int, int]], classes: int) -> Tensor:
    """Return the classes in the commonest mistakes, or all classes if there are few."""
    mistakes = sorted((pair for pair in pairs if pair[0] != pair[1]), key=lambda pair: -pair[2])
    order = dict.fromkeys([*(each for pair in mistakes for each in pair[:2]), *range(classes)])
    return torch.tensor(sorted(list(order)[:SHOWN_CLASSES]))
