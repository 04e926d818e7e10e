"""All that a checkpoint says of its run, as typed records."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from crl_lightning.config.schema import FinetuneConfig, PretrainConfig, RunConfig
from crl_lightning.data import Corpus
from crl_lightning.data.splitting.record import SplitRecord
from crl_lightning.evaluation.linear import LinearHead
from crl_lightning.networks.backbones import is_class_path
from crl_lightning.networks.spec import EncoderSpec, Weights

USERS_METHOD = "the method that you supplied"
_ENCODER = "encoder."


class Stage(NamedTuple):
    """How far a training has come."""

    step: int
    warmup_steps: int
    finished: bool
    warm: bool = False  # whether it started from pretrained weights
    has_baseline: bool = True  # whether its first weights are known


@dataclass(frozen=True)
class Pretraining:
    """The training behind an encoder.

    Attributes:
        head: The method's weights outside the encoder, if any were trained with it.
        unknown_history: The part, in words, that may have seen any data, if there is one.
        default_optimizer: Whether a default recipe chose the optimiser.
    """

    config: PretrainConfig
    stage: Stage
    head: Weights | None
    unknown_history: str | None = None
    default_optimizer: bool = False

    def completed(self) -> Pretraining:
        """Return the record with what its config implies of its start and its history."""
        config, pretrained = self.config, self.config.starts_published
        parts = {
            "the file of weights": config.weights is not None,
            "the pretrained start": pretrained,
            "the encoder that you supplied": is_class_path(str(config.encoder)),
            USERS_METHOD: "." in config.method["name"],
        }
        unknown = self.unknown_history or next((part for part in parts if parts[part]), None)
        stage = self.stage._replace(warm=self.stage.warm or pretrained or bool(config.init_from))
        return replace(self, stage=stage, unknown_history=unknown)


@dataclass(frozen=True)
class Ancestry:
    """What a run keeps of the one that it started from, so that it resumes without that one."""

    split: SplitRecord
    unknown_history: str | None
    origin: str  # that run's id and step


@dataclass(frozen=True)
class RunState:
    """A run at one step.

    Attributes:
        fingerprint: A hash of the inputs.
        pretraining: In a probe or a fine-tuning, the training that it started from.
        literal_layouts: Whether it reads folders and tables as checkpoint format 5 did.
        weights: The state dict of the whole LightningModule.
        kept_share: How far the encoder's weights lie from the start towards those at `step`.
    """

    config: RunConfig
    encoder: EncoderSpec
    split: SplitRecord
    classes: list[str]
    fingerprint: str
    ancestry: Ancestry | None = None
    pretraining: Pretraining | None = None
    default_optimizer: bool = False
    literal_layouts: bool = False
    run_id: str = ""
    step: int = 0
    warmup_steps: int = 0
    weights: Weights = field(default_factory=dict)
    classifier: LinearHead | None = None
    kept_share: float = 1.0

    @classmethod
    def new(
        cls, config: RunConfig, encoder: EncoderSpec, corpus: Corpus, other_inputs: str = ""
    ) -> RunState:
        """Return the state before the first step. `other_inputs` adds to the fingerprint."""
        split = corpus.record(pretrained=config.command != "probe")
        classes = corpus.labeled.classes if corpus.has_labels else []
        return cls(config, encoder, split, classes, corpus.fingerprint() + other_inputs)

    @property
    def encoder_weights(self) -> Weights:
        """The state dict of the trained encoder."""
        return _under(_ENCODER, self.weights)

    @property
    def regularizer_head(self) -> Weights | None:
        """The weights outside the encoder of a fine-tuning's method, if it has a method."""
        config = self.config
        if not isinstance(config, FinetuneConfig) or not (config.unlabeled and config.method):
            return None
        prefix = "method.method." if config.teacher else "method."  # within `SoftLabels`
        return without_encoder(_under(prefix, self.weights))

    def history(self, finished: bool = False) -> Pretraining:
        """Return the training behind this run's encoder, with this run's own steps."""
        stage, before = Stage(self.step, self.warmup_steps, finished), self.pretraining
        if isinstance(self.config, PretrainConfig):
            unknown = self.ancestry.unknown_history if self.ancestry else None
            head = without_encoder(self.weights)
            if not self.kept_share:  # its encoder is the start, so there is nothing to compare
                stage = Stage(0, 0, finished, has_baseline=False)
            return Pretraining(
                self.config, stage, head, unknown, self.default_optimizer
            ).completed()
        assert before is not None
        if self.config.command == "probe":
            return before
        warm = bool(before.stage.step or before.stage.warm)
        return replace(before, stage=stage._replace(warm=warm), head=None)


def _under(prefix: str, weights: Weights) -> Weights:
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}


def without_encoder(weights: Weights) -> Weights:
    """Return the part of a module's state dict that is outside its encoder."""
    return {name: value for name, value in weights.items() if not name.startswith(_ENCODER)}
