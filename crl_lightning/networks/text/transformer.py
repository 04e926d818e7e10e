"""A masked language model of `transformers`, as an encoder."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from crl_lightning import _compat
from crl_lightning.devices import to_device
from crl_lightning.errors import require
from crl_lightning.imports import import_extra
from crl_lightning.networks.attention import should_fuse
from crl_lightning.networks.hugging_face import (
    LOADING,
    NO_REMOTE_CODE,
    expanded,
    fetching,
    no_bars,
    public_settings,
    stored_config,
)
from crl_lightning.networks.text.pooling import POOLING_FILE, Pooling
from crl_lightning.networks.text.spec import PAD, TextSpec
from crl_lightning.networks.weights import describe_names

_TAKE_SQUARE_MASKS = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "electra")


class Transformer(nn.Module):
    """Maps ids [N, L] to pooled hidden states, and keeps its head for masked tokens.

    `special` maps roles such as `mask_token` to the tokenizer's own.
    """

    pooling = Pooling()
    new_head: Sequence[str] = ()  # the head's weights that the published model lacked

    def __init__(self, model: Any, special: Mapping[str, str]) -> None:
        super().__init__()
        self.model = model.train()
        self.special = dict(special)
        self._can_fuse = self._fused = _compat.uses_fused_attention(self.model)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], special: Mapping[str, str]) -> Transformer:
        """Build a model with random weights. The architecture must be built into `transformers`."""
        library = import_extra("transformers")
        settings = library.AutoConfig.for_model(**public_settings(config))
        return cls(library.AutoModelForMaskedLM.from_config(settings, **NO_REMOTE_CODE), special)

    @property
    def config(self) -> dict[str, Any]:
        """The model's configuration as plain data, for `from_config`."""
        return stored_config(self.model.config)

    @property
    def has_trained_head(self) -> bool:
        """Whether the head for masked tokens was ever trained, here or by the model's authors."""
        head = set(self.model.parameters()) - set(self.model.base_model.parameters())
        # Each bias and gain starts as one repeated value, and the first update ends that.
        vectors = [weight for weight in head if weight.ndim == 1]
        return not vectors or any(weight.min() < weight.max() for weight in vectors)

    def _inputs(self, ids: Tensor) -> dict[str, Tensor]:
        if self._fused != (self._can_fuse and should_fuse(self, ids)):
            self._fused = not self._fused
            self.model.set_attn_implementation("sdpa" if self._fused else "eager")
        present = ids != PAD
        filled = ids.where(present, self.model.config.pad_token_id or 0)
        if self._fused and self.model.config.model_type in _TAKE_SQUARE_MASKS:
            # Given the usual mask, the library waits for the GPU to learn if there is any padding.
            square = present[:, None, None].expand(-1, -1, ids.shape[1], -1)
            return {"input_ids": filled, "attention_mask": square}
        return {"input_ids": filled, "attention_mask": present.long()}

    def forward(self, ids: Tensor) -> Tensor:
        return self.pooling(self.model.base_model(**self._inputs(ids))[0].float(), ids != PAD)

    def logits(self, ids: Tensor, chosen: Tensor) -> Tensor:
        """Return the logits [M, vocabulary] at the positions where `chosen` [N, L] is true."""
        places = to_device(chosen.flatten().nonzero()[:, 0], ids.device)

        # Each architecture has its own head, but all apply it to the base model's states.
        def keep_chosen(_: nn.Module, __: Any, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state.flatten(0, 1)[places][None]

        with self.model.base_model.register_forward_hook(keep_chosen):
            return self.model(**self._inputs(ids)).logits[0]

    def save(self, folder: Path, spec: TextSpec, with_head: bool = True) -> None:
        """Write what `transformers` loads, with or without the head for masked tokens."""
        tokenizer = import_extra("transformers").PreTrainedTokenizerFast(
            tokenizer_object=import_extra("tokenizers").Tokenizer.from_str(spec.tokenizer_json),
            model_max_length=spec.window,
            model_input_names=["input_ids", "attention_mask"],
            **self.special,
        )
        with no_bars():
            (self.model if with_head else self.model.base_model).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        self.pooling.save(folder, self.model.config.hidden_size)


class Published(NamedTuple):
    """A pretrained model, its tokenizer's JSON, and the most tokens that it accepts."""

    backbone: Transformer
    tokenizer: str
    longest: int


def fetch(place: str) -> Published:
    """Load a model from the hub or from a folder."""
    library = import_extra("transformers")
    with fetching(place := expanded(place)):
        config = library.AutoConfig.from_pretrained(place, trust_remote_code=False)
        require(
            type(config) in library.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder,
            f"{place} is a {config.model_type} model. Name an encoder of BERT's kind.",
        )
        tokenizer = library.AutoTokenizer.from_pretrained(place, trust_remote_code=False)
        with no_bars():
            model, loading = library.AutoModelForMaskedLM.from_pretrained(place, **LOADING)
        pooling = _declared_pooling(place)
        content = tokenizer.backend_tokenizer.to_str()
    special = {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}
    longest = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512))
    backbone = Transformer(model, special)
    backbone.pooling, backbone.new_head = pooling, _new_head(place, model, loading["missing_keys"])
    return Published(backbone, content, longest)


def _declared_pooling(place: str) -> Pooling:
    file = _compat.optional_model_file(place, POOLING_FILE.as_posix())
    return Pooling.from_config(json.loads(Path(file).read_bytes())) if file else Pooling()


def _new_head(place: str, model: Any, missing: Collection[str]) -> list[str]:
    """Return the names of the head's weights that the file lacked. Refuse if others are missing."""
    invented = {name: weight for name, weight in model.named_parameters() if name in missing}
    of_encoder = set(model.base_model.parameters())
    lacking = [name for name, weight in invented.items() if weight in of_encoder]
    require(
        not lacking,
        f"The weights of {place} lack {describe_names(lacking)}. Give a whole copy of the model.",
    )
    return list(invented)
