"""Checking that an export computes what the run does, before anything is written."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from crl_lightning.errors import UserError, brief, require
from crl_lightning.networks import Encoder
from crl_lightning.runs.source import ModelSource

_TOLERANCE = 1e-4


class Export(NamedTuple):
    """An export's files, what the JSON says of them, and a model that was loaded from them.

    Attributes:
        files: The contents, by what each file's path adds to --out.
        model: Returns the outputs for a batch of the encoder's inputs.
        notes: Lines to print once it is saved.
    """

    files: dict[str, bytes]
    facts: dict[str, Any]
    model: Callable[[Tensor], list[Tensor]]
    notes: tuple[str, ...] = ()


@torch.no_grad()
def refuse_divergence(source: ModelSource, trained: Encoder, head: nn.Linear | None) -> None:
    """Refuse weights that are finite, but so large that the outputs overflow."""
    features = trained(trained.samples(4))
    require(
        (features if head is None else head(features)).isfinite().all(),
        f"{source.name} has diverged: its outputs are not finite. Export an earlier checkpoint, "
        "or train again with a lower --optimizer.lr.",
    )


@torch.no_grad()
def first_faithful(
    candidates: Iterable[Export], trained: Encoder, head: nn.Linear | None, inputs: Tensor
) -> Export:
    """Return the first export that gives the run's outputs at two batch sizes."""
    features = trained(inputs)
    wanted = {"features": features, "logits": head and head(features)}
    batches, cause = inputs.split(3), ""
    for made in candidates:
        try:
            found = [torch.cat(parts) for parts in zip(*map(made.model, batches), strict=True)]
        except Exception as error:  # such as a batch size that the graph has fixed
            cause = brief(error)
            continue
        pairs = list(zip(found, (wanted[name] for name in made.facts["outputs"]), strict=True))
        errors = [float((a - b).abs().max()) for a, b in pairs]
        limits = [_TOLERANCE * max(1, float(b.abs().max())) for _, b in pairs]
        if all(error <= limit for error, limit in zip(errors, limits, strict=True)):
            note = f"Its outputs are the run's to within {max(errors):.1g}."
            facts = made.facts | {"largest_difference": max(errors)}
            return made._replace(facts=facts, notes=(note, *made.notes))
        cause = f"its outputs are up to {max(errors):.2g} from the run's"
    raise UserError(
        f"The export fails its check: {cause}. Nothing was written. Try another format."
    )
