"""`crl report`."""

import os
from collections.abc import Sequence
from pathlib import Path

from crl_lightning.errors import needing_room, require
from crl_lightning.global_state import keeping_global_state
from crl_lightning.reporting import terminal
from crl_lightning.reporting.page import REPORT, is_report, write_report
from crl_lightning.runs.run import Run

Location = str | os.PathLike[str]


@keeping_global_state()
def report(runs: Location | Sequence[Location], out: Location | None = None) -> Path:
    """Write the report of a run, finished or not, or compare several on one page.

    Args:
        runs: One folder or several, from any command that writes a folder.
        out: The .html file; by default a single run's own report.html.
    """
    given = [runs] if isinstance(runs, str | os.PathLike) else runs
    folders = list(dict.fromkeys(Run(run).path for run in given))
    require(folders, "No run was given. Name the --out folder of an earlier run.")
    require(out is not None or len(folders) == 1, "Name the comparison's file with --out.")
    page = folders[0] / REPORT if out is None else Path(out).expanduser()
    require(
        page.suffix.lower() in (".html", ".htm") and not page.is_dir(),
        "Give --out a file name that ends in .html.",
    )
    require(
        not page.exists() or is_report(page),
        f"{page} exists and is not a report. Choose another --out.",
    )
    with needing_room(page):
        write_report(folders, page)
    terminal.say(f"Saved {page}")
    return page
