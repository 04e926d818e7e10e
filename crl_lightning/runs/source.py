"""Where an encoder comes from, and what it may have seen."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from torch import nn

from crl_lightning.config.parsing import parse_settings
from crl_lightning.config.schema import FinetuneConfig, PretrainConfig
from crl_lightning.data.splitting.record import SplitRecord
from crl_lightning.errors import UserError, require
from crl_lightning.files import plain
from crl_lightning.global_state import keeping_global_state
from crl_lightning.imports import OBJECT
from crl_lightning.methods import Method, build_method, usual_method
from crl_lightning.networks import Encoder, Stem, build_encoder
from crl_lightning.networks.spec import EncoderSpec, Weights
from crl_lightning.networks.text.models import NEW_HEAD
from crl_lightning.networks.weights import weights_digest
from crl_lightning.runs.state import Ancestry, Pretraining, RunState, Stage

PASS_THE_MODULE = "Pass the same kind of module as encoder= in the Python API."


class Encoders(NamedTuple):
    """A run's encoder, and the same encoder before the run's first step."""

    trained: Encoder
    untrained: Encoder


@dataclass(frozen=True)
class ModelSource:
    """An encoder from a run, a name, a file of weights or a module.

    Attributes:
        name: What messages call it.
        weights: The encoder's state dict.
        split: What its training held out and what it trained on.
        origin: Identifies these weights, wherever their files are.
        method: The settings of the method that trained it last.
        head: That method's weights outside the encoder.
        module: The backbone, if the user gave it as an object.
    """

    name: str
    spec: EncoderSpec
    weights: Weights
    pretraining: Pretraining
    split: SplitRecord
    origin: str
    method: Mapping[str, Any]
    head: Weights
    module: nn.Module | None

    @classmethod
    def of_run(
        cls, state: RunState, path: Path, finished: bool, module: nn.Module | None
    ) -> ModelSource:
        """Return the source that a stored run is."""
        history, origin = state.history(finished), f"{state.run_id}/{state.step}"
        origin += f"/{state.kept_share:.2f}" * (state.kept_share != 1)
        method, head = history.config.method, history.head or {}
        if state.regularizer_head is not None:
            method, head = cast(FinetuneConfig, state.config).method, state.regularizer_head
        trained = state.encoder, state.encoder_weights, history, state.split
        return cls(str(path), *trained, origin, method, head, module)

    @classmethod
    def of_encoder(
        cls,
        encoder: Encoder,
        config: PretrainConfig,
        pretrained: bool,
        module: nn.Module | None = None,
    ) -> ModelSource:
        """Return the source of an encoder that no run has trained, which `config` describes."""
        name, size = str(config.encoder), encoder.image_size
        config = replace(
            config,
            image_size=size,
            views=config.views.for_size(size),
            freeze_batchnorm=config.starts_published,
        )
        spec = EncoderSpec.of(encoder, name, config.stem, config.encoder_args)
        stage = Stage(0, 0, finished=True, warm=pretrained, has_baseline=False)
        history = Pretraining(config, stage, None).completed()
        unsplit = spec, spec.untrained, history, SplitRecord.empty()
        return cls(name, *unsplit, f"{weights_digest(encoder)}/0", config.method, {}, module)

    @property
    def ancestry(self) -> Ancestry:
        """What a run that starts from this source keeps of it."""
        return Ancestry(self.split, self.pretraining.unknown_history, self.origin)

    def inheriting(self, ancestry: Ancestry) -> ModelSource:
        """Return this source with the split and any unknown history of `ancestry`."""
        unknown = self.pretraining.unknown_history or ancestry.unknown_history
        history = replace(self.pretraining, unknown_history=unknown)
        return replace(self, split=ancestry.split, pretraining=history)

    @keeping_global_state()
    def untrained(self) -> Encoder:
        """Return the encoder with the weights that its run began with, ready to train."""
        spec = self.spec
        encoder = self._build(spec.image_size, spec.stem, spec.args)
        self._load(encoder, spec.untrained, PASS_THE_MODULE)
        # Weights also fit a module that was built with, say, another activation.
        require(
            (encoder.test_output() - spec.test_output).norm() <= 1e-3 * spec.test_output.norm(),
            f"{spec.name.removeprefix(OBJECT)} does not compute what it did when {self.name} "
            f"was trained.\n{PASS_THE_MODULE}",
        )
        return encoder

    def encoders(self) -> Encoders:
        """Return the trained and the untrained encoder, in eval mode."""
        trained = copy.deepcopy(untrained := self.untrained())
        self._load(trained, self.weights, PASS_THE_MODULE)
        trained.split = untrained.split = self.split
        return Encoders(trained.eval(), untrained.eval())

    def continued(
        self, size: int | None, stem: Stem | None, args: Mapping[str, Any]
    ) -> tuple[Encoder, EncoderSpec]:
        """Return the trained encoder, ready to train on with these settings, and its new spec."""
        self.untrained()  # which checks that the class is still the same
        stem, args = stem or self.spec.stem, {**self.spec.args, **args}
        if NEW_HEAD in args and self.method["name"] == "masked" and self.pretraining.stage.step:
            del args[NEW_HEAD]  # the run has trained it
        encoder = self._build(size or self.spec.image_size, stem, args)
        self._load(encoder, self.weights, "Keep its image_size, stem and encoder_args.")
        return encoder, EncoderSpec.of(encoder, self.spec.name, stem, args)

    def load_head(self, method: Method) -> bool:
        """Give `method` the weights outside the encoder if they fit it, and return whether so."""
        weights = {**self.head, **method.encoder.state_dict(prefix="encoder.")}
        ours, wanted = (
            {name: getattr(value, "shape", None) for name, value in each.items()}
            for each in (weights, method.state_dict())
        )
        if ours == wanted:
            method.load_state_dict(weights)
        return ours == wanted

    def restore_method(self, encoder: Encoder) -> tuple[Method, PretrainConfig]:
        """Return the pretraining's method around `encoder`, in eval mode, and its config."""
        head = self.pretraining.head
        config = parse_settings(PretrainConfig, plain(self.pretraining.config))
        headless = {"name": usual_method(encoder), "output_dim": None}
        settings: Mapping[str, Any] = headless if head is None else config.method
        method = build_method(settings, encoder, config.optimizer)
        weights = {**(head or {}), **encoder.state_dict(prefix="encoder.")}
        self._load(method, weights, "Restore the class as it was in training.", settings["name"])
        return method.eval(), config

    def _build(self, size: int, stem: Stem | None, args: Mapping[str, Any]) -> Encoder:
        if self.module is not None:
            return Encoder(copy.deepcopy(self.module), size).train()
        name = self.spec.name.removeprefix(OBJECT)
        try:  # published weights have no stem setting, and the standard stem at any size
            return build_encoder(name, size, stem or "standard", args)
        except UserError as error:
            cause = f"{name} does not rebuild it" if name != self.spec.name else error
            raise UserError(
                f"Cannot load the encoder of {self.name}: {cause}\n{PASS_THE_MODULE}"
            ) from error

    def _load(
        self, module: nn.Module, weights: Weights, advice: str, what: str = "the encoder"
    ) -> None:
        try:
            module.load_state_dict(weights)
        except RuntimeError as error:
            first = str(error).splitlines()[1].strip()[:200]
            raise UserError(
                f"The weights of {self.name} do not fit {what}: {first}\n{advice}"
            ) from error
