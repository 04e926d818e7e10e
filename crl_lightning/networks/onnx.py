"""Exporting an encoder to ONNX, and running the result."""

import copy
import logging
import warnings
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from crl_lightning.errors import UserError, brief, require
from crl_lightning.networks.encoder import Encoder


class _WithHead(nn.Module):
    def __init__(self, backbone: nn.Module, head: nn.Module | None) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.backbone(images)
        return (features,) if self.head is None else (features, self.head(features))


def to_onnx(encoder: Encoder, head: nn.Module | None) -> bytes:
    """Return a graph from normalised `images` to `features` and, with a head, `logits`."""
    require(encoder.image_size, "ONNX is for image encoders. Use --format safetensors.")
    require(
        find_spec("onnxscript") and find_spec("onnxruntime"),
        "ONNX needs two more packages: pip install onnxscript onnxruntime",
    )
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    model = _WithHead(copy.deepcopy(encoder.backbone), head).eval()
    model.to(memory_format=torch.contiguous_format)
    size, log = encoder.image_size, logging.getLogger("torch.onnx")
    level = log.level
    try:
        log.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model,
                (torch.zeros(2, 3, size, size),),
                input_names=["images"],
                output_names=["features", "logits"][: 1 + (head is not None)],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
        assert program is not None
        ClearMetadataAndDocStringPass()(program.model)  # its stack traces name the user's files
        return program.model_proto.SerializeToString()
    except Exception as error:  # each stage of the exporter has its own kind
        raise UserError(
            f"The encoder cannot be written as ONNX: {brief(error.__cause__ or error)}. "
            "Use --format safetensors."
        ) from error
    finally:
        log.setLevel(level)


def onnx_runner(content: bytes) -> Callable[[Tensor], list[Tensor]]:
    """Return a function that runs the graph on a batch of images, in onnxruntime."""
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return lambda images: list(map(torch.from_numpy, session.run(None, {"images": images.numpy()})))
