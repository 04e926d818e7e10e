"""Exporting weights that load into another library's class."""

import copy
import io
from collections.abc import Iterator
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from crl_lightning.commands.export_check import Export
from crl_lightning.errors import require
from crl_lightning.imports import OBJECT
from crl_lightning.networks import Encoder
from crl_lightning.networks.backbones import standalone_code
from crl_lightning.networks.text.folder import as_folder
from crl_lightning.runs.source import ModelSource


def as_transformers(trained: Encoder, head: nn.Linear | None) -> Iterator[Export]:
    """Yield the folder that the library transformers loads."""
    files, facts, outputs = as_folder(trained, head)
    paths = {f"/{name}": content for name, content in files.items()}
    yield Export(paths, facts, lambda ids: outputs(trained.normalized(ids)))


def as_weights(
    source: ModelSource, trained: Encoder, head: nn.Linear | None, safe: bool
) -> Iterator[Export]:
    """Yield the library's classifier with the head as its last layer, then a plain Sequential."""
    spec = source.spec
    described = spec.name, spec.image_size, spec.stem, spec.args
    own = trained.backbone.state_dict()
    require(
        spec.name.startswith(OBJECT) or standalone_code(*described),
        "A transformer exports as a folder. Give --out a name without a suffix.",
    )

    def exported(lines: list[str] | None, model: nn.Module, state: dict[str, Any]) -> Export:
        state = {
            name: value.clone(memory_format=torch.contiguous_format)
            for name, value in state.items()
        }
        if safe:
            content = safetensors.torch.save(state, {"format": "pt"})
            model.load_state_dict(safetensors.torch.load(content))
        else:
            torch.save(state, file := io.BytesIO())
            content = file.getvalue()
            model.load_state_dict(torch.load(io.BytesIO(content), weights_only=True))
        facts = {"outputs": ["logits" if head else "features"], "constructor": lines}
        notes = ("The weights load strictly into:\n", *lines) if lines else ()

        def outputs(inputs: Tensor) -> list[Tensor]:
            return [model.eval()(trained.normalized(inputs).contiguous())]

        return Export({"": content}, facts, outputs, notes)

    require(
        all(map(torch.is_tensor, own.values())),
        "The encoder's state holds more than tensors. Use --format onnx.",
    )
    if head and (lines := standalone_code(*described, classes=head.out_features)):
        model = _constructed(lines)
        shapes = {name: t.shape for name, t in model.state_dict().items() if name not in own}
        parts = list(head.state_dict().values())
        if [shape.numel() for shape in shapes.values()] == [part.numel() for part in parts]:
            last = {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
            yield exported(lines, model, own | last)
    lines = None if spec.name.startswith(OBJECT) else standalone_code(*described)
    model = _constructed(lines) if lines else copy.deepcopy(trained.backbone)
    if head is None:
        yield exported(lines, model, own)
    else:
        sizes = head.in_features, head.out_features
        lines = lines and [*lines, f"model = torch.nn.Sequential(model, torch.nn.Linear{sizes})"]
        state = nn.Sequential(trained.backbone, head).state_dict()
        yield exported(lines, nn.Sequential(model, nn.Linear(*sizes)), state)


def _constructed(lines: list[str]) -> nn.Module:
    """Run the very lines that the user will get. The run's values enter them only as literals."""
    names: dict[str, Any] = {}
    exec("\n".join(lines), names)
    return names["model"]
