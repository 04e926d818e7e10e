"""The earlier checkpoints of a run, in `checkpoints/` beside the latest."""

import os
import re
from pathlib import Path

_NAME = re.compile(r"step-(\d+)\.ckpt")


def spaced(steps: list[int], count: int, end: int) -> list[int]:
    """Return at most `count` of the sorted `steps`, spread most evenly between 0 and `end`."""
    steps = list(steps)
    while len(steps) > count:
        edges = [0, *steps, end]
        del steps[min(range(len(steps)), key=lambda index: edges[index + 2] - edges[index])]
    return steps


class History:
    """Keeps earlier checkpoints, named by their step. It leaves files of other names alone."""

    def __init__(self, latest: Path) -> None:
        self.latest, self.folder = latest, latest.parent / "checkpoints"

    def files(self) -> dict[int, Path]:
        """Return the checkpoints by their step, oldest first."""
        matches = ((_NAME.fullmatch(path.name), path) for path in self.folder.glob("step-*"))
        return dict(sorted((int(match[1]), path) for match, path in matches if match))

    def keep(self, step: int) -> None:
        """Link the latest checkpoint, which holds `step`, so that it outlasts the next save."""
        path = self.folder / f"step-{step:08}.ckpt"
        if path.exists() or not self.latest.exists():
            return
        self.folder.mkdir(exist_ok=True)
        try:
            os.link(self.latest, path)
        except OSError:  # the file system has no links; until the next rename, this is the latest
            self.latest.rename(path)

    def thin(self, step: int, milestones: int, healthy_step: int | None) -> None:
        """Delete all but the newest file, the newest up to `healthy_step`, and the milestones."""
        files = self.files()
        steps = list(files)
        healthy = [each for each in steps if each <= (healthy_step or 0)]
        for unwanted in files.keys() - {
            *steps[-1:],
            *healthy[-1:],
            *spaced(steps[:-1], milestones, step),
        }:
            files[unwanted].unlink(missing_ok=True)
