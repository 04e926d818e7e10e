"""A text backbone together with its tokenizer."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crl_lightning.devices import to_device
from crl_lightning.networks.encoder import Encoder, evaluating
from crl_lightning.networks.text.spec import PAD, TextSpec
from crl_lightning.networks.text.transformer import Transformer

_TOKENS_AT_ONCE = 8192


class TextEncoder(Encoder):
    """Maps token ids [N, L], padded on the right with `PAD`, to features [N, `width`].

    A row may be of any length. Its windows' features are averaged, each weighted by its tokens.
    The ids decide the shapes of the passes, so keep them on the host: a GPU then never waits.

    Args:
        backbone: Maps windows of ids, with their special tokens, to one vector each.
        form: The tokenizer and the window.
    """

    image_size = None  # type: ignore[assignment]
    description: tuple[str, dict[str, Any]] | None = None

    def __init__(self, backbone: nn.Module, form: TextSpec) -> None:
        super().__init__()
        self.backbone, self._form = backbone.cpu(), form
        self.width = self.test_output().shape[1]

    @property
    def form(self) -> TextSpec:
        return self._form

    @property
    def device(self) -> torch.device:
        return next(self.backbone.parameters()).device

    def describe(self, name: str, args: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
        return self.description or (name, args)

    def facts(self) -> dict[str, str]:
        backbone = self.backbone
        return {"pooling": backbone.pooling.name} if isinstance(backbone, Transformer) else {}

    def new_weights(self) -> list[nn.Parameter]:
        if not isinstance(backbone := self.backbone, Transformer):
            return []
        return [backbone.model.get_parameter(name) for name in backbone.new_head]

    def windows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the non-empty windows [W, K], and each one's row and position in it, [W, 2]."""
        length = min(self.form.room, ids.shape[1])
        windows = F.pad(ids, (0, -ids.shape[1] % length), value=PAD).unflatten(1, (-1, length))
        filled = windows[..., 0] != PAD
        return windows[filled], filled.nonzero()

    def normalized(self, ids: Tensor) -> Tensor:
        """Add the tokenizer's special tokens to each window, and move it to the device."""
        ids, (before, after) = ids.long(), self.form.marks
        count = ids.shape[0]  # `len` would fix an exported graph's batch size
        ids = torch.cat([ids.new_tensor(before).expand(count, -1), ids], dim=1)
        ends = (ids != PAD).sum(dim=1, keepdim=True) + torch.arange(len(after), device=ids.device)
        marks = ids.new_tensor(after).expand(count, -1)
        return to_device(
            F.pad(ids, (0, len(after)), value=PAD).scatter(1, ends, marks), self.device
        )

    def _features(self, ids: Tensor) -> Tensor:
        ids = ids.cpu()
        windows, owners = self.windows(ids)
        if not len(windows):
            return 0 * self._features(self.samples(1)).expand(len(ids), -1)  # with a gradient
        # In order of length, a pass wastes little on padding.
        counts, order = (windows != PAD).sum(dim=1).sort(descending=True, stable=True)
        windows, rows, lengths = windows[order], owners[order, 0], counts.tolist()
        parts, first = [], 0
        while first < len(lengths):
            last = first + max(1, _TOKENS_AT_ONCE // lengths[first])
            parts.append(self.backbone(self.normalized(windows[first:last, : lengths[first]])))
            first = last
        totals = (ids != PAD).sum(dim=1, keepdim=True).clamp(min=1)
        counts, rows, totals = (to_device(each, self.device) for each in (counts, rows, totals))
        weighted = torch.cat(parts).float() * counts[:, None]
        sums = weighted.new_zeros(len(ids), weighted.shape[1]).index_add(0, rows, weighted)
        return sums / totals

    def samples(self, count: int) -> Tensor:
        length, kinds = min(self.form.room, 12), self.form.tokenizer.get_vocab_size()
        ids = (torch.arange(count * length).view(count, length) * 37 + 101) % kinds
        ids[1::2, 1 + length // 2 :] = PAD
        return ids

    def largest_input(self, side: int | None = None) -> Tensor:
        return self.samples(1)[0, :1].expand(self.form.room)

    def preprocessing(self) -> dict[str, Any]:
        return {
            "text": self.form.text_steps,
            "steps": "tokenise; encode a window at a time; average the windows by their tokens",
            "window": self.form.window,
            "input": "ids: int64 [batch, tokens], filled on the right with -1",
            "tokenizer": self.form.tokenizer_json,
        }

    def compile(self, *args: Any, **options: Any) -> None:
        super().compile(*args, **{"dynamic": True} | options)

    def test_output(self) -> Tensor:
        with evaluating(self):
            return self(self.samples(2))
