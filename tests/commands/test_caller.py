"""The program that calls the Python API keeps its own state."""

import subprocess
import sys

import pytest

SCRIPT = """
import multiprocessing, os, random, sys
import sklearn
import numpy as np, torch
import crl_lightning as crl
from crl_lightning.commands import pretrain

def state():
    numbers = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    hooks = sys.excepthook, sys.exit, multiprocessing.get_start_method(allow_none=True)
    return {"random": numbers, "hooks": hooks, **os.environ}

def call(function, *args, **options):
    before = state()
    try:
        function(*args, **options)
    except crl.UserError:
        print("> refused")
    after = state()
    print(">", [name for name in before | after if before.get(name) != after.get(name)])

torch.manual_seed(123)
job = {"data": sys.argv[1], "encoder": "small_cnn", "image_size": 8, "max_steps": 1}
job |= {"trainer": {"accelerator": "cpu", "workers": 1, "progress": False}}
call(crl.pretrain, out="failed", batch_size=1000, **job)
call(crl.pretrain, out="two", devices=2, **job)
call(crl.probe, "two", out="probe", label_curve=False, trainer={"accelerator": "cpu"})
call(crl.load, "two")
call(crl.Run("two").encoder)
call(crl.export, "probe", out="probe.safetensors")
"""


@pytest.mark.slow
def test_a_script_that_imports_others_before_torch_runs_and_keeps_its_state(photos, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", photos]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    lines = [line[2:] for line in result.stdout.splitlines() if line.startswith("> ")]
    assert lines == ["refused", *["[]"] * 6]
