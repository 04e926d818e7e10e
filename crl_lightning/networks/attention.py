"""Choosing between fused and plain attention for speed."""

from torch import Tensor, nn

_SHORT = 256  # tokens; beyond, the memory that the fused kernel saves starts to matter


def should_fuse(layer: nn.Module, tokens: Tensor) -> bool:
    """Return False for training short sequences [N, L, ...] on a CPU, where fusing is slower."""
    return not (layer.training and tokens.is_cpu and tokens.shape[1] <= _SHORT)


def tune_attention(network: nn.Module) -> None:
    """Have timm's attention layers follow `should_fuse`."""
    from timm.models.vision_transformer import Attention

    for layer in network.modules():
        if type(layer) is Attention and layer.fused_attn:
            layer.register_forward_pre_hook(_choose)


def _choose(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    fused = should_fuse(layer, inputs[0])
    if layer.fused_attn != fused:
        layer.fused_attn = fused  # type: ignore[assignment]
