"""Running a job on every rank.

Lightning's launcher would run the caller's whole script again for each rank. Here the caller only
supervises, so the Python API works from a script, a notebook or a test.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import cloudpickle
import torch.distributed as dist
from pytorch_lightning.plugins.environments import LightningEnvironment

from crl_lightning.data.parallel import cores_per_rank
from crl_lightning.errors import UserError, brief
from crl_lightning.files import write_text
from crl_lightning.workflows.hardware import (
    Hardware,
    launcher_environment,
    quiet_lightning,
    reusing_memory,
)

_GRACE_SECONDS = 10  # for the other ranks to close their logs after one has failed


def launch(job: Callable[[], None], hardware: Hardware) -> None:
    """Call `job` on each rank, and return when all have finished."""
    if hardware.ranks == 1 or launcher_environment():
        _run(job)
        return
    with tempfile.TemporaryDirectory(prefix="crl-") as name:
        folder = Path(name)
        with (folder / "job").open("wb") as file:
            try:
                cloudpickle.dump(job, file)  # unlike pickle, it carries classes defined in a script
            except (TypeError, pickle.PicklingError) as error:
                raise UserError(
                    f"The data or the model cannot be sent to other processes: {brief(error)}. "
                    "Use one device, or start your script with torchrun."
                ) from error
        shared = {
            "OMP_NUM_THREADS": str(max(1, cores_per_rank() // hardware.devices)),
            **os.environ,
            "PYTHONPATH": os.pathsep.join(sys.path),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(LightningEnvironment().main_port),
            "WORLD_SIZE": str(hardware.devices),
            "LOCAL_WORLD_SIZE": str(hardware.devices),
            "GROUP_RANK": "0",
            "TORCHELASTIC_RUN_ID": folder.name,  # so that a rank looks the same as under torchrun
        }
        ranks = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, name],
                env={**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.PIPE,
            )
            for rank in range(hardware.devices)
        ]
        try:
            _supervise(ranks, folder)
        finally:
            for process in ranks:
                process.kill()
                process.communicate()


def _run(job: Callable[[], None]) -> None:
    with quiet_lightning(), reusing_memory():
        job()
        if dist.is_initialized():
            dist.barrier()  # no rank returns before rank 0 has written the results


def _supervise(ranks: list[subprocess.Popen[bytes]], folder: Path) -> None:
    def failed(rank: int) -> bool:
        # Not by status: gloo's threads can abort the interpreter as it exits, after the work.
        return ranks[rank].poll() is not None and not (folder / f"done-{rank}").exists()

    deadline = float("inf")
    while any(process.poll() is None or failed(rank) for rank, process in enumerate(ranks)):
        mistakes = sorted(folder.glob("mistake-*"))
        if mistakes:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            if len(mistakes) == len(ranks) or time.monotonic() > deadline:
                raise UserError(mistakes[0].read_text(encoding="utf-8"))
        for rank, process in enumerate(ranks):
            if failed(rank) and not mistakes:
                raise ChildProcessError(f"Rank {rank} ended with status {process.returncode}.")
        time.sleep(0.05)


def _be_a_rank(folder: Path) -> None:
    def exit_with_supervisor() -> None:
        os.read(0, 1)  # returns when the supervisor's end of the pipe closes, however it died
        os._exit(1)

    watcher = threading.Thread(target=exit_with_supervisor, daemon=True)
    watcher.start()
    with (folder / "job").open("rb") as file:
        job = pickle.load(file)
    try:
        _run(job)
        (folder / f"done-{os.environ['RANK']}").touch()
    except UserError as error:
        write_text(folder / f"mistake-{os.environ['RANK']}", str(error))
        watcher.join()  # leaving now would fail the others' collectives, with tracebacks


if __name__ == "__main__":
    _be_a_rank(Path(sys.argv[1]))
