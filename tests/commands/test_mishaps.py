"""Full and read-only disks, lost workers, and runs that have diverged."""

import errno
import os
import resource
import shutil
import signal

import pytest
import torch
from torch.utils.data import get_worker_info

import crl_lightning as crl
from crl_lightning.cli import main
from crl_lightning.data.decoding.store import Squares
from crl_lightning.data.processes.workers import worker_options
from tests.support import QUICK, briskly, checkpoint_of, on_ranks

pytestmark = pytest.mark.usefixtures("brisk")


@pytest.fixture(scope="module")
@briskly()
def run(photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return crl.finetune(encoder="small_cnn", data=photos, out=out, max_steps=1, **QUICK)


@pytest.fixture
def copied(run, tmp_path):
    return crl.Run(shutil.copytree(run.path, tmp_path / "copied"))


@pytest.mark.parametrize(
    ("command", "name"),
    [("embed", "e.npz"), ("predict", "p.csv"), ("export", "w.pt"), ("report", "r.html")],
)
def test_a_file_that_finds_no_room_is_named(run, photos, tmp_path, command, name):
    data = {"data": photos} if command in ("embed", "predict") else {}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(crl.UserError, match=f"Cannot write to {tmp_path / name}: File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            getattr(crl, command)(run, out=tmp_path / name, **data)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_a_read_only_run_is_shown_if_finished_and_otherwise_refused(copied, monkeypatch, capsys):
    def read_only(function):
        def refusing(path, *arguments, **options):
            if str(path).startswith(f"{copied.path}/."):
                raise OSError(errno.EROFS, "Read-only file system", path)
            return function(path, *arguments, **options)

        return refusing

    def versions():
        return {path: path.stat().st_mtime_ns for path in copied.path.rglob("*")}

    (copied.path / ".last.ckpt.0123abcd.partial").touch()
    before = versions()
    with monkeypatch.context() as patch:
        for name in ("open", "unlink"):  # permissions would not stop root
            patch.setattr(os, name, read_only(getattr(os, name)))
        assert main(["finetune", "--out", str(copied.path)]) == 0
        assert "had already finished" in capsys.readouterr().out
        assert versions() == before
        (copied.path / "summary.json").unlink()
        with pytest.raises(crl.UserError, match=r"Read-only file system\. Choose another --out"):
            crl.finetune(out=copied.path)


@pytest.mark.parametrize("name", ["w.safetensors", "w.onnx"])
def test_a_diverged_run_is_not_exported(copied, tmp_path, name):
    checkpoint = checkpoint_of(copied)
    for key, weight in checkpoint["state_dict"].items():
        if key.startswith("encoder.backbone") and weight.ndim > 1:
            weight.mul_(1e20)
    torch.save(checkpoint, copied.checkpoint_path)
    with pytest.raises(crl.UserError, match=r"has diverged: .* lower --optimizer\.lr"):
        crl.export(copied.path, out=tmp_path / name)
    assert not (tmp_path / name).exists()


def test_a_killed_worker_gives_two_lines(run, photos, tmp_path, monkeypatch, capsys):
    def load(*arguments, usual=Squares.load):
        if get_worker_info() is not None:
            os.kill(os.getpid(), signal.SIGKILL)
        return usual(*arguments)

    monkeypatch.setattr(Squares, "load", load)
    flags = f"--data {photos} --out {tmp_path / 'e.npz'} --trainer.workers 1 --batch_size 4"
    assert main(["embed", str(run.path), *flags.split()]) == 1
    cause, cure = capsys.readouterr().err.splitlines()
    assert cause.startswith("crl: DataLoader worker") and "--trainer.workers" in cure


@pytest.mark.slow
def test_a_ranks_killed_worker_is_reported_by_the_supervisor(capfd):
    def load():
        def die(_):
            os.kill(os.getpid(), signal.SIGKILL)

        list(torch.utils.data.DataLoader([0], collate_fn=die, **worker_options(1)))

    with pytest.raises(ChildProcessError, match=r"Lower --trainer\.workers"):
        on_ranks(load, 2)
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_ranks_message_may_name_a_file_that_is_not_valid_text():
    def fail():
        raise crl.UserError("caf\udce9.png is gone.")

    with pytest.raises(crl.UserError, match="caf\udce9"):
        on_ranks(fail, 2)
