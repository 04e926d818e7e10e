"""Masked language modelling (Devlin et al., 2019)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crl_lightning.augment.randomness import derive_keys, uniform
from crl_lightning.devices import to_device
from crl_lightning.distributed import mean_over_ranks
from crl_lightning.errors import UserError, require
from crl_lightning.evaluation.filling import Blanks
from crl_lightning.losses.precision import loss_space
from crl_lightning.methods.base import Method, TextDefaults
from crl_lightning.networks import Encoder, TextEncoder
from crl_lightning.networks.text.spec import PAD
from crl_lightning.networks.text.transformer import Transformer
from crl_lightning.optim import OptimizerConfig

_MASKED, _REPLACED = 0.8, 0.1  # of the chosen tokens; the rest stay as they are


class MaskedText(Method):
    """Predicts masked tokens. The vocabulary's logits are computed only at those.

    Args:
        encoder: The transformer to train.
        optimizer: The optimiser and its schedule.
        mask_ratio: The share of each window's tokens that is chosen, and at least one.
    """

    encoder: TextEncoder
    takes_images, text_defaults = False, TextDefaults("transformer", epochs=10)
    views_per_image, norm_limit = 1, 1.0
    has_networks_to_compile = False

    def __init__(
        self, encoder: Encoder, optimizer: OptimizerConfig | None = None, mask_ratio: float = 0.15
    ) -> None:
        super().__init__(encoder, optimizer)
        self.save_hyperparameters(ignore="encoder", logger=False)
        require(0 < mask_ratio < 1, f"method.mask_ratio is {mask_ratio}; use above 0 and below 1.")
        if not isinstance(encoder.backbone, Transformer):
            raise UserError(
                "Masking text needs a transformer. Use --encoder transformer or hf:NAME."
            )
        tokenizer, special = self.encoder.form.tokenizer, encoder.backbone.special
        require("mask_token" in special, "This model's tokenizer has no mask token. Use another.")
        self.mask_ratio, self.mask = mask_ratio, tokenizer.token_to_id(special["mask_token"])
        self.vocabulary = tokenizer.get_vocab_size()

    def start_facts(self) -> dict[str, str]:
        head = "new, as the weights have none for masked tokens; it gets the full learning rate"
        return super().start_facts() | ({"head": head} if self.encoder.new_weights() else {})

    def project(self, features: Tensor) -> Tensor:
        return loss_space(features, normalize=True)

    def blank(self, windows: Tensor, keys: Tensor) -> Blanks:
        """Choose and corrupt tokens of `windows` [N, L], which have no special tokens yet."""
        present, streams = windows != PAD, derive_keys(keys, 4)
        order, fate, other = (uniform(stream, windows.shape[1]) for stream in streams.T[:3])
        # Rounding at random keeps the mask ratio exact in short windows.
        counts = self.mask_ratio * present.sum(dim=1, keepdim=True) + uniform(streams[:, 3], 1)
        ranks = order.where(present, 2).argsort(dim=1, stable=True).argsort(dim=1)
        chosen = (ranks < counts.floor().clamp(min=1)) & present
        random = (other.double() * self.vocabulary).to(windows.dtype)
        shown = torch.where(chosen & (fate < _MASKED + _REPLACED), random, windows)
        return Blanks(shown.masked_fill(chosen & (fate < _MASKED), self.mask), chosen)

    def guess(self, shown: Tensor, chosen: Tensor) -> Tensor:
        """Return the logits [M, vocabulary] of the chosen tokens, in order."""
        before, after = map(len, self.encoder.form.marks)
        marked = self.encoder.normalized(shown), F.pad(chosen, (before, after))
        return self.encoder.backbone.logits(*marked)  # type: ignore[operator]

    def compute_loss(self, views: Tensor) -> Tensor:
        windows = views.flatten(0, 1)
        shown, chosen = self.blank(windows, self.keys_of(views))
        # Every chosen token counts alike, on whichever rank it is.
        count = mean_over_ranks(to_device(chosen.sum().float(), self.encoder.device))
        return self.in_chunks(self._losses, windows, shown, chosen).sum() / count

    def _losses(self, windows: Tensor, shown: Tensor, chosen: Tensor) -> Tensor:
        truth = to_device(windows[chosen].long(), self.encoder.device)
        return F.cross_entropy(self.guess(shown, chosen), truth, reduction="none")

    def compile_networks(self) -> None:
        """Compile nothing, since the number of masked tokens changes at every step."""
