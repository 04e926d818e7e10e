"""The precision in which similarities are computed."""

import torch
import torch.nn.functional as F
from torch import Tensor


def loss_space(embeddings: Tensor, normalize: bool) -> Tensor:
    """Return embeddings [..., D] in at least fp32, and with unit length if `normalize`."""
    embeddings = embeddings.to(torch.promote_types(embeddings.dtype, torch.float32))
    return F.normalize(embeddings, dim=-1) if normalize else embeddings


def has_fast_bf16(accelerator: str) -> bool:
    """Return whether the hardware supports bf16. Emulated bf16 is slower than fp32."""
    if accelerator == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return accelerator == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
