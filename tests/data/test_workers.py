import subprocess
import sys

import pytest

SCRIPT = """
import gc, multiprocessing, os, sys
import numpy as np, torch
from crl_lightning.data import UnlabeledDataModule
from crl_lightning.data.processes.parallel import parallel_map

print("script")
if sys.argv[1] != "None":
    multiprocessing.set_start_method(sys.argv[1])

class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return 8
    def __getitem__(self, index):
        return np.random.default_rng(index).integers(256, size=(140 + index, 140, 3), dtype="uint8")

def first_batch(count):
    data = UnlabeledDataModule(Pictures(), image_size=8, batch_size=4, workers=count, preload=False)
    return next(iter(data.train_dataloader())).inputs

gc.disable()  # so that the first loader is still garbage when the next workers are forked
print(torch.equal(first_batch(1), first_batch(0)))
sys.mark = True  # only a fork has it
def work(chunk):
    if chunk < 2:
        gc.collect()
    return os.getpid(), hasattr(sys, "mark")
found = dict(parallel_map(work, range(64), "", 2))
print(len(found), *set(found.values()))
print(multiprocessing.get_start_method(allow_none=True))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
@pytest.mark.parametrize(("method", "forked"), [(None, True), ("spawn", False)])
def test_a_script_with_no_guard_runs_once_and_keeps_its_start_method(tmp_path, method, forked):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", str(method)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == ["script", "True", f"2 {forked}", str(method)]
