"""The faster of timm's two ways to compute attention."""

from torch import Tensor, nn

_SHORT = 256  # tokens; beyond, the memory that the fused kernel saves starts to matter


def tune_attention(network: nn.Module) -> None:
    """Train short sequences on a CPU by plain products: the fused backward is slow in bf16."""
    from timm.models.vision_transformer import Attention

    for layer in network.modules():
        if type(layer) is Attention and layer.fused_attn:
            layer.register_forward_pre_hook(_choose)


def _choose(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    fused = not (layer.training and inputs[0].is_cpu and inputs[0].shape[1] <= _SHORT)
    if layer.fused_attn != fused:
        layer.fused_attn = fused  # type: ignore[assignment]
