"""Exporting an encoder to ONNX, and running the result."""

import logging
import statistics
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from torch import Tensor

from crl_lightning.errors import UserError, brief, require
from crl_lightning.networks.onnx.interfaces import Interface

_TIMED_RUNS, _TIMED_SECONDS = 50, 1.0


class Graph:
    """An ONNX file's `content`, which runs in onnxruntime on the batches that the encoder takes."""

    def __init__(self, content: bytes, interface: Interface) -> None:
        import onnxruntime

        self.content, self.interface, self.threads = content, interface, torch.get_num_threads()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads  # its own default ignores a job's CPU limit
        options.log_severity_level = 4  # its errors are raised too
        self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])

    def __call__(self, batch: Tensor) -> list[Tensor]:
        return list(map(torch.from_numpy, self._session.run(None, self.interface.feed(batch))))

    def latency(self) -> float:
        """Return the median seconds for one image of the run's size, or one full window of text."""
        feed = self.interface.feed(self.interface.encoder.largest_input()[None])
        seconds: list[float] = []
        self._session.run(None, feed)  # the first run allocates memory
        while len(seconds) < _TIMED_RUNS and sum(seconds) < _TIMED_SECONDS:
            start = time.perf_counter()
            self._session.run(None, feed)
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the advice that the exporter and the quantiser give to their own developers."""
    # Without a handler, the quantiser's first message would configure the caller's root logger.
    logging.root.addHandler(handler := logging.NullHandler())
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
        logging.root.removeHandler(handler)


def to_onnx(interface: Interface) -> Graph:
    """Return the graph from the interface's inputs to `features` and, with a head, `logits`."""
    require(
        find_spec("onnxscript") and find_spec("onnxruntime"),
        "ONNX needs two more packages: pip install onnxscript onnxruntime",
    )
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    try:
        with quietly():
            program = torch.onnx.export(
                interface,
                interface.example(),
                input_names=list(interface.axes),
                output_names=interface.outputs,
                dynamic_shapes=(tuple(interface.axes.values()),),
                verbose=False,
            )
        assert program is not None
        ClearMetadataAndDocStringPass()(program.model)  # its stack traces name the user's files
        return Graph(program.model_proto.SerializeToString(), interface)
    except Exception as error:  # each stage of the exporter has its own kind
        raise UserError(
            f"The encoder cannot be written as ONNX: {brief(error.__cause__ or error)}. "
            "Use another --format."
        ) from error
