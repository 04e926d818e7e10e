"""`crl doctor`."""

import faulthandler
import json
import os
import shutil
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from crl_lightning.cluster import launcher_environment
from crl_lightning.config.given import Given
from crl_lightning.config.hardware import Hardware
from crl_lightning.config.resolve import requested_config
from crl_lightning.config.schema import DoctorConfig
from crl_lightning.data.processes.parallel import (
    SHARED_MEMORY,
    decoding_workers,
    shared_memory_needed,
)
from crl_lightning.distributed import gather_objects
from crl_lightning.engine.gradient_check import Finding, check_gradients
from crl_lightning.engine.launch import launch, running_on
from crl_lightning.errors import UserError
from crl_lightning.files import write_text
from crl_lightning.global_state import keeping_global_state
from crl_lightning.reporting.terminal import announce

_PATIENCE_SECONDS = 300
_WORDS = {True: "ok", False: "FAILED", None: "skipped"}


@dataclass
class Checkup:
    """The `findings` for each arrangement of processes that was tried."""

    findings: dict[str, list[Finding]]

    @property
    def passed(self) -> bool:
        """Whether no check failed."""
        return all(each.passed is not False for found in self.findings.values() for each in found)


@keeping_global_state()
def doctor(config: DoctorConfig | str | os.PathLike[str] | None = None, **settings: Any) -> Checkup:
    """Check that several processes compute the gradient of one, and that nothing else is amiss.

    Args:
        config: A YAML file or a `DoctorConfig`.
        settings: Fields of `DoctorConfig` that override it.
    """
    chosen = requested_config(Given.read(DoctorConfig, config, settings))
    checkup = Checkup({})
    with running_on(chosen.devices, chosen.trainer) as hardware:
        for arrangement in _arrangements(hardware, chosen.devices):
            shared = " on one GPU" * bool(arrangement.shared_backend)
            title = (
                f"{arrangement.ranks} x {arrangement.accelerator}, {arrangement.backend}{shared}"
            )
            announce({"checking": title})
            checkup.findings[title] = found = _findings(arrangement, chosen)
            for finding in found:
                announce({f"  {_WORDS[finding.passed]}": f"{finding.name}: {finding.detail}"})
        announce({"result": "all is well" if checkup.passed else "do not train on this setup yet"})
    return checkup


def _arrangements(hardware: Hardware, asked: int | None) -> list[Hardware]:
    if hardware.ranks > 1 or hardware.accelerator == "mps":
        return [hardware]
    if hardware.accelerator == "cpu":
        return [replace(hardware, devices=asked or 2)]
    return [
        replace(hardware, devices=2, shared_backend="gloo"),
        replace(hardware, shared_backend="nccl"),
    ]


def _findings(hardware: Hardware, config: DoctorConfig) -> list[Finding]:
    with tempfile.TemporaryDirectory(prefix="crl-") as folder:
        path = Path(folder, "findings")
        try:
            launch(partial(_examine, hardware, config, path), hardware)
        except (ChildProcessError, UserError) as error:
            if launcher_environment():
                raise
            return [Finding("processes", False, f"{error} Any lines above say why.")]
        return [Finding(*each) for each in json.loads(path.read_bytes())]


def _examine(hardware: Hardware, config: DoctorConfig, path: Path) -> None:
    # A broken link between GPUs shows as a hang. This prints where, and ends the process.
    faulthandler.dump_traceback_later(_PATIENCE_SECONDS, file=2, exit=True)
    try:
        own = [*check_gradients(hardware, config.trainer.compile), _shared_memory(hardware, config)]
    finally:
        faulthandler.cancel_dump_traceback_later()
    worst = [
        next((finding for finding in same if finding.passed is False), same[0])
        for same in zip(*gather_objects(own), strict=True)
    ]
    write_text(path, json.dumps(worst))


def _shared_memory(hardware: Hardware, config: DoctorConfig) -> Finding:
    name, workers = "shared memory", config.trainer.workers
    workers = decoding_workers(hardware.accelerator) if workers is None else workers
    if not workers or not os.path.isdir(SHARED_MEMORY):
        return Finding(name, None, f"no workers use {SHARED_MEMORY}")
    batch_bytes = config.batch_size // hardware.num_nodes * 2 * 3 * config.image_size**2
    needed, free = shared_memory_needed(workers, batch_bytes), shutil.disk_usage(SHARED_MEMORY).free
    detail = (
        f"{workers} worker(s) a process need {needed / 1e6:,.0f} MB for batches of "
        f"{config.batch_size:,} at {config.image_size} px, and {free / 1e6:,.0f} MB are free"
    )
    advice = f"; enlarge {SHARED_MEMORY}, as with docker run --shm-size 8g" * (needed > free)
    return Finding(name, needed <= free, detail + advice)
