import shutil
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import crl_lightning as crl
from crl_lightning import distributed
from crl_lightning.cli import main
from crl_lightning.commands import doctor
from crl_lightning.config.hardware import Hardware
from crl_lightning.engine import gradient_check
from crl_lightning.methods import SimCLR, trainable
from tests.support import on_ranks


def verdicts(findings):
    return {finding.name: finding.passed for finding in findings}


@pytest.mark.slow
def test_two_processes_pass_and_each_fault_is_found():
    def examine():
        hardware = Hardware("cpu", 2, 1, "bf16-mixed")
        healthy = verdicts(gradient_check.check_gradients(hardware, None))
        exact = Hardware("cpu", 2, 1, "64-true")
        with mock.patch.object(trainable, "synchronize_batch_norms", return_value={}):
            unsynchronised = [gradient_check._check("", each).passed for each in (exact, hardware)]
        reduce = torch.distributed.all_reduce

        def too_large(ctx, gradient):  # a fault that a fixed limit of 0.3 would let through
            reduce(gradient := gradient.clone())
            return 1.3 * gradient.chunk(2)[distributed.rank()]

        with mock.patch.object(distributed._Gather, "backward", staticmethod(too_large)):
            unsynchronised.append(gradient_check._check("", hardware).passed)

        def detached(ctx, gradient):
            return gradient.chunk(2)[distributed.rank()]

        distributed._Gather.backward = staticmethod(detached)
        torch.distributed.all_reduce = partial(
            torch.distributed.all_reduce, op=torch.distributed.ReduceOp.MAX
        )
        return healthy, unsynchronised, verdicts(gradient_check.check_gradients(hardware, None))

    healthy, unsynchronised, broken = on_ranks(examine, 2)[0]
    checks = "gradients", "collectives", "synchronised BatchNorm", "bf16-mixed"
    assert healthy == dict.fromkeys(checks, True) | {"compiled": None}
    assert unsynchronised == [False] * 3
    assert broken == dict.fromkeys(checks, False) | {"compiled": None}


@pytest.mark.slow
def test_one_rank_can_check_its_gradients_in_a_group_of_its_own():
    findings = doctor._findings(Hardware("cpu", 1, 1, "32-true", "gloo"), crl.DoctorConfig())
    assert [f.name for f in findings if f.passed][:3] == ["gradients", "collectives", "32-true"]


def test_the_command_fails_for_too_little_shared_memory(monkeypatch, capsys):
    flags = ["doctor", "--devices", "1", "--trainer.accelerator", "cpu", "--trainer.workers", "2"]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64e6))
    assert main([*flags, "--image_size", "32"]) == 0
    assert main(flags) == 1
    assert "FAILED   shared memory: 2 worker(s) a process need 462 MB" in capsys.readouterr().out


def test_a_precision_that_the_device_lacks_is_a_finding(monkeypatch):
    def step(self, views, batch_idx):
        if torch.is_autocast_enabled("cpu"):
            raise RuntimeError("no kernel for bf16")
        return self.compute_loss(views)

    monkeypatch.setattr(SimCLR, "training_step", step)
    checkup = crl.doctor(devices=1, trainer={"accelerator": "cpu", "precision": "bf16-mixed"})
    assert not checkup.passed
    assert ("bf16-mixed", False, "no kernel for bf16") in checkup.findings["1 x cpu, gloo"]
