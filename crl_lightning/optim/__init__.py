"""AdamW, Muon, SGD and LARS, with a linear warm-up and cosine decay."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from crl_lightning.errors import require
from crl_lightning.optim.lars import LARS
from crl_lightning.optim.muon import Muon
from crl_lightning.optim.sgd import SGD

OptimizerName = Literal["adamw", "muon", "sgd", "lars"]
REFERENCE_BATCH_SIZE = 256
_DEFAULTS: dict[str, dict[str, Any]] = {
    "adamw": {"lr": 4e-3, "weight_decay": 0.05, "lr_scaling": "sqrt"},
    "muon": {"lr": 0.05, "weight_decay": 0.05, "lr_scaling": "sqrt"},
    "sgd": {"lr": 0.12, "weight_decay": 5e-4, "lr_scaling": "linear"},
    "lars": {"lr": 0.3, "weight_decay": 1e-6, "lr_scaling": "linear"},
}


@dataclass
class OptimizerConfig:
    """The optimiser and its schedule. Settings left at null take the optimiser's own default.

    Args:
        name: Which optimiser; by default adamw, or for SimCLR the one that suits the job.
        lr: Peak learning rate at a global batch size of 256.
        lr_scaling: How the learning rate scales with the global batch size.
        weight_decay: Applied to weights, never to biases or norms.
        momentum: Momentum, or AdamW's first beta.
        trust: LARS's trust coefficient.
        warmup: Share of the steps over which the learning rate rises.
        clip_norm: The largest norm of the whole gradient; null for no clipping.
        clip_trust: Whether LARS caps each layer's learning rate at the global one.
    """

    name: OptimizerName | None = None
    lr: float | None = None
    lr_scaling: Literal["linear", "sqrt", "none"] | None = None
    weight_decay: float | None = None
    momentum: float = 0.9
    trust: float = 0.001
    warmup: float = 0.1
    clip_norm: float | None = None
    clip_trust: bool = False

    def __post_init__(self) -> None:
        require(
            self.name in (None, *_DEFAULTS),
            f"optimizer.name is {self.name}; use {', '.join(_DEFAULTS)}.",
        )
        for name in ("lr", "weight_decay", "trust"):
            value = getattr(self, name)
            require(value is None or value >= 0, f"optimizer.{name} is {value}; use 0 or more.")
        require(
            self.clip_norm is None or self.clip_norm > 0,
            f"optimizer.clip_norm is {self.clip_norm}; use a positive number, or null for none.",
        )
        for name in ("momentum", "warmup"):
            value = getattr(self, name)
            require(0 <= value < 1, f"optimizer.{name} is {value}; use at least 0 and below 1.")

    def completed(self, slower: float = 1) -> Self:
        """Return a copy with the defaults filled in, and a default `lr` divided by `slower`."""
        own = _DEFAULTS[self.name or "adamw"]
        defaults: dict[str, Any] = own | {"name": "adamw", "lr": own["lr"] / slower}
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})

    def peak_learning_rate(self, batch_size: int) -> float:
        """Return the learning rate at the end of the warm-up, for this global batch size."""
        config = self.completed()
        exponent = {"linear": 1.0, "sqrt": 0.5, "none": 0.0}[cast(str, config.lr_scaling)]
        return float(cast(float, config.lr) * (batch_size / REFERENCE_BATCH_SIZE) ** exponent)


def hidden_weights(encoder: nn.Module) -> set[Tensor]:
    """Return the linear and convolution weights, except embeddings and grouped convolutions."""
    tables = {layer.weight for layer in encoder.modules() if isinstance(layer, nn.Embedding)}
    mixing = (
        layer
        for layer in encoder.modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and getattr(layer, "groups", 1) == 1
    )
    return {layer.weight for layer in mixing} - tables


def build_optimizer(
    module: nn.Module,
    config: OptimizerConfig,
    batch_size: int,
    scales: Mapping[nn.Parameter, float] | None = None,
    hidden: Set[Tensor] = frozenset(),
    dtype: torch.dtype = torch.float32,
) -> Optimizer:
    """Return an optimiser for `module`. 1-D parameters get no weight decay or LARS scaling.

    `scales` gives some parameters a multiple of the learning rate. The first group always has the
    learning rate itself. Muon orthogonalises the updates of the `hidden` weights, in `dtype`.
    """
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    exempt = {parameter for parameter in trainable if parameter.ndim <= 1}
    for layer in module.modules():
        exempt.update(getattr(layer, "undecayed", ()))
    decay = float(cast(float, config.completed().weight_decay))
    lr, momentum, scales = (
        config.peak_learning_rate(batch_size),
        float(config.momentum),
        scales or {},
    )
    groups: list[dict[str, Any]] = []
    for scale in (1.0, *sorted(set(scales.values()) - {1.0}, reverse=True)):
        own = [parameter for parameter in trainable if scales.get(parameter, 1.0) == scale]
        weights, others = [p for p in own if p not in exempt], [p for p in own if p in exempt]
        groups += [
            {"params": weights, "lr": scale * lr, "weight_decay": decay},
            {"params": others, "lr": scale * lr, "weight_decay": 0.0, "adaptive": False},
        ]
    if config.name == "muon":
        groups = [
            group
            | {"orthogonal": orthogonal}
            | {"params": [p for p in group["params"] if (p in hidden) == orthogonal]}
            for group in groups
            for orthogonal in (True, False)
        ]
        return Muon(groups, lr, momentum, dtype=dtype)
    if config.name == "lars":
        return LARS(groups, lr, momentum, trust=float(config.trust), clip_trust=config.clip_trust)
    if config.name == "sgd":
        return SGD(groups, lr, momentum)
    optimizer = torch.optim.AdamW(groups, lr, betas=(momentum, 0.999), fused=True)
    optimizer.register_load_state_dict_pre_hook(_stay_fused)
    return optimizer


def _stay_fused(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Keep AdamW fused when it loads an older fp16 checkpoint, which says that it is not."""
    state["param_groups"] = [group | {"fused": True} for group in state["param_groups"]]


def warmup_length(total_steps: int, warmup: float) -> int:
    """Return the number of steps over which the learning rate rises."""
    return round(warmup * total_steps)


def warmup_cosine(optimizer: Optimizer, total_steps: int, warmup: float) -> LambdaLR:
    """Return a per-step schedule: a linear warm-up, then a cosine decay to zero."""
    warmup_steps = warmup_length(total_steps, warmup)

    def factor(step: int) -> float:
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        progress = min(1.0, (step - warmup_steps) / max(1, total_steps - warmup_steps))
        return (1 + math.cos(math.pi * progress)) / 2

    return LambdaLR(optimizer, factor)
