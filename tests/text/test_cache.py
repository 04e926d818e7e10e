"""What reading text asks of the cache, and leaves in it."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

import crl_lightning as crl
from tests.support import QUICK, write_csv

READER = """
import os, pickle, sys
from crl_lightning.data.sources import list_source, texts
texts._IN_MEMORY_BYTES = 0
items = list_source(sys.argv[1]).items
if not os.fork():
    sys.exit()
os.wait()
print(pickle.loads(pickle.dumps(items)).text(1))
"""


@pytest.mark.slow
def test_a_large_tables_text_leaves_the_cache_with_the_process(tmp_path, cache_dir):
    write_csv(tmp_path / "t.csv", ["text"], [["A first secret."], ["A second secret."]])
    command = [sys.executable, "-c", READER, tmp_path / "t.csv"]
    assert subprocess.check_output(command, text=True) == "A second secret.\n"
    assert list(cache_dir.iterdir()) == []


def test_a_small_table_trains_on_a_nearly_full_disk_and_is_not_copied(
    articles, tmp_path, cache_dir, monkeypatch, brisk
):
    texts = [path.read_text() for path in sorted(articles.glob("*/*.txt"))]
    write_csv(tmp_path / "t.csv", ["text"], [[text] for text in texts])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**28))
    settings = {"method": "quick_thoughts", "max_steps": 1, **QUICK}
    assert (
        crl.pretrain(data=tmp_path / "t.csv", out=tmp_path / "a", **settings).summary["step"] == 1
    )
    cached = [path.read_bytes() for path in cache_dir.glob("*/*")]
    assert not any(texts[0][:30].encode() in content for content in cached)
