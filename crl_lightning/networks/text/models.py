"""Text encoders by name."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from crl_lightning.errors import require
from crl_lightning.networks.hugging_face import PREFIX
from crl_lightning.networks.text import layers
from crl_lightning.networks.text.encoder import TextEncoder
from crl_lightning.networks.text.pooling import MEAN, Pooling
from crl_lightning.networks.text.spec import SPECIAL, TextSpec, train_tokenizer
from crl_lightning.networks.text.transformer import Transformer, fetch

Texts = Callable[[], Iterable[str]]
_STORED = "hf"  # a checkpoint's name for a pretrained model, rebuilt from its configuration
_OPTIONS: dict[str, dict[str, Any]] = {
    "bag": {"vocabulary": 16384, "width": 256, "window": 512},
    "gru": {"vocabulary": 16384, "width": 128, "window": 64},
    "transformer": {"vocabulary": 8192, "width": 128, "window": 128, "depth": 2, "dropout": 0.0},
}
NEW_HEAD, _WHOLE = "new_head", "whole_documents"
_KEPT = ("tokenizer", "config", "special", "longest", NEW_HEAD, _WHOLE)  # set by checkpoints
_LAYERS = {"bag": layers.Bag, "gru": layers.Recurrent}
_PACE = {"bag": 4.0, "gru": 8.0, "transformer": 4.0, _STORED: 0.5}
_PRETRAINED_WINDOW, _HEAD_WIDTH = 128, 64
NAMES = f"{', '.join(_OPTIONS)} or {PREFIX}NAME"


def is_text_model(name: str) -> bool:
    """Return whether `name` can name a text encoder. One of `hf:` may also encode images."""
    return name in _PACE or name.startswith(PREFIX)


def build_text_encoder(name: str, args: Mapping[str, Any], texts: Texts | None) -> TextEncoder:
    """Build a text encoder. Unless `args` holds a tokenizer, a new one is trained on `texts`."""
    if name.startswith(PREFIX):
        window = _checked(name, dict.fromkeys(["window", "pooling"]), args)["window"]
        backbone, tokenizer, longest = fetch(name.removeprefix(PREFIX))
        if "pooling" in args:
            backbone.pooling = Pooling(args["pooling"])
        stored: dict[str, Any] = {
            "tokenizer": tokenizer,
            "config": backbone.config,
            "special": backbone.special,
            "pooling": backbone.pooling.name,
            NEW_HEAD: backbone.new_head,
            _WHOLE: True,
        }
        stored |= {"longest": longest, "window": window or min(_PRETRAINED_WINDOW, longest)}
        return _described(_STORED, backbone, stored)
    if name == _STORED:
        require(
            "config" in args, f"Name a model, as in {PREFIX}distilbert/distilbert-base-uncased."
        )
        _checked("This model", dict.fromkeys(["window", "pooling", *_KEPT]), args)
        backbone = Transformer.from_config(args["config"], args["special"])
        # Runs of 0.5.0 and earlier store neither.
        backbone.pooling = Pooling(args.get("pooling", MEAN))
        backbone.new_head = args.get(NEW_HEAD, ())
        return _described(name, backbone, args)
    options = _checked(name, _OPTIONS[name] | {"tokenizer": None, _WHOLE: False}, args)
    if options["tokenizer"] is None:
        require(texts is not None, f"{name} needs texts on which to train its tokenizer.")
        assert texts is not None
        options["tokenizer"] = train_tokenizer(texts(), options["vocabulary"], name not in _LAYERS)
        options[_WHOLE] = True
    vocabulary, width = _vocabulary_size(options), options["width"]
    if name in _LAYERS:
        return _described(name, _LAYERS[name](vocabulary, width), options)
    config = {
        "model_type": "bert",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": options["depth"],
        "num_attention_heads": max(1, width // _HEAD_WIDTH),
        "max_position_embeddings": options["window"],
        "hidden_dropout_prob": options["dropout"],
        "attention_probs_dropout_prob": options["dropout"],
    }
    return _described(name, Transformer.from_config(config, SPECIAL), options)


def text_code(name: str, args: Mapping[str, Any]) -> list[str] | None:
    """Return lines of Python that build a bag or a GRU as `model`, without this package."""
    if name not in _LAYERS:
        return None
    call = f"model = {_LAYERS[name].__name__}({_vocabulary_size(args)}, {int(args['width'])})"
    return ["import torch", *inspect.getsource(_LAYERS[name]).splitlines(), call]


def _vocabulary_size(options: Mapping[str, Any]) -> int:
    return int(TextSpec(options["tokenizer"], options["window"]).tokenizer.get_vocab_size())


def _checked(name: str, usual: dict[str, Any], args: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in args.items():
        known = ", ".join(each for each in usual if each not in _KEPT)
        is_ours = key != "tokenizer" or str(value).startswith("{")
        require(key in usual and is_ours, f"{name} has no encoder_args.{key}. Use {known}.")
        require(
            key in (*_KEPT, "dropout", "pooling") or (isinstance(value, int) and value > 0),
            f"encoder_args.{key} is {value}; use a whole number, 1 or more.",
        )
    return usual | dict(args)


def _described(name: str, backbone: nn.Module, args: Mapping[str, Any]) -> TextEncoder:
    longest = args.get("longest", args["window"])
    require(args["window"] <= longest, f"This model takes windows of up to {longest} tokens.")
    spec = TextSpec(args["tokenizer"], args["window"], args.get(_WHOLE, False))
    encoder = TextEncoder(backbone, spec)
    encoder.description, encoder.pace = (name, dict(args)), _PACE[name]
    encoder.has_unused_weights = isinstance(backbone, Transformer)
    return encoder
