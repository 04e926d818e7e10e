"""Blends of an encoder's weights before and after training (Wortsman et al., 2022)."""

import torch
from torch import Tensor

from crl_lightning.networks.encoder import Encoder
from crl_lightning.networks.spec import Weights


class Blends:
    """The line from the `start` to the present weights of `encoder`.

    `end` holds the tensors that training changed. A head that began with random weights has no
    start worth going back to, and is left as it is.
    """

    def __init__(self, encoder: Encoder, start: Weights) -> None:
        new, self._start = set(encoder.new_weights()), start
        self.end = {
            name: value.detach().to("cpu", copy=True)
            for name, value in encoder.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor)
            and value not in new
            and not torch.equal(value.cpu(), start[name])
        }

    def at(self, share: float) -> dict[str, Tensor]:
        """Return the changed tensors `share` of the way along. At 0 and 1 they are exact."""
        return {name: _between(self._start[name], end, share) for name, end in self.end.items()}


def _between(start: Tensor, end: Tensor, share: float) -> Tensor:
    if 0 < share < 1 and end.is_floating_point():
        return start.lerp(end, share)
    return end if share else start
