"""`crl export`, and loading a run's encoder with its transform."""

import copy
import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

import crl_lightning
from crl_lightning.data.decoding.levels import Levels
from crl_lightning.data.sampling.input_specs import scoring_transform
from crl_lightning.errors import UserError, brief, needing_room, require
from crl_lightning.files import atomic_write, write_text
from crl_lightning.global_state import keeping_global_state
from crl_lightning.imports import OBJECT
from crl_lightning.networks import Encoder
from crl_lightning.networks.backbones import standalone_code
from crl_lightning.networks.onnx import onnx_runner, to_onnx
from crl_lightning.networks.text.folder import CLASSIFIER, as_folder
from crl_lightning.reporting import terminal
from crl_lightning.runs.run import Run

Format = Literal["safetensors", "state_dict", "onnx", "transformers"]
_SUFFIXES: dict[str, Format] = {".safetensors": "safetensors", ".onnx": "onnx"}
_SUFFIXES |= {".pt": "state_dict", ".pth": "state_dict", "": "transformers"}
_TOLERANCE = 1e-4
_MAKER = "crl_lightning"


class _Export(NamedTuple):
    """A file's bytes or a folder's, what the JSON says of them, and a model loaded from them."""

    content: bytes | dict[str, bytes]
    facts: dict[str, Any]
    model: Callable[[Tensor], list[Tensor]]


def load(
    run: str | os.PathLike[str], encoder: nn.Module | None = None
) -> tuple[Encoder, Callable[[Any], Tensor]]:
    """Return a run's encoder, in eval mode, and the transform from one example to its input.

    Args:
        run: A run's folder or checkpoint.
        encoder: The module, if the run's cannot be rebuilt from its class path.
    """
    trained = Run(run).encoder(encoder)
    return trained, scoring_transform(trained.form, trained.split.levels)


@keeping_global_state()
def export(
    run: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    format: Format | None = None,
    head: bool = True,
    encoder: nn.Module | None = None,
) -> Path:
    """Write a run's network to a file that needs nothing of this package, and describe it in JSON.

    Args:
        run: A run's folder or checkpoint.
        out: The file. Its description goes beside it, with .json added to the name.
        format: By default from the file's suffix: .safetensors, .pt, .pth or .onnx. With none,
            it is a folder for the library transformers.
        head: Whether to include the classifier of a probe or a fine-tuning.
        encoder: The module, if the run's cannot be rebuilt from its class path.
    """
    source, path = Run(run), Path(out).expanduser()
    kind = format or _SUFFIXES.get(path.suffix.lower())
    require(
        kind in _SUFFIXES.values(), "Give --format safetensors, state_dict, onnx or transformers."
    )
    require(
        not path.suffix or _SUFFIXES.get(path.suffix.lower(), kind) == kind,
        f"{path.name} is no name for the format {kind}. Change the suffix or --format.",
    )
    beside = _description_path(path, kind == "transformers")
    trained, classifier = source.encoder(encoder), source.classifier if head else None
    layer = classifier and classifier.head
    _refuse_divergence(source, trained, layer)
    if kind == "onnx":
        content = to_onnx(trained, layer)
        outputs = ["features", "logits"][: 1 + bool(layer)]
        candidates = iter([_Export(content, {"outputs": outputs}, onnx_runner(content))])
    elif kind == "transformers":
        candidates = iter([_Export(*as_folder(trained, layer))])
    else:
        candidates = _as_weights(source, trained, layer, kind == "safetensors")
    made, error = _first_faithful(candidates, trained, layer)
    facts = {
        _MAKER: crl_lightning.__version__,
        "format": kind,
        "preprocessing": trained.preprocessing() | _pixel_range(source.state.split.levels),
        "features": trained.width,
        "classes": classifier and classifier.classes,
        "step": source.state.history().stage.step,
        "used_labels": source.state.split.used_labels,
        "largest_difference": error,
    }
    files = made.content if isinstance(made.content, dict) else {"": made.content}
    # No file takes its place until all are written.
    with needing_room(path), ExitStack() as stack:
        for name, content in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(atomic_write(path / name))
            file.write(content)
            file.flush()  # a full disk must show before the old description goes
        write_text(beside, json.dumps(facts | made.facts, indent=2) + "\n")
    if kind == "transformers" and CLASSIFIER not in files:
        (path / CLASSIFIER).unlink(missing_ok=True)  # an earlier export's
    terminal.say(
        f"Saved {path} and {beside.name}. Its outputs are the run's to within {error:.1g}."
    )
    if made.facts.get("constructor"):
        terminal.say("\n".join(["The weights load strictly into:\n", *made.facts["constructor"]]))
    return path


def _pixel_range(levels: Levels | None) -> dict[str, Any]:
    """Return the description of the step that comes first for images of more than 8 bits."""
    if levels is None or not levels.spans:
        return {}
    step = "with more than 8 bits, map pixel_range to 0 to 255, then clip and round"
    floats = {"pixel_range_of_floats": levels.floats} if len(levels.spans) > 1 else {}
    return {"first_step": step, "pixel_range": levels.spans[0], **floats}


@torch.no_grad()
def _refuse_divergence(source: Run, trained: Encoder, head: nn.Linear | None) -> None:
    """Refuse weights that are finite, but so large that the outputs overflow."""
    features = trained(trained.samples(4))
    require(
        (features if head is None else head(features)).isfinite().all(),
        f"{source.path} has diverged: its outputs are not finite. Export an earlier checkpoint, "
        "or train again with a lower --optimizer.lr.",
    )


def _description_path(path: Path, is_folder: bool) -> Path:
    """Return the path of the JSON, if neither file would replace anything but an earlier export."""
    require(
        path.name and (is_folder or not path.is_dir()),
        f"{path} is a folder. Give --out a file name.",
    )
    beside = path.with_name(f"{path.name}.json")
    try:
        ours = _MAKER in json.loads(beside.read_bytes())
    except OSError, ValueError, TypeError:
        ours = False
    for taken in (each for each in (path, beside) if each.exists()):
        require(ours, f"{taken} exists and is not an earlier export. Choose another --out.")
    return beside


def _as_weights(
    source: Run, trained: Encoder, head: nn.Linear | None, safe: bool
) -> Iterator[_Export]:
    """Yield the library's classifier with the head as its last layer, then a plain Sequential."""
    spec = source.state.encoder
    described = spec.name, spec.image_size, spec.stem, spec.args
    own = trained.backbone.state_dict()
    require(
        spec.name.startswith(OBJECT) or standalone_code(*described),
        "A transformer exports as a folder. Give --out a name without a suffix.",
    )

    def exported(lines: list[str] | None, model: nn.Module, state: dict[str, Any]) -> _Export:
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
        return _Export(content, facts, lambda images: [model.eval()(images)])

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


@torch.no_grad()
def _first_faithful(
    candidates: Iterator[_Export], trained: Encoder, head: nn.Linear | None
) -> tuple[_Export, float]:
    """Return the first export that gives the run's outputs at two batch sizes, and its error."""
    inputs = trained.samples(4)
    features = trained(inputs)
    wanted = {"features": features, "logits": head and head(features)}
    cause = ""
    for made in candidates:
        batches = trained.normalized(inputs).contiguous().split(3)
        try:
            found = [torch.cat(parts) for parts in zip(*map(made.model, batches), strict=True)]
        except Exception as error:  # such as a batch size that the graph has fixed
            cause = brief(error)
            continue
        pairs = list(zip(found, (wanted[name] for name in made.facts["outputs"]), strict=True))
        errors = [float((a - b).abs().max()) for a, b in pairs]
        limits = [_TOLERANCE * max(1, float(b.abs().max())) for _, b in pairs]
        if all(error <= limit for error, limit in zip(errors, limits, strict=True)):
            return made, max(errors)
        cause = f"its outputs are up to {max(errors):.2g} from the run's"
    raise UserError(
        f"The export fails its check: {cause}. Nothing was written. Try another format."
    )
