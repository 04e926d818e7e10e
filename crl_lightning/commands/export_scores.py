"""The accuracy of an exported graph on the test set, beside that of the run."""

import math
import time
from typing import Any, NamedTuple

import numpy as np
import torch

from crl_lightning.commands.export_data import Examples
from crl_lightning.errors import abridge, require
from crl_lightning.evaluation.features import Features
from crl_lightning.evaluation.neighbors import knn_hits
from crl_lightning.networks import Encoder, evaluating
from crl_lightning.networks.onnx.graph import Graph
from crl_lightning.runs.run import Classifier

_MOST_SCORED, _MOST_FOR_KNN = 10_000, 1000
_QUICK_SECONDS = 20.0


class Accuracy(NamedTuple):
    """The accuracy of the `export` and of the `run`, on the same `examples` of `test_set` many.

    Attributes:
        metric: "top1" for a classifier. Otherwise "knn", among `neighbors` training examples.
        own_test_set: Whether the examples are the run's own, and not held out from new data.
    """

    metric: str
    export: float
    run: float
    examples: int
    test_set: int
    own_test_set: bool
    neighbors: int | None

    def __str__(self) -> str:
        metric = f"kNN among {self.neighbors:,} training examples" if self.neighbors else "top-1"
        part = f"{self.examples:,} of " * (self.examples < self.test_set)
        whose = "test examples" + " of data that is new to the run" * (not self.own_test_set)
        return (
            f"{self.export:.2%} for this file and {self.run:.2%} for the run: "
            f"{metric}, on {part}{self.test_set:,} {whose}"
        )


def score(
    graph: Graph, trained: Encoder, classifier: Classifier | None, examples: Examples, quick: bool
) -> Accuracy:
    """Score the graph and the run. If `quick`, stop at a random sample when time is up."""
    require(len(examples.test), "the data has no labelled test examples")
    seconds = _QUICK_SECONDS if quick else math.inf

    def encode(rows: np.ndarray, seconds: float) -> tuple[Features, Features]:
        """Return the last output of the graph, and the same of the run."""
        parts: list[Any] = []
        deadline = time.monotonic() + seconds
        with evaluating(trained):
            for inputs, labels in examples.batches(rows, trained):
                own = classifier.head(trained(inputs)) if classifier else trained(inputs)
                parts.append((graph(inputs)[-1], own, labels))
                if time.monotonic() > deadline:
                    break
        exported, own, labels = map(torch.cat, zip(*parts, strict=True))
        places = torch.arange(len(labels))
        return Features(exported, labels, places), Features(own, labels, places)

    data_index, neighbors = examples.data_index, None
    if classifier:
        numbers = {name: number for number, name in enumerate(classifier.classes)}
        unknown = [name for name in data_index.classes if name not in numbers]
        require(not unknown, f"the classifier lacks the data's classes {abridge(unknown)}")
        targets = torch.tensor([numbers[name] for name in data_index.classes])
        tests = encode(examples.test[:_MOST_SCORED], seconds)
        hits = [test.values.argmax(dim=1) == targets[test.labels] for test in tests]
    else:
        rows = examples.train[data_index.labels[examples.train] >= 0]
        require(len(rows), "the data has no labelled training examples")
        banks = encode(rows[:_MOST_FOR_KNN], seconds / 2)
        tests = encode(examples.test[:_MOST_FOR_KNN], seconds / 2)
        hits, neighbors = list(map(knn_hits, banks, tests, strict=True)), len(banks[0].rows)
    exported, own = (float(each.double().mean()) for each in hits)
    counts = len(hits[0]), len(examples.test), examples.own_test_set, neighbors
    return Accuracy("top1" if classifier else "knn", exported, own, *counts)
