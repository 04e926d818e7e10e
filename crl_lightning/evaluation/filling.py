"""How well a masked language model predicts masked tokens in held-out documents."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crl_lightning.augment.randomness import uniform
from crl_lightning.data.modules.labeled import LabeledBatch
from crl_lightning.distributed import gather_objects
from crl_lightning.errors import Diverged
from crl_lightning.networks import TextEncoder, TextSpec, evaluating

_WINDOWS_A_DOCUMENT, _WINDOWS_AT_ONCE = 8, 32
_EXAMPLES, _EXAMPLE_TOKENS = 6, 60
_LARGEST_LOSS = 700  # the exponential of a larger loss overflows
Filled = list[tuple[str, str | None]]  # pieces of a text, with a prediction for each masked one


class Blanks(NamedTuple):
    """The corrupted windows that the model is `shown`, and the `chosen` positions: both [N, L]."""

    shown: Tensor
    chosen: Tensor


class Filling(Protocol):
    """A masked language model, whose mask token has the id `mask`."""

    encoder: TextEncoder
    mask: int

    def blank(self, windows: Tensor, keys: Tensor) -> Blanks:
        """Choose and corrupt tokens at random, with `keys` [N] as the seeds."""

    def guess(self, shown: Tensor, chosen: Tensor) -> Tensor:
        """Return the logits [M, vocabulary] of the chosen tokens, in order."""


def fill_in(
    method: Filling, batches: Iterable[LabeledBatch], hashes: Tensor
) -> tuple[dict[str, float], list[Filled]]:
    """Return the scores over all ranks' `batches`, and examples. Every rank must call this."""
    encoder, sums, examples = method.encoder, torch.zeros(3, dtype=torch.float64), list[Filled]()
    for batch in (batch for batch in batches if len(batch.rows)):
        windows, places = encoder.windows(
            batch.inputs[:, : _WINDOWS_A_DOCUMENT * encoder.form.room]
        )
        keys = hashes[batch.rows][places[:, 0]] + places[:, 1]
        order = uniform(keys, 1)[:, 0].argsort().split(_WINDOWS_AT_ONCE)  # so that examples vary
        for ids, own in ((windows[part], keys[part]) for part in order if len(part)):
            with evaluating(cast(nn.Module, method)):
                shown, chosen = method.blank(ids, own)
                logits, truth = method.guess(shown, chosen).float().cpu(), ids[chosen].long()
            guesses = ids.masked_scatter(chosen, logits.argmax(dim=1).to(ids.dtype))
            loss, right = F.cross_entropy(logits, truth, reduction="sum"), guesses[chosen] == truth
            sums += torch.tensor([float(loss), int(right.sum()), len(truth)], dtype=torch.float64)
            parts = (
                t[:_EXAMPLES, :_EXAMPLE_TOKENS].tolist()
                for t in (ids, shown == method.mask, guesses)
            )
            examples = examples or [_pieces(encoder.form, *row) for row in zip(*parts, strict=True)]
    total, correct, count = torch.stack(gather_objects(sums)).sum(dim=0).tolist()
    if not math.isfinite(total):
        raise Diverged("the held-out loss is")
    if not count:
        return {}, []
    perplexity = math.exp(min(total / count, _LARGEST_LOSS))
    return {"perplexity": perplexity, "filled": correct / count}, examples


def _pieces(form: TextSpec, ids: list[int], blanks: list[bool], guesses: list[int]) -> Filled:
    # A token's own text depends on those before it.
    texts = [form.decode(ids[:count]).rstrip("\ufffd") for count in range(len(ids) + 1)]
    return [
        (texts[place + 1][len(texts[place]) :], form.decode([guess]).strip() if blank else None)
        for place, (blank, guess) in enumerate(zip(blanks, guesses, strict=True))
    ]
