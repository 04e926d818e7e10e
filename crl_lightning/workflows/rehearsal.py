"""Single training steps on every rank, each beside the same step of one process in float64."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from crl_lightning.errors import UserError, brief
from crl_lightning.methods import SimCLR
from crl_lightning.networks import build_encoder
from crl_lightning.optim import OptimizerConfig
from crl_lightning.workflows.hardware import Hardware, can_compile

_SIZE, _IMAGES_PER_RANK = 32, 32
_EXACT = 1e-6
# Rounding flips a few ReLUs, and a GPU's fp32 convolutions keep ten bits.
_ROUNDED = {"32-true": 0.1, "16-mixed": 0.2, "bf16-mixed": 0.3}
_LOSS_SCALE = 2.0**8  # fp16's usual first scale overflows on purpose, and that step is skipped


class Finding(NamedTuple):
    """`passed` is None for a check that does not apply here."""

    name: str
    passed: bool | None
    detail: str


def rehearse(hardware: Hardware, compiling: bool | None) -> list[Finding]:
    """Every rank must call this."""
    exact, precision = replace(hardware, precision="64-true"), hardware.precision
    # Without synchronised BatchNorm, only frozen statistics give one process's result.
    live = hardware.accelerator == "cuda" or hardware.ranks == 1
    findings = [_check("gradients", exact, live=False), _collective(hardware)]
    name = "synchronised BatchNorm"
    if live and hardware.ranks > 1:
        findings.append(_check(name, exact, live))
    else:
        findings.append(Finding(name, None, "it takes two processes or more, on GPUs"))
    findings.append(_check(precision, hardware, live))
    if compiling is False or (compiling is None and hardware.accelerator == "cpu"):
        findings.append(Finding("compiled", None, "add --trainer.compile to check it"))
    elif can_compile(hardware.accelerator):
        findings.append(_check("compiled", hardware, live, compiled=True))
    else:
        detail = "torch.compile does not work here (is there a C++ compiler?), so runs go without"
        findings.append(Finding("compiled", False if compiling else None, detail))
    return findings


def _collective(hardware: Hardware) -> Finding:
    if not dist.is_initialized():
        return Finding("collectives", None, "there is one process")
    device = "cuda" if hardware.accelerator == "cuda" else "cpu"
    values = torch.full([2**22], dist.get_rank() + 1, device=device)
    dist.all_reduce(values)
    wrong = int((values != hardware.ranks * (hardware.ranks + 1) // 2).sum())
    return Finding("collectives", not wrong, f"{wrong:,} of {len(values):,} sums are wrong")


def _check(name: str, hardware: Hardware, live: bool, compiled: bool = False) -> Finding:
    torch.manual_seed(0)
    optimizer = OptimizerConfig("sgd", lr=0, lr_scaling="none")
    method = SimCLR(
        build_encoder("small_cnn", _SIZE), optimizer, sync_batchnorm=hardware.accelerator == "cuda"
    )
    method.train(live)
    pictures = torch.rand(_IMAGES_PER_RANK * hardware.ranks, 3, 4, 4)
    views = F.interpolate((pictures + torch.rand(2, *pictures.shape)).flatten(0, 1) / 2, _SIZE)
    expected = _one_process(copy.deepcopy(method).double(), views.double())
    if compiled:
        method.encoder.compile()
    try:
        found = _every_rank(method, views.unflatten(0, (2, -1)), hardware)
    except UserError:
        raise
    except Exception as error:  # whatever the device lacks is a finding
        return Finding(name, False, brief(error))
    errors = [float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True)]
    limit = _ROUNDED.get(hardware.precision, _EXACT)
    detail = f"the gradient is {errors[0]:.1g} from one process's in float64"
    detail += f", and the statistics {errors[1]:.1g}" * live + f" (limit {limit:g})"
    return Finding(name, all(error <= limit for error in errors), detail)


def _one_process(method: SimCLR, views: Tensor) -> tuple[Tensor, Tensor]:
    """NT-Xent written out, so that it shares no collective with what it checks."""
    embeddings = F.normalize(method.head(method.encoder(views)))
    logits = (embeddings @ embeddings.T / method.temperature).fill_diagonal_(-torch.inf)
    F.cross_entropy(logits, torch.arange(len(views)).roll(len(views) // 2)).backward()
    return _measure(method)


def _every_rank(method: SimCLR, views: Tensor, hardware: Hardware) -> tuple[Tensor, Tensor]:
    measured: list[tuple[Tensor, Tensor]] = []

    def measure(*_: Any) -> None:
        measured.append(_measure(method))

    probe = pl.callbacks.LambdaCallback(on_before_optimizer_step=measure)
    trainer = hardware.trainer(max_steps=1, callbacks=[probe])
    if getattr(trainer.precision_plugin, "scaler", None) is not None:
        trainer.precision_plugin.scaler = torch.GradScaler(init_scale=_LOSS_SCALE)  # type: ignore[attr-defined]
    share = views.chunk(hardware.ranks, dim=1)[trainer.global_rank]
    trainer.fit(method, iter([share]))
    return measured[0]


def _measure(module: nn.Module) -> tuple[Tensor, Tensor]:
    gradients = [p.grad for p in module.parameters() if p.grad is not None]
    # A fresh layer's means are zero, so all that they hold comes from this step.
    means = [buffer for name, buffer in module.named_buffers() if name.endswith("running_mean")]
    gradient, mean = (
        torch.cat([t.flatten() for t in part]).double().cpu() for part in (gradients, means)
    )
    return gradient, mean if module.training else mean + 1
