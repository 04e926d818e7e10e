"""Exporting a text transformer as a folder that `transformers` can load."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from crl_lightning.errors import UserError, require
from crl_lightning.imports import import_extra
from crl_lightning.networks.encoder import Encoder
from crl_lightning.networks.text.encoder import TextEncoder
from crl_lightning.networks.text.spec import TextSpec
from crl_lightning.networks.text.transformer import Transformer, fetch

CLASSIFIER = "classifier.safetensors"
_SENTENCE = "A sentence, with Größe & 猫 in it."
_DOCUMENT = f"A title\n\n{_SENTENCE}  Another follows.\nIt holds"


def as_folder(
    encoder: Encoder, head: nn.Linear | None
) -> tuple[dict[str, bytes], dict[str, Any], Callable[[Tensor], list[Tensor]]]:
    """Return the folder's files, the export's metadata, and a function that runs the export."""
    if not isinstance(encoder, TextEncoder) or not isinstance(encoder.backbone, Transformer):
        raise UserError(
            "Only a transformer of text exports as a folder. Give --out a suffix, or --format "
            "safetensors, state_dict or onnx."
        )
    # An untrained head is left out, or users would mistake it for a trained one.
    masked_head = encoder.backbone.has_trained_head
    with tempfile.TemporaryDirectory() as name:
        encoder.backbone.save(Path(name), encoder.form, masked_head)
        if head is not None:
            state = {key: value.contiguous() for key, value in head.state_dict().items()}
            safetensors.torch.save_file(state, Path(name, CLASSIFIER))
        loaded = fetch(name).backbone
        _check_tokenizer(name, encoder.form, encoder.backbone.special.values())
        paths = (path for path in Path(name).rglob("*") if path.is_file())
        files = {str(path.relative_to(name)): path.read_bytes() for path in paths}

    def outputs(ids: Tensor) -> list[Tensor]:
        features = loaded.eval()(ids)
        return [features] if head is None else [features, head(features)]

    steps = (
        "tokenise a window at a time; pool last_hidden_state over the attention mask; average "
        "the windows by their tokens"
    )
    pooling = encoder.backbone.pooling.name
    facts = {
        "outputs": ["features", "logits"][: 1 + bool(head)],
        "preprocessing": {
            "text": encoder.form.text_steps,
            "steps": steps,
            "window": encoder.form.window,
            "pooling": pooling,
        },
        "classifier": head and CLASSIFIER,
        "masked_head": masked_head,
    }
    return files, facts, outputs


def _check_tokenizer(folder: str, spec: TextSpec, special: Iterable[str]) -> None:
    """Refuse a folder whose tokenizer, loaded as its users will load it, gives other ids."""
    # If a run tokenises each sentence separately, the ids can match only on one plain sentence.
    text = " ".join([_DOCUMENT, *special]) if spec.whole_documents else _SENTENCE
    loaded = import_extra("transformers").AutoTokenizer.from_pretrained(folder)
    (ids,), (before, after) = spec.encode([text]), spec.marks
    require(
        loaded(text, verbose=False).input_ids == [*before, *ids, *after],
        "The export fails its check: its tokenizer gives other ids. Nothing was written.",
    )
