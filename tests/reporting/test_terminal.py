import io
import os
import sys

import pytest
from rich.table import Table

import crl_lightning as crl
from crl_lightning.console import Console
from crl_lightning.reporting import terminal
from tests.support import QUICK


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


def test_an_ascii_table_spells_out_its_margins(photos, tmp_path, monkeypatch, brisk):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    crl.pretrain(data=photos, out=tmp_path, max_steps=1, **QUICK)
    assert b" +/- " in written.getvalue() and rb"\xb1" not in written.getvalue()


def test_a_console_falls_silent_once_its_reader_has_gone():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as stream:
        Console(file=stream).print("unread")
        assert os.path.samestat(os.fstat(writer), os.stat(os.devnull))
