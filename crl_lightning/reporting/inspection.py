"""What `crl inspect` found: lines for the terminal, a page with the whole lists, and a picture."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from crl_lightning.data.indexing.survey import Duplicates, Survey
from crl_lightning.files import atomic_write
from crl_lightning.reporting import page, terminal
from crl_lightning.reporting.data_facts import describe_pixels

_CELL, _GAP, _NAMED = 128, 4, 10
_SOFTWARE = "crl_lightning"


@dataclass(frozen=True)
class Inspection:
    """The result of `crl inspect`. `training` describes what a pretraining would do."""

    data: Survey
    labeled: Survey | None
    duplicates: Duplicates
    training: dict[str, str]
    problems: list[str]
    path: Path

    @property
    def sources(self) -> dict[str, Survey]:
        """The survey of each source, under the name of its flag."""
        return {"data": self.data} | ({"labeled": self.labeled} if self.labeled else {})


def describe(survey: Survey) -> dict[str, str]:
    """Return a few named lines that summarise a source."""
    classes = {name: sum(counts) for name, counts in survey.classes.items() if name is not None}
    splits = ", ".join(f"{count:,} {name}" for name, count in survey.splits.items() if count)
    unlabeled, (least, median, most) = survey.images - sum(classes.values()), survey.shorter_side
    height, width, commonest = survey.sizes[0]
    lines = {
        "images": f"{survey.images:,}"
        + f" ({splits})" * (survey.splits["train"] < survey.images)
        + f", {unlabeled:,} with no label" * bool(classes and unlabeled),
        "classes": f"{len(classes):,}: {_some([f'{name} ({n:,})' for name, n in classes.items()])}"
        if classes
        else "none",
        "groups": f"{survey.groups:,}" * bool(survey.groups),
        "sizes": f"all {width} x {height}"
        if commonest == survey.images
        else f"shorter side {least:,} to {most:,}, median {median:,}; "
        f"the commonest is {width} x {height} ({commonest:,})",
        "pixels": describe_pixels(survey.pixel_ranges),
        "unreadable": f"{len(survey.unreadable):,}"
        + f": {_some(survey.unreadable)}" * bool(survey.unreadable),
        "ignored": _some([f"{n:,} {suffix or 'other'}" for suffix, n in survey.ignored.items()]),
    }
    return {name: text for name, text in lines.items() if text}


def print_inspection(found: Inspection) -> None:
    """Print the counts, with the first few names of each list."""
    for flag, survey in found.sources.items():
        terminal.announce({flag: survey.name, **describe(survey)})
        terminal.say("")
    duplicates = found.duplicates
    counts = (
        f"{len(duplicates.across_splits):,} across splits, "
        f"{len(duplicates.across_classes):,} across classes, {len(duplicates.others):,} others"
    )
    terminal.announce({"duplicates": counts})
    for copies in duplicates.across_splits[:_NAMED]:
        terminal.announce({"": _some([f"{copy.name} ({copy.split})" for copy in copies])})
    terminal.announce(found.training)
    for problem in found.problems:
        terminal.say(f"\n{problem}")
    terminal.say(f"\nSaved {found.path}")


def is_ours(path: Path) -> bool:
    """Return whether `path` is a page or a picture that this package wrote."""
    if path.suffix.lower() != ".png":
        return page.is_report(path)
    with path.open("rb") as file:
        return f"Software\0{_SOFTWARE}".encode() in file.read(512)


def write_inspection(found: Inspection, strips: list[list[np.ndarray]]) -> None:
    """Write the page, or only its picture. Each of `strips` is an image and then its views."""
    picture = _contact_sheet(strips)
    if found.path.suffix.lower() != ".png":
        encoded = base64.b64encode(picture).decode()
        page.write_page(
            "inspection.html", found.path, found=found, describe=describe, picture=encoded
        )
        return
    found.path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(found.path) as file:
        file.write(picture)


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + ", ..." * (len(names) > _NAMED)


def _contact_sheet(strips: list[list[np.ndarray]]) -> bytes:
    step = _CELL + _GAP
    sheet = Image.new("RGB", (len(strips[0]) * step + 3 * _GAP, len(strips) * step - _GAP), "white")
    for row, strip in enumerate(strips):
        for column, pixels in enumerate(strip):
            enlarged = max(pixels.shape) <= _CELL  # then each pixel should be seen as it is
            method = Image.Resampling.NEAREST if enlarged else Image.Resampling.LANCZOS
            image = Image.fromarray(pixels)
            scale = _CELL / max(image.size)
            cell = image.resize([max(1, round(side * scale)) for side in image.size], method)
            left = column * step + (4 * _GAP if column else 0) + (_CELL - cell.width) // 2
            sheet.paste(cell, (left, row * step + (_CELL - cell.height) // 2))
    file, notes = io.BytesIO(), PngImagePlugin.PngInfo()
    notes.add_text("Software", _SOFTWARE)
    sheet.save(file, "png", pnginfo=notes)
    return file.getvalue()
