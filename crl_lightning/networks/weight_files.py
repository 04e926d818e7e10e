"""Reading the tensors in a file of weights, without running any code from it."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from crl_lightning.errors import UserError, require

_DICTIONARIES = re.compile(r"dict|CfgNode", re.IGNORECASE)
_OLD_FORMAT = b"\x80\x02\x8a\x0a"  # the start of its pickled magic number


class WeightFile(NamedTuple):
    """A file's tensors by their dotted names, and its entry `arch`, which MoCo's scripts save."""

    tensors: dict[str, Tensor]
    architecture: object


class _Ignored:
    """Stands in for a class or a function that a file names, and discards what it is given."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _Dictionary:
    """Stands in for a kind of dictionary, since torch fills only those that it knows."""

    def __new__(cls, *args: object) -> Any:
        return OrderedDict()


def read_weights(path: Path) -> WeightFile:
    """Read a safetensors file, or what `torch.save` wrote, however deeply its dicts are nested."""
    require(path.is_file(), f"{path} is not a file. Give --weights a .safetensors or .pt file.")
    with path.open("rb") as file:
        require(
            file.read(len(_OLD_FORMAT)) != _OLD_FORMAT,
            f"{path} has the format of torch before 1.6, which torch cannot read safely.\nIf you "
            "trust it, convert it: torch.save(torch.load(OLD, 'cpu', weights_only=False), NEW)",
        )
    try:
        safe = path.suffix.lower() == ".safetensors"
        content = safetensors.torch.load_file(path) if safe else _unpickled(path)
        tensors = dict(_tensors(content))
    except Exception as error:  # a damaged archive or pickle can fail in any way
        raise UserError(
            f"{path} is damaged, or holds Python objects that cannot be read without running "
            "code. Use an intact copy of a plain state dict."
        ) from error
    require(
        tensors,
        f"{path} holds no state dict. If it is a pickled model, save its state_dict() instead.",
    )
    return WeightFile(tensors, content.get("arch") if isinstance(content, Mapping) else None)


def _unpickled(path: Path) -> Any:
    """Load with torch's restricted reader, and with stand-ins for whatever it does not allow.

    Training scripts save their settings too, as namespaces, OmegaConf trees or NumPy values.
    """
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins: list[Any] = [
        (_Dictionary if _DICTIONARIES.search(name) else _Ignored, name) for name in names
    ]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True)


def _tensors(content: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield name[1:], content
    elif isinstance(content, Mapping):
        for key, value in content.items():
            yield from _tensors(value, f"{name}.{key}")
