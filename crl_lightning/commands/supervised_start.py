"""What `crl probe` and `crl finetune` start from: the settings, the encoder and the labels."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from crl_lightning.commands.reading import (
    named_run,
    reading_rules,
    refuse_idle_range,
    require_one_source,
    scored_like,
)
from crl_lightning.config.given import Given
from crl_lightning.config.hardware import Hardware
from crl_lightning.config.resolve import Stored, requested_config
from crl_lightning.config.schema import FinetuneConfig, ProbeConfig
from crl_lightning.data import Corpus, load_corpus
from crl_lightning.data.indexing.data_index import open_index
from crl_lightning.data.splitting.record import Role
from crl_lightning.errors import require
from crl_lightning.files import plain
from crl_lightning.imports import OBJECT
from crl_lightning.networks import Encoder
from crl_lightning.networks.spec import EncoderSpec
from crl_lightning.runs.folder import choose_folder, with_unsaved_settings
from crl_lightning.runs.identity import takes_steps
from crl_lightning.runs.named import named_source, reinitialized
from crl_lightning.runs.recovery import run_to_resume
from crl_lightning.runs.run import Run
from crl_lightning.runs.source import PASS_THE_MODULE, ModelSource
from crl_lightning.runs.state import RunState
from crl_lightning.runs.teacher import teachers_in


@dataclass(frozen=True)
class SupervisedStart[C: (ProbeConfig, FinetuneConfig)]:
    """The request for a classifier. `earlier` is this run as it was last saved, if it trains."""

    given: Given[C]
    config: C
    earlier: Run | None

    @classmethod
    def read(cls, given: Given[C]) -> SupervisedStart[C]:
        """Check what the user gave, over the settings of any run that is in the folder."""
        earlier = run_to_resume(given)
        if earlier is None and not given.settings.keys() & {"run", "encoder", "embeddings"}:
            given = with_unsaved_settings(given)
        if earlier is not None and not takes_steps(plain(earlier.state.config)):
            earlier = None
        stored = Stored(earlier.state.config, resumes=True) if earlier else None
        config = requested_config(given, stored)
        config.check_parts()
        return cls(given, replace(config, out=choose_folder(config.out, config.command)), earlier)

    def open(self, hardware: Hardware) -> Inputs[C]:
        """Find the encoder, and read and split the data."""
        given, config, earlier = self.given, self.config, self.earlier
        require_one_source(config)
        require(
            given.module is not None or not str(config.encoder).startswith(OBJECT) or earlier,
            f"This run's encoder was a Python object. {PASS_THE_MODULE}",
        )
        # A resumed run needs no other. Its start is opened only if it is named again, to compare.
        path = given.value("run") or given.value("weights")
        as_object = bool(config.encoder) and given.module is not None
        named_again = Run(path).checkpoint_path.exists() if path else as_object
        opens, parent, source = earlier is None or named_again, None, None
        if opens and (parent := named_run(config)):
            config = scored_like(config, parent)
            source = parent.source(given.module)
            source.encoders()  # its mistakes should not wait for a long scan
        require(config.data is not None, "There are no labelled images. Give --data.")

        ancestry = earlier.state.ancestry if earlier else source.ancestry if source else None
        teachers = teachers_in(config) if earlier is None else []
        for teacher in teachers:
            ancestry = teacher.bequeath(
                ancestry,
                lambda: [open_index(given.source_with_splits(config), rules=reading_rules(config))],
            )
        inherited, trained_before = ancestry.split if ancestry else None, earlier or parent
        rules = reading_rules(config, inherited, earlier)
        data_index = open_index(given.source_with_splits(config), rules=rules)
        if not getattr(config, "unlabeled", None):
            refuse_idle_range(config, data_index)
        corpus = load_corpus(
            data_index,
            data_index,
            split_seed=config.split_seed,
            inherited=inherited,
            resumed=earlier.state.split if earlier else None,
            earlier_data=trained_before.unsearched_data(data_index.name) if trained_before else (),
        )
        if opens and config.encoder:
            source = self._named_source(corpus, hardware)
            config = replace(config, image_size=source.spec.image_size, stem=source.spec.stem)
        if source and getattr(config, "reinitialize", False):
            source = reinitialized(source, config)
        if source and ancestry and teachers:
            source = source.inheriting(ancestry)
        origin = source or ancestry
        assert origin is not None
        source = earlier.source(given.module) if earlier else source
        assert source is not None
        return Inputs(config, corpus, source, origin.origin)

    def _named_source(self, corpus: Corpus, hardware: Hardware) -> ModelSource:
        config, inputs, rows = self.config, corpus.labeled.inputs, corpus.pretrain_rows
        size = inputs.usual_size(str(config.encoder), hardware.accelerator, config.image_size)
        if takes_steps(plain(config)):  # a solved probe is refitted on its validation rows anyway
            rows = np.intersect1d(rows, corpus.rows(Role.TRAIN))
        texts = replace(corpus, pretrain_rows=rows).training_texts
        resumed = self.earlier.state.encoder if self.earlier else None
        return named_source(config, self.given.module, size, texts, resumed)


@dataclass(frozen=True)
class Inputs[C: (ProbeConfig, FinetuneConfig)]:
    """A classifier's config with its sources named, its labels and its encoder.

    On a resume, `source` is the run itself. `origin` always identifies the weights it began with.
    """

    config: C
    corpus: Corpus
    source: ModelSource
    origin: str

    def first_state(self, config: C, spec: EncoderSpec, corpus: Corpus, more: str = "") -> RunState:
        """Return the run's state before its first step. `more` adds to the fingerprint."""
        state = RunState.new(config, spec, corpus, f"/{self.origin}{more}")
        return replace(state, ancestry=self.source.ancestry, pretraining=self.source.pretraining)


def build_datamodule[D](
    build: Callable[..., D],
    config: ProbeConfig | FinetuneConfig,
    encoder: Encoder,
    hardware: Hardware,
) -> D:
    """Call `build` with the keywords of a `SupervisedDataModule` that a resolved config gives."""
    encoder.check_view_size(config.views.size)
    return build(
        form=encoder.form,
        views=config.views,
        batch_size=config.batch_size,
        seed=config.seed,
        workers=config.trainer.workers,
        preload=config.trainer.cache,
        ranks=hardware.ranks,
        accelerator=hardware.accelerator,
    )
