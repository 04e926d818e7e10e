"""Pooling a window's hidden states into features, as sentence-transformers does."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from crl_lightning.errors import require

MEAN = "mean"
POOLING_FILE = Path("1_Pooling/config.json")
# Each mode's switch in that file, in the order in which the library joins their outputs.
_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    MEAN: "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


class Pooling:
    """One pooling mode, or several as in `cls+mean`, whose outputs are concatenated."""

    def __init__(self, name: str = MEAN) -> None:
        self.name, self._modes = name, str(name).split("+")
        require(
            set(self._modes) <= _SWITCHES.keys(),
            f"Unknown pooling {name}. Set encoder_args.pooling to {', '.join(_SWITCHES)}.",
        )

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Pooling:
        """Read the content of `POOLING_FILE`, which names the modes or has a switch for each."""
        switched_on = [mode for mode, switch in _SWITCHES.items() if config.get(switch)]
        modes = config.get("pooling_mode") or switched_on or MEAN
        return cls(modes if isinstance(modes, str) else "+".join(modes))

    def save(self, folder: Path, width: int) -> None:
        """Add the files with which sentence-transformers pools the model in `folder` this way."""
        config: dict[str, Any] = {"word_embedding_dimension": width}
        config |= {switch: mode in self._modes for mode, switch in _SWITCHES.items()}
        if len(self._modes) > 1:  # the switches have no order
            config["pooling_mode"] = self._modes
        parts = {"": "Transformer", POOLING_FILE.parent.name: "Pooling"}
        modules = [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (path, kind) in enumerate(parts.items())
        ]
        (folder / POOLING_FILE).parent.mkdir()
        (folder / POOLING_FILE).write_text(json.dumps(config, indent=2), "utf-8")
        (folder / "modules.json").write_text(json.dumps(modules, indent=2), "utf-8")

    def __call__(self, states: Tensor, present: Tensor) -> Tensor:
        """Pool `states` [N, L, D] where `present` [N, L] is true. Padding is on the right."""
        return torch.cat([_pooled(mode, states, present[..., None]) for mode in self._modes], dim=1)


def _pooled(mode: str, states: Tensor, present: Tensor) -> Tensor:
    counts = present.sum(dim=1)
    match mode:
        case "cls":
            return states[:, 0]
        case "lasttoken":
            return states.take_along_dim(counts[..., None] - 1, dim=1)[:, 0]
        case "max":
            return states.masked_fill(~present, -torch.inf).amax(dim=1)
        case "weightedmean":
            positions = present.cumsum(dim=1) * present
            return (states * positions).sum(dim=1) / positions.sum(dim=1)
        case "mean_sqrt_len_tokens":
            return (states * present).sum(dim=1) / counts.sqrt()
        case _:
            return (states * present).sum(dim=1) / counts
