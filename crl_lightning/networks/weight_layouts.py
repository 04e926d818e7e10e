"""How other projects name and shape the weights of a network, and which network they evaluate."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

_CLASSIFIERS = {"fc", "classifier", "head", "heads", "AuxLogits", "aux1", "aux2"}
_DECODER = {f"decoder_{part}" for part in ("embed", "pos_embed", "blocks", "norm", "pred")}
_DINOV2_NAMES = (
    (r"\bblocks\.\d+\.(?=\d+\.)", "blocks."),  # its chunks keep each block's overall number
    (r"\.mlp\.w12\.", ".mlp.fc1."),
    (r"\.mlp\.w3\.", ".mlp.fc2."),
    (r"\bregister_tokens$", "reg_token"),
)
_SELF_SUPERVISED = re.compile(
    r"teacher|student|encoder_q|base_encoder|momentum_backbone|backbone_momentum"
    r"|mask_token|decoder_embed|projection_head|projector"
)


def in_timm_names(state: Mapping[str, Tensor], backbone: nn.Module) -> dict[str, Tensor]:
    """Return the tensors of DINOv2's ViTs as timm's ViT holds them, if `backbone` is one."""
    if not hasattr(backbone, "no_embed_class"):
        return dict(state)
    renamed = {}
    for name, tensor in state.items():
        for pattern, replacement in _DINOV2_NAMES:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    for name in state if backbone.no_embed_class else ():
        token, positions = (name.replace("register_tokens", n) for n in ("cls_token", "pos_embed"))
        # With registers, timm folds the class token's position into that token.
        if name.endswith("register_tokens") and {token, positions} <= state.keys():
            renamed[token] = state[token] + state[positions][:, :1]
            renamed[positions] = state[positions][:, 1:]
    return renamed


def numbered_children(backbone: nn.Module) -> dict[str, str]:
    """Return each child's name in `nn.Sequential(*backbone.children())`, as lightly's users cut."""
    return {name: str(place) for place, (name, _) in enumerate(backbone.named_children())}


def training_parts(backbone: nn.Module, surplus: Collection[str]) -> set[str]:
    """Return the top-level names that hold no part of the encoder, given those that it lacks."""
    parts = {*_CLASSIFIERS, *_DECODER, "mask_token"}
    if isinstance(backbone, nn.Sequential) and len(surplus) == 1:  # one layer after the last
        parts |= {name for name in surplus if name.isdecimal() and int(name) >= len(backbone)}
    return parts


def evaluated_network(prefixes: Sequence[str], names: Collection[str]) -> tuple[str, str] | None:
    """Return the prefix of the one of two networks that their authors evaluate, and its role."""
    # solo-learn calls DINO's teacher a momentum backbone too.
    teacher = "teacher|momentum" if any("dino_loss" in name for name in names) else "teacher"
    rules = (
        (teacher, True, "the teacher"),
        ("student", False, "the teacher"),
        (r"momentum|encoder_k\b", False, "the online encoder, not its momentum copy"),
    )
    for pattern, wanted, role in rules if len(prefixes) == 2 else ():
        chosen = [prefix for prefix in prefixes if bool(re.search(pattern, prefix)) == wanted]
        if len(chosen) == 1:
            return chosen[0], role
    return None


def is_self_supervised(names: Collection[str]) -> bool:
    """Return whether the names are those of MAE, DINO, DINOv2, MoCo, lightly or solo-learn."""
    return any(map(_SELF_SUPERVISED.search, names))


def resampled_positions(backbone: Any, name: str, theirs: Tensor, own: Tensor) -> Tensor | None:
    """Return a ViT's position embeddings for the grid of `own`, or None if they are not such."""
    from timm.layers import resample_abs_pos_embed

    is_table = name.endswith(("pos_embed", "pos_embedding")) and own.ndim == theirs.ndim == 3
    if not is_table or theirs.shape[::2] != own.shape[::2]:
        return None
    tokens = own.shape[1] - math.isqrt(own.shape[1]) ** 2  # those before the patches
    if hasattr(backbone, "no_embed_class"):
        tokens = 0 if backbone.no_embed_class else backbone.num_prefix_tokens
    patches = [max(0, each.shape[1] - tokens) for each in (theirs, own)]
    if not all(count and math.isqrt(count) ** 2 == count for count in patches):
        return None
    side = math.isqrt(patches[1])
    return resample_abs_pos_embed(theirs.float(), [side, side], num_prefix_tokens=tokens)
