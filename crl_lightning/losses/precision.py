"""The precision in which similarities are computed."""

import torch
import torch.nn.functional as F
from torch import Tensor


def loss_space(embeddings: Tensor, normalize: bool) -> Tensor:
    """Embeddings [..., D] as a loss sees them: at least fp32, and of unit length on request."""
    embeddings = embeddings.to(torch.promote_types(embeddings.dtype, torch.float32))
    return F.normalize(embeddings, dim=-1) if normalize else embeddings
