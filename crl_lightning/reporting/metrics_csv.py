"""`metrics.csv`: a `step` column and one column a metric, with the same rows as every logger."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only

from crl_lightning.files import sync, write_text


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Return the file's complete rows. A killed or running job can leave the last one cut off."""
    text = path.read_text(encoding="utf-8")
    return list(csv.DictReader(text[: text.rfind("\n")].splitlines()))


class MetricsCSV(Logger):
    """Writes each row at once. A resumed run keeps the file's rows up to `resume_step`."""

    def __init__(self, path: str | os.PathLike[str], resume_step: int | None = None) -> None:
        super().__init__()
        self.path, self._resume_step = Path(path), resume_step
        self._columns: list[str] = []

    @property
    def name(self) -> str:
        return "metrics"

    @property
    def version(self) -> int:
        return 0

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Write nothing, since the settings are in `config.yaml`."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {"step": step, **{name: float(value) for name, value in metrics.items()}}
        if row.keys() <= set(self._columns):
            with self.path.open("a", encoding="utf-8", newline="") as file:
                file.write(self._format([row]))
            return
        rows = [*self._kept_rows(row), row]
        self._columns = list(dict.fromkeys(name for kept in rows for name in kept))
        write_text(self.path, self._format([{name: name for name in self._columns}, *rows]))

    @rank_zero_only
    def save(self) -> None:
        """Flush the rows to disk, so that they survive a crash of the machine."""
        if self._columns:
            sync(self.path)

    def _kept_rows(self, new: Mapping[str, Any]) -> list[dict[str, Any]]:
        first_write = not self._columns
        if not self.path.exists() or (first_write and self._resume_step is None):
            return []
        rows = read_rows(self.path)
        if first_write and self._resume_step is not None:
            # The final scores are made again if the job ended before their summary was written.
            return [
                row
                for row in rows
                if int(row["step"]) <= self._resume_step
                and not (
                    int(row["step"]) == new["step"] and any(row.get(n) for n in new if n != "step")
                )
            ]
        return rows

    def _format(self, rows: Iterable[Mapping[str, Any]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()
