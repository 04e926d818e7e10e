"""What earlier releases stored, in today's form. The files themselves are never rewritten."""

from collections.abc import Mapping
from typing import Any

from crl_lightning.config.schema import ProbeConfig
from crl_lightning.files import plain

FORMAT_VERSION = 6
_ADDED: dict[str, dict[str, Any]] = {
    "views": {"preset": "natural", "quarter_turns": False},
    "monitor": {"stop_on_plateau": False},
}


def upgrade(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint of any format so far as one of `FORMAT_VERSION`."""
    if checkpoint["format_version"] == 1:  # it knew images by their bytes alone
        checkpoint["split"]["pictures"] = checkpoint["split"]["hashes"]
    if checkpoint["format_version"] <= 3 and checkpoint["command"] == "probe":
        state = checkpoint["state_dict"]
        checkpoint["classifier"] = {name: state[f"head.{name}"] for name in ("weight", "bias")}
    if "pretraining" in checkpoint:  # the first probes did not record how far it had come
        stage = {"step": 1, "warmup_steps": 0, "finished": True}
        checkpoint["pretraining"].setdefault("stage", stage)
    checkpoint.setdefault("literal_layouts", checkpoint["format_version"] <= 5)
    return checkpoint | {"format_version": FORMAT_VERSION}


def is_pretraining(settings: Mapping[str, Any]) -> bool:
    """Return whether these are the settings of `crl pretrain`."""
    return "labeled" in settings


def upgrade_settings(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a run's settings, with those added since at the values that it was trained with."""
    if isinstance(settings.get("optimizer"), Mapping):
        settings = {**settings, "optimizer": {"clip_trust": False, **settings["optimizer"]}}
    if "penalty" in settings:
        return plain(ProbeConfig()) | dict(settings)
    if not is_pretraining(settings) or not isinstance(settings.get("views"), Mapping):
        return settings
    sections = {name: added | (settings.get(name) or {}) for name, added in _ADDED.items()}
    as_trained = {"freeze_batchnorm": False, "train_layers": "all", "keep": "end"}
    return {**as_trained, **settings, **sections}
