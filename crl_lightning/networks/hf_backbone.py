"""An image model of `transformers` as a backbone. Exports quote the class, so it stands alone."""

import inspect
from typing import Any

import torch


class ImageModel(torch.nn.Module):
    """Maps normalised images to the features that the model's own classifier would take."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        # ViT's dense pooler is absent from most published weights, and no classifier uses it.
        if hasattr(getattr(model, "pooler", None), "dense"):
            model.register_module("pooler", None)
        self.takes = set(inspect.signature(model.forward).parameters)
        self.has_class_token = any("cls_token" in name for name, _ in model.named_parameters())

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        options: dict[str, object] = {"pixel_values": images, "return_dict": True}
        if "interpolate_pos_encoding" in self.takes:
            options["interpolate_pos_encoding"] = True
        if "noise" in self.takes:  # by which MAE would shuffle the patches
            config: Any = self.model.config  # no cast, which an export would have to import
            patches = (images.shape[-1] // config.patch_size) ** 2
            order = torch.arange(patches, device=images.device).float()
            options["noise"] = order.expand(images.shape[0], -1)
        output = self.model(**options)
        if output.get("pooler_output") is not None:
            return output.pooler_output.flatten(1)
        states = output.last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        return states[:, 0] if self.has_class_token else states.mean(1)
