"""timm's models, without their classifier. timm is slow to import, so it is imported late."""

import difflib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

from torch import nn

from crl_lightning._compat import timm_folder_config
from crl_lightning.errors import UserError, brief, require
from crl_lightning.imports import call_code
from crl_lightning.networks.attention import tune_attention
from crl_lightning.networks.encoder import Encoder
from crl_lightning.networks.patches import check_patches

PREFIX = "timm:"


class TimmModel:
    """`timm:resnet18`. Weights come with a tag, or from `timm:hf-hub:` or `timm:local-dir:`."""

    def __init__(self, name: str) -> None:
        import timm

        self._name, self._args = name.removeprefix(PREFIX), dict[str, Any]()
        source, _, place = self._name.partition(":")
        self._pretrained = bool(place) or "." in self._name
        if place:
            loaders: dict[str, Any] = {
                "hf-hub": timm.models.load_model_config_from_hf,
                "local-dir": timm_folder_config,
            }
            require(source in loaders, f"Unknown source in {name}. Use hf-hub: or local-dir:.")
            with self._fetching():
                self._config, self.architecture, self._args = loaders[source](place)
            return
        self.architecture = self._name.partition(".")[0]
        if not timm.is_model(self.architecture):
            close = difflib.get_close_matches(self.architecture, timm.list_models())
            raise UserError(
                f"Unknown encoder {name}. Use {', '.join(close) or 'a name'} "
                "from timm.list_models()."
            )
        published = timm.list_pretrained(f"{self.architecture}.*")
        require(
            not self._pretrained or self._name in published,
            f"timm has no weights called {self._name}. Use {', '.join(published) or 'no tag'}.",
        )
        config = timm.models.get_pretrained_cfg(self._name)
        self._config = config.to_dict() if config else {}

    def own_size(self) -> int | None:
        """Return the image size that the weights or the architecture were made for, if any."""
        fixed = self._pretrained or self._config.get("fixed_input_size")
        return self._config.get("input_size", [224])[-1] if fixed else None

    def size_step(self) -> int | None:
        """Return what other image sizes must be a multiple of, or None if none is known to work."""
        if not self._config.get("fixed_input_size"):
            return 1 if self._pretrained else None
        patch = re.match(r"(?:vit|deit3?)_[a-z\d]+_patch(\d+)_", self.architecture)
        return int(patch[1]) if patch and self._pretrained else None

    def smallest_size(self) -> int:
        """Return the smallest image size that the model is known to accept."""
        unpadded = self.architecture.startswith(("inception_v", "inception_resnet"))
        return (self._config.get("min_input_size") or [75 if unpadded else 32])[-1]

    def without_weights(self, args: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """Return the name and arguments that build the same network without a download."""
        kept = {name: value for name, value in args.items() if name != "pretrained_cfg_overlay"}
        return PREFIX + self.architecture, {**self._args, **kept}

    def _options(
        self, image_size: int, args: Mapping[str, Any], classes: int = 0
    ) -> dict[str, Any]:
        sized = {"img_size": image_size} if self._config.get("fixed_input_size") else {}
        return {**args, "num_classes": classes, **sized}

    def code(
        self, image_size: int, small_stem: bool, args: Mapping[str, Any], classes: int
    ) -> list[str]:
        """Return Python that builds the backbone as `model`, with a classifier if `classes`."""
        options = self._options(image_size, args, classes)
        return [
            "import timm, torch",
            f"model = {call_code('timm.create_model', self.architecture, **options)}",
        ]

    def build(self, image_size: int, small_stem: bool, args: Mapping[str, Any]) -> Encoder:
        """Build the encoder, with the normalisation that timm declares for it."""
        import timm

        options = self._options(image_size, args)
        with self._fetching():
            model = timm.create_model(self._name, self._pretrained, **options)
        projection = getattr(getattr(model, "patch_embed", None), "proj", None)
        tiles = isinstance(projection, nn.Conv2d) and projection.kernel_size == projection.stride
        patch = cast(nn.Conv2d, projection).stride[0] if tiles else 1
        check_patches(self.architecture, patch, image_size)
        tune_attention(model)
        config = timm.data.resolve_model_data_config(model)
        encoder = Encoder(model, image_size, True, config["mean"], config["std"])
        encoder.has_unused_weights = True  # some keep layers that serve only their classifier
        tokens: Any = getattr(model, "no_weight_decay", tuple)()
        encoder.undecayed = tuple(p for name, p in model.named_parameters() if name in tokens)
        return encoder

    @contextmanager
    def _fetching(self) -> Iterator[None]:
        try:
            yield
        except TypeError, AssertionError:  # the arguments or the size, not the download
            raise
        except Exception as error:  # the hub's client and its HTTP library have their own kinds
            if not self._pretrained:
                raise
            raise UserError(
                f"Cannot load the weights {self._name}: {brief(error)}\n"
                f"Check the name and the network, or give a downloaded copy as "
                f"{PREFIX}local-dir:FOLDER."
            ) from error
