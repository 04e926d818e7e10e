"""Single training steps on every rank, each beside the same step of one process."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from crl_lightning.config.hardware import Hardware
from crl_lightning.devices import WITHOUT_FLOAT64
from crl_lightning.engine.trainer import can_compile, make_trainer, rank_device
from crl_lightning.errors import UserError, brief
from crl_lightning.methods import SimCLR
from crl_lightning.networks import build_encoder
from crl_lightning.optim import OptimizerConfig
from crl_lightning.randomness import seed_torch

_SIZE, _IMAGES_PER_RANK = 32, 32
_EXACT = 1e-6
# In a lower precision, the limit is a multiple of what rounding does to one process on this device.
_ROUNDING_MULTIPLE, _LOWEST_LIMIT, _HIGHEST_LIMIT = 3, 0.01, 0.3
_LOSS_SCALE = 2.0**8  # fp16's usual first scale overflows on purpose, and that step is skipped


class Finding(NamedTuple):
    """The result of one check. `passed` is None if the check does not apply here."""

    name: str
    passed: bool | None
    detail: str


def check_gradients(hardware: Hardware, compiling: bool | None) -> list[Finding]:
    """Return what each check finds. Every rank must call this."""
    exact, several = replace(hardware, precision="64-true"), hardware.ranks > 1
    if hardware.accelerator in WITHOUT_FLOAT64:
        findings = [Finding("gradients", None, "this device has no float64")]
    else:
        findings = [_check("gradients", exact, live=False)]
    findings.append(_collective(hardware))
    name = "synchronised BatchNorm"
    findings.append(_check(name, exact) if several else Finding(name, None, "there is one process"))
    findings.append(_check(hardware.precision, hardware))
    if compiling is False or (compiling is None and hardware.accelerator != "cuda"):
        findings.append(Finding("compiled", None, "add --trainer.compile to check it"))
    elif can_compile(hardware.accelerator):
        findings.append(_check("compiled", hardware, compiled=True))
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


def _check(name: str, hardware: Hardware, live: bool = True, compiled: bool = False) -> Finding:
    """Compare one step of all ranks with that of one process. `live` BatchNorm is not frozen."""
    seed_torch(0)
    method = _smooth_method().train(live)
    pictures = torch.rand(_IMAGES_PER_RANK * hardware.ranks, 3, 4, 4)
    views = F.interpolate((pictures + torch.rand(2, *pictures.shape)).flatten(0, 1) / 2, _SIZE)
    expected, limit = _one_process(copy.deepcopy(method).double(), views.double()), _EXACT
    try:
        if hardware.precision != "64-true":
            device, exact = rank_device(hardware), expected
            alone = copy.deepcopy(method).to(device.device)
            expected = _one_process(alone, views.to(device.device), device.precision)
            rounding = max(_distances(expected, exact))
            if not rounding <= _HIGHEST_LIMIT:
                return Finding(name, False, f"even one process is {rounding:.1g} from float64")
            limit = min(max(_ROUNDING_MULTIPLE * rounding, _LOWEST_LIMIT), _HIGHEST_LIMIT)
        if compiled:
            method.encoder.compile()
        found = _every_rank(method, views.unflatten(0, (2, -1)), hardware)
    except UserError:
        raise
    except Exception as error:  # whatever the device lacks is a finding
        return Finding(name, False, brief(error))
    errors = _distances(found, expected)
    detail = f"the gradient is {errors[0]:.1g} from one process's"
    detail += f", and the statistics {errors[1]:.1g}" * live + f" (limit {limit:.1g})"
    return Finding(name, all(error <= limit for error in errors), detail)


def _smooth_method() -> SimCLR:
    """Return SimCLR without ReLUs: rounding flips some of those, which would drown small faults."""
    optimizer = OptimizerConfig("sgd", lr=0, lr_scaling="none")
    method = SimCLR(build_encoder("small_cnn", _SIZE), optimizer)
    for name, layer in list(method.named_modules()):
        if isinstance(layer, nn.ReLU):
            method.set_submodule(name, nn.SiLU())
    return method


def _distances(found: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor]) -> list[float]:
    return [float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True)]


def _one_process(
    method: SimCLR,
    views: Tensor,
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> tuple[Tensor, Tensor]:
    """NT-Xent written out, so that it shares no collective with what it checks."""
    with precision():
        outputs = method.head(method.encoder(views))
    embeddings = F.normalize(outputs.to(views.dtype))
    logits = (embeddings @ embeddings.T / method.temperature).fill_diagonal_(-torch.inf)
    twins = torch.arange(len(views), device=views.device).roll(len(views) // 2)
    (_LOSS_SCALE * F.cross_entropy(logits, twins)).backward()
    gradient, mean = _measure(method)
    return gradient / _LOSS_SCALE, mean


def _every_rank(method: SimCLR, views: Tensor, hardware: Hardware) -> tuple[Tensor, Tensor]:
    measured: list[tuple[Tensor, Tensor]] = []

    def measure(*_: Any) -> None:
        measured.append(_measure(method))

    probe = pl.callbacks.LambdaCallback(on_before_optimizer_step=measure)
    trainer = make_trainer(hardware, [probe], max_steps=1)
    precision: Any = trainer.precision_plugin
    if getattr(precision, "scaler", None) is not None:
        precision.scaler = torch.GradScaler(hardware.accelerator, init_scale=_LOSS_SCALE)
    share = views.chunk(hardware.ranks, dim=1)[trainer.global_rank]
    trainer.fit(method, iter([share]))
    return measured[0]


def _measure(module: nn.Module) -> tuple[Tensor, Tensor]:
    gradients = [p.grad for p in module.parameters() if p.grad is not None]
    # A fresh layer's means are zero, so all that they hold comes from this step.
    means = [buffer for name, buffer in module.named_buffers() if name.endswith("running_mean")]
    gradient, mean = (
        torch.cat([t.flatten() for t in part]).cpu().double() for part in (gradients, means)
    )
    return gradient, mean if module.training else mean + 1
