"""A tiny published model."""

import timm
import torch


def published_vit(folder, blind=False):
    """Save a ViT of two blocks, and return its name. A `blind` one has a single faint feature."""
    torch.manual_seed(0)
    shape = {"patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
    model = timm.create_model("test_vit", img_size=8, **shape)
    if blind:
        model.norm.weight.data.zero_()[0] = 1e-6
    timm.models._hub.save_for_hf(model, folder, model_args=shape, safe_serialization=True)
    return f"timm:local-dir:{folder}"
