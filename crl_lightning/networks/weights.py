"""Loading a user's file of weights, with a check for missing and unexpected tensors."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from crl_lightning.errors import UserError, abridge, require
from crl_lightning.networks import weight_layouts as layouts
from crl_lightning.networks.weight_files import read_weights

_ADVICE = "Check --encoder, --stem, --image_size and --encoder_args."


class Loaded(NamedTuple):
    """What `load_weights` did.

    Attributes:
        left_out: The names of the unused tensors, such as those of a classifier.
        facts: What it chose and changed, to print at the start of a command.
        self_supervised: Whether the file is from one of the known self-supervised projects.
    """

    left_out: list[str]
    facts: dict[str, str]
    self_supervised: bool


def load_weights(backbone: nn.Module, path: Path, prefix: str | None = None) -> Loaded:
    """Load the part of the file that has all of `backbone`'s names, under `prefix` or any other."""
    file, own = read_weights(path), backbone.state_dict()
    state = layouts.in_timm_names(file.tensors, backbone)
    needed = [name for name in own if not name.endswith("num_batches_tracked")]
    require(needed, f"The encoder has no weights to load from {path}. {_ADVICE}")
    prefixes, children = _networks(state, needed, backbone, path)
    chosen, role = _choose(prefixes, prefix, state, path)
    keys = {
        _renamed(key.removeprefix(chosen), children): key for key in state if key.startswith(chosen)
    }
    found = {name: state[key] for name, key in keys.items()}
    _check_heads(backbone, file.architecture, chosen)
    facts = {"weights": role} if role else {}

    misfit = f"{path} does not fit the encoder"
    parts = layouts.training_parts(backbone, {_top(name) for name in found if name not in own})
    extra = [name for name in found if name not in own and _top(name) not in parts]
    require(not extra, f"{misfit}, which has no {abridge(extra)}. {_ADVICE}")
    for name in needed:
        theirs, shape = found[name], own[name].shape
        require(theirs.float().isfinite().all(), f"{path}: {name} holds NaN or infinity.")
        if theirs.shape != shape:
            resampled = layouts.resampled_positions(backbone, name, theirs, own[name])
            if resampled is None:
                raise UserError(
                    f"{misfit}: {name} is {list(theirs.shape)}, not {list(shape)}. {_ADVICE}"
                )
            found[name] = resampled
            facts["positions"] = f"resampled from {theirs.shape[1]:,} tokens to {shape[1]:,}"
    backbone.load_state_dict({name: found.get(name, value) for name, value in own.items()})
    used = {keys.get(name) for name in own}
    if left_out := [key for key in state if key not in used]:
        facts["left out"] = f"{describe_names(left_out)}, which the encoder does not use"
    return Loaded(left_out, facts, layouts.is_self_supervised(state))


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


def _top(name: str) -> str:
    return name.partition(".")[0]


def _renamed(name: str, children: Mapping[str, str]) -> str:
    top, dot, rest = name.partition(".")
    return children.get(top, top) + dot + rest


def _networks(
    state: Mapping[str, Tensor], needed: list[str], backbone: nn.Module, path: Path
) -> tuple[list[str], dict[str, str]]:
    """Return the prefixes that hold every name, and our names for any numbered children."""
    missing = needed
    for children in ({}, layouts.numbered_children(backbone)):
        theirs = {_renamed(name, children): name for name in needed}
        prefixes = {
            key.removesuffix(name) for key in state for name in theirs if key.endswith(name)
        }
        lacking = {p: [theirs[n] for n in theirs if p + n not in state] for p in sorted(prefixes)}
        if whole := [prefix for prefix, names in lacking.items() if not names]:
            return whole, {number: name for name, number in children.items()}
        missing = min([missing, *lacking.values()], key=len)
    raise UserError(f"{path} does not fit the encoder: it lacks {abridge(missing)}. {_ADVICE}")


def _choose(
    prefixes: list[str], asked: str | None, state: Mapping[str, Tensor], path: Path
) -> tuple[str, str]:
    """Return the prefix to load and a line that says so. `asked` may be any whole parts of one."""
    names = {prefix: prefix.removesuffix(".") for prefix in prefixes}
    if asked is not None:
        asked = asked.strip(".")
        exact = [prefix for prefix in prefixes if names[prefix] == asked]
        prefixes = exact or [prefix for prefix in prefixes if f".{asked}." in f".{prefix}"]
        require(
            prefixes,
            f"{path} has no such network under {asked}. "
            f"Give --weights_prefix {' or '.join(name or '.' for name in names.values())}",
        )
    if len(prefixes) == 1:
        return prefixes[0], prefixes[0] and f"those under {names[prefixes[0]]}"
    if (evaluated := layouts.evaluated_network(prefixes, state)) is None:
        listed = abridge([names[prefix] or "." for prefix in prefixes], 6)
        raise UserError(
            f"{path} holds several such networks: {listed}. Choose one with --weights_prefix."
        )
    chosen, role = evaluated
    (other,) = (names[prefix] or "." for prefix in prefixes if prefix != chosen)
    return chosen, f"{role}, under {names[chosen]}; --weights_prefix {other} takes the other"


def _check_heads(backbone: Any, architecture: object, prefix: str) -> None:
    """Refuse six heads for MoCo v3's small ViT. No tensor's shape tells that it has twelve."""
    is_moco = architecture == "vit_small" and prefix.endswith(
        ("base_encoder.", "momentum_encoder.")
    )
    require(
        not (is_moco and hasattr(backbone, "no_embed_class"))
        or backbone.blocks[0].attn.num_heads == 12,
        "MoCo v3's vit_small has 12 attention heads. Add --encoder_args.num_heads 12.",
    )
