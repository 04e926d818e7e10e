"""What each of two torchrun agents runs. Starting them is slow, so they do much."""

import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

import crl_lightning as crl
from crl_lightning.config.schema import TrainerConfig
from crl_lightning.engine import process_group
from crl_lightning.engine.launch import launch, running_on
from tests.stopping import STOPPABLE

photos, folder, rank = Path(sys.argv[1]), Path(sys.argv[2]), int(os.environ["RANK"])
settings = {**STOPPABLE, "data": photos, "method": "tests.stopping.Groups", "trainer.chunk_size": 8}
crl.pretrain(out=folder / "straight", **settings, **{"wandb.mode": "offline"})

for signals in (
    [[0, 2, signal.SIGTERM, False]],
    [[1, 5, signal.SIGUSR1, False]],
    [[0, 8, signal.SIGTERM, False], [1, 9, signal.SIGTERM, False]],
):
    os.environ["SIGNALS"] = json.dumps(signals)
    try:
        crl.pretrain(out=folder / "stopped", **settings)
    except SystemExit as stop:
        print(f"> stop {stop.code} at {crl.Run(folder / 'stopped').state.step}")
    dist.barrier()
del os.environ["SIGNALS"]
crl.pretrain(out=folder / "stopped", **settings)

try:
    crl.pretrain(out=folder / "other", **settings | {"split_seed": rank})
except crl.UserError as error:
    print("> differ" if "The nodes hold different data" in str(error) else error)

cpu = TrainerConfig("cpu")
with running_on(None, cpu) as hardware:
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
    time.sleep(3 * rank)  # a long scan
    launch(dist.barrier, hardware)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=600))
print("> waited", flush=True)

process_group.BEAT_SECONDS, process_group._GRACE_SECONDS = 0.02, 0
with running_on(None, cpu):
    if rank:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)  # as in an NCCL collective, which does not notice
