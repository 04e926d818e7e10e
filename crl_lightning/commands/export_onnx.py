"""The steps of an export to ONNX: trace, check, quantise and measure."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich import filesize
from torch import Tensor

from crl_lightning.commands.export_check import Export, first_faithful
from crl_lightning.commands.export_data import DataPlace, Examples
from crl_lightning.commands.export_scores import Accuracy, score
from crl_lightning.errors import UserError, require
from crl_lightning.networks import Encoder, TextSpec
from crl_lightning.networks.onnx.graph import Graph, to_onnx
from crl_lightning.networks.onnx.interfaces import TokenIds, interface_of
from crl_lightning.networks.onnx.quantization import quantize
from crl_lightning.reporting import terminal
from crl_lightning.runs.run import Classifier
from crl_lightning.runs.source import ModelSource

log = logging.getLogger(__name__)

TOKENIZER = ".tokenizer.json"
_CALIBRATED, _CHECKED, _FEWEST = 128, 512, 8
_NOTABLE_LOSS = 0.01


class OnnxOptions(NamedTuple):
    """The flags of `crl export` that only ONNX has."""

    int8: bool
    preprocess: bool
    data: DataPlace


def as_onnx(
    source: ModelSource,
    trained: Encoder,
    classifier: Classifier | None,
    options: OnnxOptions,
    path: Path,
) -> Export:
    """Return the graph and any tokenizer, with the graph's size, latency and accuracy."""
    head = classifier.head if classifier else None
    interface = interface_of(trained, head, options.preprocess)
    # Data that the user's flags need is read first, so that a mistake shows at once.
    needed = options.int8 or options.data.given
    examples = options.data.read(source.split) if needed else None
    samples = _training_samples(examples, trained) if examples and options.int8 else None
    graph = to_onnx(interface)
    facts: dict[str, Any] = {
        "outputs": interface.outputs,
        "preprocessing": interface.preprocessing(),
    }
    made = first_faithful([Export({}, facts, graph)], trained, head, interface.samples())
    facts, notes = made.facts | {"quantization": None}, list(made.notes)
    size = filesize.decimal(len(graph.content))
    if samples:
        terminal.say("Quantising, and checking the result on training examples.")
        graph, quantization = quantize(graph, *samples)
        facts |= {"quantization": quantization._asdict(), "largest_difference": None}
        notes = [f"On training examples, {quantization}.", f"int8       {quantization.recipe}"]
        size = f"{filesize.decimal(len(graph.content))}, from {size} in float32"

    files, unit = {"": graph.content}, "one image"
    if isinstance(interface, TokenIds):
        files[TOKENIZER], unit = interface.tokenizer_file(), f"{interface.room} tokens"
        facts["preprocessing"]["tokenizer_file"] = name = path.name + TOKENIZER
        notes.append(f"tokenizer  {name}")
    milliseconds = 1000 * graph.latency()
    accuracy = _accuracy(graph, source, trained, classifier, examples or options.data)
    notes += [
        f"size       {size}",
        f"latency    {milliseconds:,.2f} ms for {unit}, on {graph.threads} thread(s) of this CPU",
        f"accuracy   {accuracy}",
    ]
    measured: dict[str, Any] = {
        "bytes": len(graph.content),
        "latency": {"milliseconds": round(milliseconds, 3), "threads": graph.threads},
        "accuracy": accuracy._asdict() if isinstance(accuracy, Accuracy) else None,
    }
    return Export(files, facts | measured, graph, tuple(notes))


def _training_samples(examples: Examples, trained: Encoder) -> tuple[list[Tensor], list[Tensor]]:
    """Return batches to calibrate on, and batches to check on, which differ if there are enough."""
    rows, form = examples.train[: _CALIBRATED + _CHECKED], trained.form
    require(
        len(rows) >= _FEWEST,
        f"--quantize needs {_FEWEST} training examples or more, and {examples.data_index.name} has "
        f"{len(rows)}. Validation and test examples do not count. Give the training set as --data.",
    )

    def batches(chosen: np.ndarray) -> list[Tensor]:
        inputs = (batch for batch, _ in examples.batches(chosen, trained))
        # A window of each document bounds the work, and shows more error than an average would.
        return [each[:, : form.room] if isinstance(form, TextSpec) else each for each in inputs]

    return batches(rows[:_CALIBRATED]), batches(rows[-_CHECKED:])


def _accuracy(
    graph: Graph,
    source: ModelSource,
    trained: Encoder,
    classifier: Classifier | None,
    data: Examples | DataPlace,
) -> Accuracy | str:
    """Return the accuracy, or why there is none. Unread data is read only if that is easy."""
    if isinstance(data, DataPlace) and data.obstacle:
        return f"not measured: {data.obstacle}. Give --data to measure it."
    try:
        examples = data.read(source.split) if isinstance(data, DataPlace) else data
        accuracy = score(graph, trained, classifier, examples, quick=examples is not data)
    except (UserError, OSError) as error:
        return f"not measured: {' '.join(str(error).splitlines())}"
    if (loss := accuracy.run - accuracy.export) > _NOTABLE_LOSS:
        log.warning("The exported file scores %.1f points below the run.", 100 * loss)
    return accuracy
