"""The cache of decoded images."""

import multiprocessing
import os
import pickle
import shutil
import signal
import time

import numpy as np
import pytest

from crl_lightning.data import UnlabeledDataModule
from crl_lightning.data.decoding import cache, store
from crl_lightning.data.decoding.store import Store, reduced
from crl_lightning.data.indexing.data_index import open_index
from crl_lightning.data.modules import pretraining
from tests.support import write_classes, write_image

COUNT = 12


@pytest.fixture
def folder(tmp_path, cache_dir):
    write_classes(tmp_path, {".": COUNT - 1}, size=(90, 120))
    write_image(tmp_path / "small.png", 0, size=(20, 30))
    return tmp_path


@pytest.fixture
def decoded(monkeypatch):
    """The rows that are decoded in this process."""
    rows, decode = [], Store.decode
    monkeypatch.setattr(Store, "decode", lambda self, row: rows.append(row) or decode(self, row))
    return rows


def cached(folder, **options):
    data_index = open_index(folder)
    kept = reduced(data_index.images, 50, 16)
    return kept if kept.keep_on_disk(data_index.name, data_index.contents, **options) else None


def contents(kept):
    return [kept.get(row).tolist() for row in range(len(kept.sizes))]


def fresh(folder):
    return contents(reduced(open_index(folder).images, 50, 16))


def files(cache_dir):
    return [file for file in cache_dir.glob("*/*") if file.name != "lock"]


def test_it_is_built_once_holds_the_same_pixels_and_travels_by_path(folder, decoded, capsys):
    expected, before = fresh(folder), sorted(folder.iterdir())
    decoded.clear()
    assert cached(folder, build=False) is None
    sent = pickle.dumps(kept := cached(folder))
    assert "Caching 12 images" in capsys.readouterr().err
    assert len(sent) < kept.nbytes / 10
    for each in (kept, pickle.loads(sent), cached(folder), cached(folder, build=False)):
        assert contents(each) == expected
    assert decoded == list(range(COUNT))
    assert sorted(folder.iterdir()) == before


def test_a_changed_file_is_noticed_and_the_old_cache_deleted(folder, cache_dir):
    old = contents(cached(folder))
    write_image(folder / "003.png", 99, size=(90, 120))
    assert contents(cached(folder)) == fresh(folder) != old
    assert len(files(cache_dir)) == 1


def in_processes(*jobs):
    processes = [multiprocessing.get_context("fork").Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


@pytest.fixture
def row_by_row(monkeypatch):
    """Builds run in one process, one image at a time."""
    monkeypatch.setattr(store, "_SECONDS_PER_SYNC", -1)
    monkeypatch.setattr(store, "parallel_map", lambda function, chunks, *_: map(function, chunks))
    monkeypatch.setattr(store, "_CHUNK", 1)


def test_a_killed_build_is_continued(folder, row_by_row, decoded):
    def die_part_way():
        decode = Store.decode
        Store.decode = lambda self, row: (
            decode(self, row) if row < 7 else os.kill(os.getpid(), signal.SIGKILL)
        )
        cached(folder)

    expected = fresh(folder)
    assert in_processes(die_part_way) == [-signal.SIGKILL]
    assert contents(cached(folder, build=False)) == expected
    decoded.clear()
    assert contents(cached(folder)) == expected
    assert decoded == list(range(7, COUNT))


def test_processes_that_start_together_share_one_build(folder, row_by_row, tmp_path_factory):
    log, expected = tmp_path_factory.mktemp("log") / "rows", fresh(folder)

    def build():
        def slowly(self, row, decode=Store.decode):
            with log.open("a") as file:
                print(row, file=file)
            time.sleep(0.02)
            return decode(self, row)

        Store.decode = slowly
        assert contents(cached(folder)) == expected

    assert in_processes(build, build, build) == [0, 0, 0]
    assert len(log.read_text().split()) == COUNT


def test_a_cache_that_was_cut_short_is_built_again(folder, cache_dir):
    expected = contents(cached(folder))
    os.truncate(files(cache_dir)[0], 1000)
    assert cached(folder, build=False) is None
    assert contents(cached(folder)) == expected


def test_without_room_there_is_no_cache_and_the_need_is_stated(
    folder, cache_dir, monkeypatch, caplog
):
    def full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert cached(folder) is None
    usage = shutil.disk_usage(folder)._replace(free=5 * 10**8)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert cached(folder) is None
    assert "No space left" in caplog.text
    assert "has 0.50 GB free. Set CRL_CACHE_DIR" in caplog.text
    assert not files(cache_dir)


def test_only_our_own_long_unused_entries_are_deleted(folder, cache_dir):
    old, recent, foreign = (cache_dir / f"crl-{name}" for name in ("a" * 24, "b" * 24, "notes"))
    for place, days in ((old, 31), (recent, 29), (foreign, 99)):
        place.mkdir()
        os.utime(place, (time.time() - days * 86400,) * 2)
    cached(folder)
    assert [place.exists() for place in (old, recent, foreign)] == [False, True, True]


def test_the_default_cache_is_private_to_its_user(folder, monkeypatch, tmp_path_factory, caplog):
    monkeypatch.delenv("CRL_CACHE_DIR")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path_factory.mktemp("temporary")))
    assert cached(folder) is not None
    assert cache.folder().stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(os, "getuid", lambda: 54321)  # so the folder made next is somebody else's
    assert cached(folder) is None
    assert "belongs to another user" in caplog.text


@pytest.mark.parametrize(
    ("fits", "epochs", "preload", "place"),
    [
        (True, 1, None, "read from"),
        (True, 2, None, "in memory"),
        (False, 2, None, "read from"),
        (False, 3, None, "cached in"),
        (False, 1, True, "cached in"),
        (True, 99, False, "read from"),
    ],
)
def test_images_are_kept_only_where_that_repays(folder, monkeypatch, fits, epochs, preload, place):
    if not fits:
        monkeypatch.setattr(pretraining, "MEMORY_BUDGET", 0)
    data = UnlabeledDataModule(folder, image_size=16, batch_size=4, preload=preload)
    data.keep(epochs * data.steps_per_epoch, ranks=1)
    assert data.view_loader.store.place.startswith(place)
    np.testing.assert_array_equal(data.view_loader.store.get(5), data.view_loader.store.decode(5))
