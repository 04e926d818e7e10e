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
    """A CPU has done its work by the time that a call returns."""

    def __init__(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: _HostEvent) -> float:
        return 1000 * (end.time - self.time)


def _mark(device: torch.device) -> Any:
    """An event at the end of the work that has been queued."""
    if device.type != "cuda":
        return _HostEvent()
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A copy to a GPU joins its queue, through pinned memory."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def float64_device(device: torch.device) -> torch.device:
    """Return where to work in float64 on the results of `device`. Apple's GPUs lack the type."""
    return torch.device("cpu") if device.type in WITHOUT_FLOAT64 else device


def wait_for(device: torch.device) -> None:
    """Wait until `device` has done the work that is queued."""
    _mark(device).synchronize()


class Later:
    """A tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._arrival = tensor.to("cpu", non_blocking=True), _mark(tensor.device)

    def get(self) -> Tensor:
        """Wait for it, but not for the work that was queued since."""
        self._arrival.synchronize()
        return self._copy


class Stopwatch:
    """Adds up spans of a device's time. Host work that hides behind the queue counts as none."""

    def __init__(self) -> None:
        self._seconds, self._spans = 0.0, deque[tuple[Any, Any]]()

    @contextmanager
    def timing(self, device: torch.device) -> Iterator[None]:
        """Count the time meanwhile."""
        start = _mark(device)
        yield
        self._spans.append((start, _mark(device)))
        while self._spans and self._spans[0][1].query():
            self._add_oldest()

    @property
    def seconds(self) -> float:
        """The total. It waits for the spans that the device has not reached."""
        while self._spans:
            self._spans[0][1].synchronize()
            self._add_oldest()
        return self._seconds

    def _add_oldest(self) -> None:
        start, end = self._spans.popleft()
        self._seconds += start.elapsed_time(end) / 1000

    def __getstate__(self) -> dict[str, Any]:
        return {"_seconds": self.seconds, "_spans": deque()}  # a GPU's events cannot be pickled
