"""Loading a user's file of weights, with a check for missing and unexpected tensors."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from crl_lightning.errors import UserError, abridge, require

_CLASSIFIERS = ("fc", "classifier", "head", "heads", "AuxLogits", "aux1", "aux2")
_ADVICE = "Check --encoder, --stem, --image_size and --encoder_args."


def load_weights(backbone: nn.Module, path: Path) -> list[str]:
    """Load the part of the file that has all of `backbone`'s names, under any prefix.

    Return the names of the unused tensors, such as those of a classifier.
    """
    state, own = dict(_tensors(_read(path))), backbone.state_dict()
    needed = [name for name in own if not name.endswith("num_batches_tracked")]
    require(needed, f"The encoder has no weights to load from {path}. {_ADVICE}")
    prefixes = {key.removesuffix(name) for key in state for name in needed if key.endswith(name)}
    lacking = {p: [name for name in needed if p + name not in state] for p in sorted(prefixes)}
    missing = min(lacking.values(), key=len, default=needed)
    misfit = f"{path} does not fit the encoder"
    require(not missing, f"{misfit}: it lacks {abridge(missing)}. {_ADVICE}")
    whole = [prefix for prefix, names in lacking.items() if not names]
    require(len(whole) == 1, f"{path} holds several such networks: {abridge(whole)}. Keep one.")
    found = {key.removeprefix(whole[0]): state[key] for key in state if key.startswith(whole[0])}
    later = {key.split(".")[0] for key in found if key not in own}
    heads = {*_CLASSIFIERS}
    if isinstance(backbone, nn.Sequential) and len(later) == 1:  # one layer after the last
        heads |= {name for name in later if name.isdecimal() and int(name) >= len(backbone)}
    extra = [name for name in found if name not in own and name.split(".")[0] not in heads]
    require(not extra, f"{misfit}, which has no {abridge(extra)}. {_ADVICE}")
    for name in needed:
        require(
            found[name].shape == own[name].shape,
            f"{misfit}: {name} is {list(found[name].shape)}, not {list(own[name].shape)}. "
            f"{_ADVICE}",
        )
        require(found[name].float().isfinite().all(), f"{path}: {name} holds NaN or infinity.")
    backbone.load_state_dict({name: found.get(name, value) for name, value in own.items()})
    used = {whole[0] + name for name in own}
    return [key for key in state if key not in used]


def weights_digest(module: nn.Module) -> str:
    """Return a hash of a module's layer types, parameters and buffers."""
    digest = hashlib.sha256(str([type(layer).__name__ for layer in module.modules()]).encode())
    for tensor in (*module.parameters(), *module.buffers()):
        digest.update(tensor.detach().cpu().double().numpy().tobytes())
    return digest.hexdigest()


def describe_names(names: Sequence[str]) -> str:
    """Describe tensors for a message, by their number and the modules that hold them."""
    modules = list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))
    return f"{len(names):,} tensor(s), of {abridge(modules)}"


def _read(path: Path) -> Any:
    require(path.is_file(), f"{path} is not a file. Give --weights a .safetensors or .pt file.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged archive or pickle can fail in any way
        raise UserError(
            f"{path} is damaged, or holds Python objects, which could run code when read. "
            "Use an intact copy of a plain state dict."
        ) from error


def _tensors(content: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield name[1:], content
    elif isinstance(content, Mapping):
        for key, value in content.items():
            yield from _tensors(value, f"{name}.{key}")
