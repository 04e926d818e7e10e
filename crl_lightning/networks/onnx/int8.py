"""The ways to quantise a graph to int8, from the fastest to the most accurate.

Integer products take uint8 activations and weights of 7 bits. With 8 bits, their sums saturate on
x86 CPUs without VNNI, and a file would be right only on some machines.
"""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization

from crl_lightning.networks.onnx.interfaces import Feed

# The shares of the weights that may stay in float32. The largest keeps a file under a third.
_FLOAT_SHARES = (0.0, 0.02, 0.08)


class Recipe(NamedTuple):
    """One way to quantise: its name in the description, and a function that returns the file."""

    name: str
    make: Callable[[], bytes]


class _Layer(NamedTuple):
    """A node with a weight of `size` numbers. `channels` is the weight's axis of outputs."""

    place: int
    kind: str
    weight: str
    size: int
    channels: int


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def recipes(content: bytes, calibration: Sequence[Feed]) -> Iterator[Recipe]:
    """Yield the recipes that suit a graph. All of them leave a classifier's head in float32."""
    layers = _layers(onnx.load_from_string(content))
    total = sum(layer.size for layer in layers)
    if 2 * sum(layer.size for layer in layers if layer.kind == "Conv") > total:
        # A CNN's first layers lose the most by rounding, and have few weights.
        for count in sorted({_how_many(layers, share) for share in _FLOAT_SHARES}):
            name = "static" + f", with the first {count} layer(s) in float32" * bool(count)
            yield Recipe(name, partial(_static, content, layers[count].place, calibration))
    elif any(layer.kind in ("MatMul", "Gemm") for layer in layers):
        # A transformer's activations have outliers, which fixed ranges either clip or magnify.
        yield Recipe("dynamic", partial(_dynamic, content))
    if layers:
        yield Recipe("weights only", partial(_weights_only, content, _FLOAT_SHARES[-1]))


def _layers(model: onnx.ModelProto) -> list[_Layer]:
    """Return the layers with float32 weights in the graph's order, without the head."""
    weights = {w.name: w for w in model.graph.initializer if w.data_type == onnx.TensorProto.FLOAT}
    layers: dict[str, _Layer] = {}
    for place, node in enumerate(model.graph.node):
        transposed = any(each.name == "transB" and each.i for each in node.attribute)
        axes = {"Conv": 0, "Gather": 0, "GRU": 1, "MatMul": -1, "Gemm": 0 if transposed else 1}
        if node.op_type in axes and "logits" not in node.output:
            for name in node.input[: 3 if node.op_type == "GRU" else 2]:
                if name in weights and len(dims := weights[name].dims) > 1:
                    layer = _Layer(place, node.op_type, name, math.prod(dims), axes[node.op_type])
                    layers.setdefault(name, layer)
    return list(layers.values())


def _how_many(layers: Sequence[_Layer], share: float) -> int:
    """Return how many of the first layers together hold no more than `share` of the weights."""
    sizes = np.cumsum([layer.size for layer in layers])
    return int((sizes <= share * sizes[-1]).sum()) if layers else 0


def _run(quantizer: Callable[..., None], content: bytes, first: int, **options: Any) -> bytes:
    """Run one of onnxruntime's quantisers on the nodes from the `first`, except the head."""
    model = onnx.load_from_string(content)
    del model.graph.value_info[:]  # the quantiser transposes weights, and keeps their old shapes
    kept = [n.name for i, n in enumerate(model.graph.node) if i < first or "logits" in n.output]
    kept += [f"{name}_MatMul" for name in kept]  # what it renames a Gemm
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantizer(
            model, path, per_channel=True, reduce_range=True, nodes_to_exclude=kept, **options
        )
        return path.read_bytes()


def _static(content: bytes, first: int, calibration: Sequence[Feed]) -> bytes:
    """Quantise weights and activations, with the ranges that the calibration's inputs reach."""
    return _run(
        quantization.quantize_static,
        content,
        first,
        calibration_data_reader=_Reader(calibration),
        activation_type=quantization.QuantType.QUInt8,
    )


def _dynamic(content: bytes) -> bytes:
    """Quantise matrix products, with ranges that are found as it runs, and store the rest small."""
    products = _run(quantization.quantize_dynamic, content, 0, op_types_to_quantize=["MatMul"])
    return _weights_only(products, _FLOAT_SHARES[1])


def _weights_only(content: bytes, float_share: float) -> bytes:
    """Store all but the smallest weights in 8 bits. They become float32 as the file is loaded.

    onnxruntime's quantisers have no such mode for convolutions, and give an embedding table one
    scale for all of its rows.
    """
    model = onnx.load_from_string(content)
    graph, layers = model.graph, sorted(_layers(model), key=lambda layer: layer.size)
    stored, nodes = {weight.name: weight for weight in graph.initializer}, []
    for layer in layers[_how_many(layers, float_share) :]:
        name, weight = layer.weight, numpy_helper.to_array(stored[layer.weight])
        others = tuple(axis for axis in range(weight.ndim) if axis != layer.channels % weight.ndim)
        scale = (np.abs(weight).max(others, keepdims=True) / 127).clip(np.finfo(np.float32).tiny)
        integers = (weight / scale).round().astype(np.int8)
        stored[name].CopyFrom(numpy_helper.from_array(integers, f"{name}.int8"))
        graph.initializer.append(numpy_helper.from_array(scale, f"{name}.scale"))
        # DequantizeLinear would run again for every batch.
        nodes += [
            helper.make_node("Cast", [f"{name}.int8"], [f"{name}.cast"], to=onnx.TensorProto.FLOAT),
            helper.make_node("Mul", [f"{name}.cast", f"{name}.scale"], [name]),
        ]
    for node in reversed(nodes):
        graph.node.insert(0, node)
    return model.SerializeToString()
