"""What the text and the image models of `transformers` share: loading with no code of theirs."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from crl_lightning import _compat
from crl_lightning.errors import UserError, brief
from crl_lightning.imports import import_extra

PREFIX = "hf:"
# A configuration can name an attention kernel, which would be fetched from the hub and run.
NO_REMOTE_CODE: dict[str, Any] = {"trust_remote_code": False, "attn_implementation": None}
# By default, `from_pretrained` would also fetch kernels for a GPU's layers from the hub.
LOADING = NO_REMOTE_CODE | {"use_kernels": False, "dtype": "float32", "output_loading_info": True}
_PRIVATE = ("auto_map", "attn_implementation", *_compat.PRIVATE_CONFIG_KEYS)


def expanded(place: str) -> str:
    """Return a model's name on the hub, or its folder with any `~` expanded."""
    return str(Path(place).expanduser()) if place.startswith("~") else place


def public_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a configuration without the entries that name code or local paths."""
    return {name: value for name, value in config.items() if name not in _PRIVATE}


def stored_config(config: Any) -> dict[str, Any]:
    """Return a model's configuration as plain data, from which it can be built again."""
    return public_settings(json.loads(config.to_json_string()))


@contextmanager
def fetching(place: str) -> Iterator[None]:
    """Turn whatever goes wrong in loading the model at `place` into a `UserError`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub's client and its HTTP library have their own kinds
        if "trust_remote_code" in str(error):
            raise UserError(f"{place} needs code of its own, which is never run.") from error
        advice = "Check the name and the network, or give a downloaded copy as hf:FOLDER."
        raise UserError(f"Cannot load {place}: {brief(error)}\n{advice}") from error


@contextmanager
def no_bars() -> Iterator[None]:
    """Hide the library's progress bars."""
    logging = import_extra("transformers").logging
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()
