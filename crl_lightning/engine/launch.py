"""Running a job on every rank.

Lightning's launcher would run the caller's whole script again for each rank. Here the caller only
supervises, so the Python API works from a script, a notebook or a test.
"""

import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment

from crl_lightning import signals
from crl_lightning.cluster import launcher_environment
from crl_lightning.config.hardware import Hardware
from crl_lightning.config.schema import TrainerConfig
from crl_lightning.data.processes.parallel import cores_per_rank
from crl_lightning.data.processes.workers import reporting_lost_workers, start_method
from crl_lightning.engine.process import limiting_threads, quiet_lightning, reusing_memory
from crl_lightning.engine.process_group import ProcessGroup
from crl_lightning.engine.trainer import connect
from crl_lightning.errors import UserError, brief
from crl_lightning.files import write_text

_GRACE_SECONDS = 10  # for the other ranks to close their logs after one has failed
_CLOSING_SECONDS = 60  # the same after all have saved, when W&B may still be uploading
# The notes that ranks leave. The first of these kinds tells how the job ended.
_ENDS = ["mistake", "failure", "saved", "stopped", "done"]
# While it imports, a rank has no use for Ctrl-C's traceback, nor for a second of collecting.
_RANK = f"""
import signal
from crl_lightning.startup import importing
if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
with importing(for_good=True):
    from {__name__} import _be_a_rank
_be_a_rank()
"""
_groups: list[ProcessGroup] = []


@contextmanager
def running_on(devices: int | None, trainer: TrainerConfig) -> Iterator[Hardware]:
    """Choose the hardware and handle signals. A command enters this before any slow work."""
    hardware = Hardware.choose(devices, trainer)
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # its default, of which it would warn
    try:
        with ExitStack() as stack:
            stack.enter_context(signals.stopping())
            stack.enter_context(limiting_threads(hardware.accelerator))
            if environment := launcher_environment():
                connect(hardware, environment)
                _groups.append(ProcessGroup())
                stack.callback(_groups.pop)
                stack.enter_context(_groups[-1].together())
            stack.enter_context(reporting_lost_workers())
            yield hardware
    except signals.Stopped as stop:
        if stop.number == signal.SIGINT:
            raise KeyboardInterrupt from None  # as a script or a notebook expects
        raise


def launch(job: Callable[[], None], hardware: Hardware) -> None:
    """Call `job` on each rank, and return when all have finished."""
    if not hardware.distributed or launcher_environment():
        for group in _groups[-1:]:
            group.meet()  # another node may still be scanning, or building its cache
        _run(job, hardware)
        return
    with tempfile.TemporaryDirectory(prefix="crl-") as name:
        folder = Path(name)
        with (folder / "job").open("wb") as file:
            try:
                # Unlike pickle, it carries classes defined in a script.
                cloudpickle.dump((job, hardware), file)
            except (TypeError, pickle.PicklingError) as error:
                raise UserError(
                    f"The data or the model cannot be sent to other processes: {brief(error)}. "
                    "Use one device, or start your script with torchrun."
                ) from error
        shared = {
            "OMP_NUM_THREADS": str(max(1, cores_per_rank() // hardware.devices)),
            **os.environ,
            "WANDB_SERVICE": "",  # the caller's would keep the id of a rank's run that was killed
            "PYTHONPATH": os.pathsep.join(sys.path),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(LightningEnvironment().main_port),
            "WORLD_SIZE": str(hardware.devices),
            "LOCAL_WORLD_SIZE": str(hardware.devices),
            "GROUP_RANK": "0",
            "TORCHELASTIC_RUN_ID": folder.name,  # so that a rank looks the same as under torchrun
        }
        with signals.stopping(deferred=True), ExitStack() as stack:
            ranks = []
            for rank in range(hardware.devices):
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _RANK, name, start_method()],
                    env={**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                    stdin=subprocess.PIPE,
                )
                ranks.append(stack.enter_context(process))
                stack.callback(process.kill)
            _supervise(ranks, folder)


def _run(job: Callable[[], None], hardware: Hardware) -> None:
    torch.backends.cudnn.benchmark = hardware.accelerator == "cuda"
    with quiet_lightning(), reusing_memory():
        job()
        if dist.is_initialized():
            dist.barrier()  # no rank returns before rank 0 has written the results


def _supervise(ranks: list[subprocess.Popen[bytes]], folder: Path) -> None:
    """Pass on a signal. Return once every rank is done, or raise what ended the first."""
    deadline, passed_on = float("inf"), 0
    while True:
        statuses = [process.poll() for process in ranks]
        # Not by status: gloo's threads can abort the interpreter as it exits, after the work.
        notes = {int(path.suffix[1:]): path for path in folder.glob("[!.]*.*")}
        first = min(notes.values(), key=lambda note: _ENDS.index(note.stem), default=None)
        ending = first.stem if first else "done"
        stop = int(first.read_text()) if first and ending in ("saved", "stopped") else 0
        if not passed_on and (passed_on := signals.received() or stop):
            for rank, process in enumerate(ranks):
                if rank not in notes:
                    process.send_signal(passed_on)
        dead = [rank for rank, s in enumerate(statuses) if s is not None and rank not in notes]
        if ending != "done":
            patience = _CLOSING_SECONDS if ending == "saved" else _GRACE_SECONDS
            deadline = min(deadline, time.monotonic() + patience)
            if len(notes) + len(dead) == len(ranks) or time.monotonic() > deadline:
                assert first is not None
                kind = ChildProcessError if ending == "failure" else UserError
                raise signals.Stopped(stop) if stop else kind(json.loads(first.read_bytes()))
        elif dead:
            status = statuses[dead[0]] or 0
            if number := passed_on or (-status in signals.SIGNALS and -status):
                raise signals.Stopped(number)  # it had not yet installed its handlers
            raise ChildProcessError(f"Rank {dead[0]} ended with status {status}.")
        elif None not in statuses:
            if passed_on:
                raise signals.Stopped(passed_on)
            return
        time.sleep(0.05)


def _be_a_rank() -> None:
    folder = Path(sys.argv[1])
    # Under Python's default, a library's lock is reported as a leak when a stopped rank is ended.
    multiprocessing.set_start_method(sys.argv[2], force=True)

    def exit_with_supervisor() -> None:
        os.read(0, 1)  # returns when the supervisor's end of the pipe closes, however it died
        os._exit(1)

    def end(how: str, detail: str | int = "") -> None:
        # JSON also carries the file names that are not valid text.
        write_text(folder / f"{how}.{os.environ['RANK']}", json.dumps(detail))

    watcher = threading.Thread(target=exit_with_supervisor, daemon=True)
    watcher.start()
    with signals.stopping(deferred=True):
        try:
            with signals.stopping(), reporting_lost_workers():
                with (folder / "job").open("rb") as file:
                    job, hardware = pickle.load(file)
                connect(hardware, TorchElasticEnvironment())
                _run(job, hardware)
            end("done")
            return
        except UserError as error:
            end("mistake", str(error))
        except ChildProcessError as error:
            end("failure", str(error))
        except signals.Stopped as stop:
            end("stopped" if stop.step is None else "saved", stop.number)
        watcher.join()  # leaving now would fail the others' collectives, with tracebacks
