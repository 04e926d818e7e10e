"""Choosing the fastest int8 graph whose outputs stay close to those of the float32 one."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from crl_lightning.errors import UserError, brief
from crl_lightning.networks.onnx.graph import Graph, quietly

_MOST_ERROR = 0.2  # a cosine similarity of about 0.98 between centred features
_MOST_LOSS = 0.005


class Quantization(NamedTuple):
    """The recipe of an int8 graph, and how far its outputs are from those of the float32 graph.

    Attributes:
        feature_error: The features' root-mean-square change, as a share of their spread.
        expected_loss: The top-1 accuracy that changed predictions lose, going by the float32
            classifier's probabilities. It needs no labels, and varies less than a count.
    """

    recipe: str
    feature_error: float
    expected_loss: float | None

    @classmethod
    def measured(cls, recipe: str, wanted: list[Tensor], found: list[Tensor]) -> Quantization:
        """Compare the features, and any logits, of the two graphs."""
        error = (found[0] - wanted[0]).norm() / (wanted[0] - wanted[0].mean(dim=0)).norm()
        if len(wanted) == 1:
            return cls(recipe, float(error), None)
        chances = wanted[1].softmax(dim=1)
        chosen = chances.gather(1, found[1].argmax(dim=1, keepdim=True))[:, 0]
        return cls(recipe, float(error), float((chances.amax(dim=1) - chosen).mean()))

    @property
    def is_close(self) -> bool:
        """Whether the int8 graph may stand in for the other."""
        return self.feature_error <= _MOST_ERROR and (self.expected_loss or 0) <= _MOST_LOSS

    def __str__(self) -> str:
        text = f"the features change by {self.feature_error:.0%} of their spread"
        if self.expected_loss is None:
            return text
        return f"{text}, and the expected loss is {100 * self.expected_loss:.1f} points"


def quantize(
    graph: Graph, calibration: Sequence[Tensor], checks: Sequence[Tensor]
) -> tuple[Graph, Quantization]:
    """Return the first int8 graph that is close to `graph` on the batches in `checks`."""
    from crl_lightning.networks.onnx.int8 import recipes

    def outputs(of: Graph) -> list[Tensor]:
        return [torch.cat(parts) for parts in zip(*map(of, checks), strict=True)]

    wanted, cause = outputs(graph), "it has no layer that can be quantised"
    for recipe in recipes(graph.content, list(map(graph.interface.feed, calibration))):
        try:
            with quietly():
                candidate = Graph(recipe.make(), graph.interface)
            result = Quantization.measured(recipe.name, wanted, outputs(candidate))
        except OSError:
            raise
        except Exception as error:  # a graph that one quantiser cannot take may suit the next
            cause = brief(error)
            continue
        if result.is_close:
            return candidate, result
        cause = f"even with {recipe.name}, {result}"
    raise UserError(
        f"This network does not keep its accuracy in int8: {cause}.\n"
        "Nothing was written. Leave --quantize out."
    )
