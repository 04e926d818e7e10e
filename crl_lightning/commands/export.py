"""`crl export`, and loading a run's encoder with its transform."""

import json
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

import crl_lightning
from crl_lightning.commands.export_check import first_faithful, refuse_divergence
from crl_lightning.commands.export_data import DataPlace
from crl_lightning.commands.export_onnx import TOKENIZER, OnnxOptions, as_onnx
from crl_lightning.commands.export_weights import as_transformers, as_weights
from crl_lightning.commands.reading import run_or_encoder
from crl_lightning.data.decoding.levels import Levels
from crl_lightning.data.sampling.input_specs import scoring_transform
from crl_lightning.errors import needing_room, require
from crl_lightning.files import atomic_write, write_text
from crl_lightning.global_state import keeping_global_state
from crl_lightning.networks import Encoder
from crl_lightning.networks.text.folder import CLASSIFIER
from crl_lightning.reporting import terminal
from crl_lightning.runs.run import Run

Format = Literal["safetensors", "state_dict", "onnx", "transformers"]
_SUFFIXES: dict[str, Format] = {".safetensors": "safetensors", ".onnx": "onnx"}
_SUFFIXES |= {".pt": "state_dict", ".pth": "state_dict", "": "transformers"}
_MAKER = "crl_lightning"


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
    run: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str],
    format: Format | None = None,
    head: bool = True,
    quantize: Literal["int8"] | None = None,
    preprocess: bool = False,
    data: str | os.PathLike[str] | None = None,
    encoder: nn.Module | str | None = None,
    **settings: Any,
) -> Path:
    """Write a run's network to a file that needs nothing of this package, and describe it in JSON.

    Args:
        run: A run's folder or checkpoint.
        out: The file. Its description goes beside it, with .json added to the name.
        format: By default from the file's suffix: .safetensors, .pt, .pth or .onnx. With none,
            it is a folder for the library transformers.
        head: Whether to include the classifier of a probe or a fine-tuning.
        quantize: Quantise an ONNX graph, calibrated on the run's training data.
        preprocess: Have an ONNX graph take uint8 images of any size, and crop, resize and
            normalise them itself.
        data: The data on which an ONNX graph is calibrated and scored. By default it is the run's.
        encoder: In place of a run, a name or a module. With a run, the module, if the run's
            cannot be rebuilt from its class path.
        settings: With `encoder`, any of `weights`, `weights_prefix`, `encoder_args`, `stem`,
            `image_size`, `mean` and `std`.
    """
    (stored, module), path = run_or_encoder(run, encoder, settings), Path(out).expanduser()
    kind = format or _SUFFIXES.get(path.suffix.lower())
    require(
        kind in _SUFFIXES.values(), "Give --format safetensors, state_dict, onnx or transformers."
    )
    require(
        not path.suffix or _SUFFIXES.get(path.suffix.lower(), kind) == kind,
        f"{path.name} is no name for the format {kind}. Change the suffix or --format.",
    )
    require(quantize in (None, "int8"), f"--quantize is {quantize}. Use int8, or leave it out.")
    require(
        kind == "onnx" or not (quantize or preprocess or data is not None),
        "--quantize, --preprocess and --data are for ONNX. Give --out a name that ends in .onnx.",
    )
    beside = _description_path(path, kind)
    source, classifier = stored.source(module), stored.classifier if head else None
    trained, layer = source.encoders().trained, classifier.head if classifier else None
    refuse_divergence(source, trained, layer)
    if kind == "onnx":
        options = OnnxOptions(bool(quantize), preprocess, DataPlace.of(stored.state, data))
        made = as_onnx(source, trained, classifier, options, path)
    else:
        candidates = (
            as_transformers(trained, layer)
            if kind == "transformers"
            else as_weights(source, trained, layer, kind == "safetensors")
        )
        made = first_faithful(candidates, trained, layer, trained.samples(4))
    facts: dict[str, Any] = {
        _MAKER: crl_lightning.__version__,
        "format": kind,
        "preprocessing": trained.preprocessing(),
        "features": trained.width,
        "classes": classifier and classifier.classes,
        "step": source.pretraining.stage.step,
        "used_labels": source.split.used_labels,
    }
    facts |= made.facts
    facts["preprocessing"] |= _pixel_range(source.split.levels)
    _write(path, made.files, beside, facts)
    if kind == "transformers" and layer is None:
        (path / CLASSIFIER).unlink(missing_ok=True)  # an earlier export's
    terminal.say(f"Saved {path} and {beside.name}. " + "\n".join(made.notes))
    return path


def _write(path: Path, files: dict[str, bytes], beside: Path, facts: dict[str, Any]) -> None:
    """Write an export's files and its description. None takes its place until all are written."""
    with needing_room(path), ExitStack() as stack:
        for ending, content in files.items():
            (place := Path(f"{path}{ending}")).parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(atomic_write(place))
            file.write(content)
            file.flush()  # a full disk must show before the old description goes
        write_text(beside, json.dumps(facts, indent=2) + "\n")


def _pixel_range(levels: Levels | None) -> dict[str, Any]:
    """Return the description of the step that comes first for images of more than 8 bits."""
    if levels is None or not levels.spans:
        return {}
    step = "with more than 8 bits, map pixel_range to 0 to 255, then clip and round"
    floats = {"pixel_range_of_floats": levels.floats} if len(levels.spans) > 1 else {}
    return {"first_step": step, "pixel_range": levels.spans[0], **floats}


def _description_path(path: Path, kind: Format | None) -> Path:
    """Return the path of the JSON, if no file would replace anything but an earlier export."""
    require(
        path.name and (kind == "transformers" or not path.is_dir()),
        f"{path} is a folder. Give --out a file name.",
    )
    beside = path.with_name(f"{path.name}.json")
    try:
        ours = _MAKER in json.loads(beside.read_bytes())
    except OSError, ValueError, TypeError:
        ours = False
    tokenizers = [Path(f"{path}{TOKENIZER}")] if kind == "onnx" else []
    for taken in (each for each in (path, beside, *tokenizers) if each.exists()):
        require(ours, f"{taken} exists and is not an earlier export. Choose another --out.")
    return beside
