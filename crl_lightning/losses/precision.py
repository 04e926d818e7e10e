"""The precision in which similarities are computed."""

import torch
import torch.nn.functional as F
from torch import Tensor


def loss_space(embeddings: Tensor, normalize: bool) -> Tensor:
    """Embeddings [..., D] as a loss sees them: at least fp32, and of unit length on request."""
    embeddings = embeddings.to(torch.promote_types(embeddings.dtype, torch.float32))
    return F.normalize(embeddings, dim=-1) if normalize else embeddings


def has_fast_bf16(accelerator: str) -> bool:
    """Whether bf16 runs natively. Emulated, it is slower than fp32."""
    if accelerator == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return accelerator == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
