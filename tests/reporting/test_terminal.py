import io
import sys

import pytest
from rich.table import Table

from crl_lightning.console import Console
from crl_lightning.reporting import terminal


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [
        ("ascii", r"fonc\xe9 \u732b \udcff"),
        ("latin-1", r"foncé \u732b \udcff"),
        ("utf-8", r"foncé 猫 \udcff"),
    ],
)
def test_lines_and_tables_escape_what_the_stream_cannot_encode(monkeypatch, encoding, expected):
    name, written = "foncé 猫 \udcff", io.BytesIO()  # it ends in a file name's undecodable byte
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written, encoding))
    terminal.say(name)
    Console().print(Table(name))
    line, table = written.getvalue().decode(encoding).split("\n", 1)
    assert line == expected
    assert expected in table
