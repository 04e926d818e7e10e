"""Moving data to and from a device without making the host wait.

A GPU works through a queue that the host keeps filled. Whenever the host waits for the newest
result, the queue runs dry.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

WITHOUT_FLOAT64 = {"mps"}


class _HostEvent:
    """Stands in for a CUDA event on a device whose work is done when the call returns."""

    def __init__(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: _HostEvent) -> float:
        return 1000 * (end.time - self.time)


def _mark(device: torch.device) -> Any:
    """Return an event that follows all the work queued on `device` so far."""
    if device.type != "cuda":
        return _HostEvent()
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A copy to a GPU is asynchronous, through pinned memory."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def float64_device(device: torch.device) -> torch.device:
    """Return `device` if it supports float64, and otherwise the CPU. Apple's GPUs do not."""
    return torch.device("cpu") if device.type in WITHOUT_FLOAT64 else device


def wait_for(device: torch.device) -> None:
    """Wait until `device` has done the work that is queued."""
    _mark(device).synchronize()


class Later:
    """An asynchronous copy of a tensor to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._arrival = tensor.to("cpu", non_blocking=True), _mark(tensor.device)

    def get(self) -> Tensor:
        """Return the copy, waiting for it but not for any work that was queued after it."""
        self._arrival.synchronize()
        return self._copy


class Stopwatch:
    """Adds up the device's time in blocks of code. Host work that overlaps it is not counted."""

    def __init__(self) -> None:
        self._seconds, self._spans = 0.0, deque[tuple[Any, Any]]()

    @contextmanager
    def timing(self, device: torch.device) -> Iterator[None]:
        """Add the device's time in this block to the total."""
        start = _mark(device)
        yield
        self._spans.append((start, _mark(device)))
        while self._spans and self._spans[0][1].query():
            self._add_oldest()

    @property
    def seconds(self) -> float:
        """The total time. Reading it waits until the device has finished every timed block."""
        while self._spans:
            self._spans[0][1].synchronize()
            self._add_oldest()
        return self._seconds

    def _add_oldest(self) -> None:
        start, end = self._spans.popleft()
        self._seconds += start.elapsed_time(end) / 1000

    def __getstate__(self) -> dict[str, Any]:
        return {"_seconds": self.seconds, "_spans": deque()}  # a GPU's events cannot be pickled
