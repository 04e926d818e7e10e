"""The image models of `transformers`, without their classifier."""

import inspect
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from crl_lightning.errors import require
from crl_lightning.imports import call_code, import_extra
from crl_lightning.networks import hugging_face as hub
from crl_lightning.networks.encoder import Encoder
from crl_lightning.networks.hf_backbone import ImageModel
from crl_lightning.networks.patches import check_patches
from crl_lightning.networks.weights import describe_names

STORED = "hf_image"  # a checkpoint's name for such a model, rebuilt from its configuration
_CONVOLUTIONAL = ("resnet", "regnet", "convnext", "convnextv2", "mobilenet_v1", "mobilenet_v2")
_ANY_GRID = (
    "vit",
    "vit_mae",
    "deit",
    "dinov2",
    "dinov2_with_registers",
    "dinov3_vit",
    "clip_vision_model",
    "siglip_vision_model",
)
_ODD_STEPS = ("do_flip_channel_order", "rescale_offset", "include_top")
_USUAL_SIZE, _SMALLEST_SIZE = 224, 32


class HuggingFaceModel:
    """`hf:facebook/dinov2-small`, `hf:FOLDER`, or a stored run's copy of either."""

    def __init__(self, name: str) -> None:
        self._library = import_extra("transformers")
        self._place = hub.expanded(name.removeprefix(hub.PREFIX))
        self._config: Any = None
        self.architecture = name
        if name != STORED:
            with hub.fetching(self._place):
                whole = self._library.AutoConfig.from_pretrained(
                    self._place, trust_remote_code=False
                )
            self._config = getattr(whole, "vision_config", whole)  # as of CLIP
            self.architecture = self._config.model_type
            if self.architecture == "vit_mae":
                self._config.mask_ratio = 0.0

    @property
    def takes_images(self) -> bool:
        """Whether it is an encoder of images."""
        config = self._config
        return config is None or (
            hasattr(config, "num_channels") and not getattr(config, "is_encoder_decoder", False)
        )

    @cached_property
    def _processor(self) -> Any:
        with hub.fetching(self._place):
            return self._library.AutoImageProcessor.from_pretrained(
                self._place, trust_remote_code=False
            )

    def own_size(self) -> int | None:
        """Return the image size that the model's own preprocessing gives."""
        if self._config is None:
            return None
        crops = getattr(self._processor, "do_center_crop", False)
        size = self._processor.crop_size if crops else self._processor.size
        return size.get("height") or size.get("shortest_edge") or _USUAL_SIZE

    def size_step(self) -> int | None:
        """Return what other image sizes must be a multiple of, or None if none is known to work."""
        if self.architecture in _ANY_GRID:
            return self._config.patch_size
        return 1 if self.architecture in _CONVOLUTIONAL else None

    def smallest_size(self) -> int:
        """Return the smallest image size that the model is known to accept."""
        return _SMALLEST_SIZE

    def without_weights(self, args: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """Return the name and arguments that build the same network without a download."""
        return STORED, {"config": self._settings(args)}

    def code(
        self, image_size: int, small_stem: bool, args: Mapping[str, Any], classes: int
    ) -> list[str] | None:
        """Return Python that builds the backbone as `model`, or None if it needs `classes`."""
        config = call_code("transformers.AutoConfig.for_model", **self._settings(args))
        lines = [
            "import inspect, torch, transformers",
            *inspect.getsource(ImageModel).splitlines(),
            f"config = {config}",
            "model = transformers.AutoModel.from_config(config, trust_remote_code=False)",
            "model = ImageModel(model.float())",
        ]
        return None if classes else lines

    def build(self, image_size: int, small_stem: bool, args: Mapping[str, Any]) -> Encoder:
        """Build the encoder, with the normalisation that the model declares."""
        config = self._library.AutoConfig.for_model(**self._settings(args))
        if config.model_type in _ANY_GRID:
            check_patches(config.model_type, config.patch_size, image_size)
        if self._config is None:
            model = self._library.AutoModel.from_config(config, **hub.NO_REMOTE_CODE)
            backbone, normalization = ImageModel(model.float()), {}
        else:
            normalization, backbone = self._normalization(), self._published(config)
        channels_last = config.model_type in _CONVOLUTIONAL
        encoder = Encoder(backbone.train(), image_size, channels_last, **normalization)
        encoder.has_unused_weights = True  # such as a token for masked patches
        encoder.undecayed = tuple(
            weight
            for name, weight in backbone.named_parameters()
            if name.endswith(("_token", "_tokens", "position_embeddings"))
        )
        return encoder

    def _settings(self, args: Mapping[str, Any]) -> dict[str, Any]:
        own = {"config"} if self._config is None else set()
        require(args.keys() <= own, "An hf: model of images takes no encoder_args. Leave them out.")
        require(args.keys() == own, f"Name a model, as in {hub.PREFIX}facebook/dinov2-small.")
        settings = args["config"] if own else hub.stored_config(self._config)
        unlabeled = {k: v for k, v in settings.items() if k not in ("id2label", "label2id")}
        return hub.public_settings(unlabeled)

    def _published(self, config: Any) -> ImageModel:
        logging = self._library.logging
        level = logging.get_verbosity()
        logging.set_verbosity_error()  # its table of unused and missing weights is judged below
        try:
            with hub.fetching(self._place), hub.no_bars():
                model, loading = self._library.AutoModel.from_pretrained(
                    self._place, config=config, **hub.LOADING
                )
        finally:
            logging.set_verbosity(level)
        backbone = ImageModel(model)
        lacking = [
            name
            for name in model.state_dict()
            if name in loading["missing_keys"]
            and not name.endswith(("mask_token", "num_batches_tracked"))
        ]
        require(
            not lacking,
            f"The weights of {self._place} lack {describe_names(lacking)}. "
            "Give a whole copy of the model.",
        )
        return backbone

    def _normalization(self) -> dict[str, Any]:
        """Return the processor's rescaling and normalisation as one, for pixels from 0 to 1."""
        processor = self._processor
        odd = [step for step in _ODD_STEPS if getattr(processor, step, False)]
        require(
            not odd,
            f"{self._place} prepares its images with {', '.join(odd)}, which is not supported. "
            "Use timm's version of the model.",
        )
        scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
        declared = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        return {
            name: np.broadcast_to(np.divide(values, scale), 3).tolist()
            for name, values in zip(("mean", "std"), declared, strict=True)
        }
