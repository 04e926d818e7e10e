"""What `crl pretrain` and `crl inspect` start from: the settings, any stored run, and the data."""

import os
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from crl_lightning.commands.reading import reading_rules, refuse_idle_range
from crl_lightning.config.given import Given
from crl_lightning.config.resolve import Stored, requested_config
from crl_lightning.config.schema import PretrainConfig
from crl_lightning.config.settings import merge, read_settings
from crl_lightning.data import Corpus, load_corpus
from crl_lightning.data.indexing.data_index import DataIndex, Rules, open_indexes
from crl_lightning.data.sources import Source
from crl_lightning.data.splitting.corpus import is_same_source
from crl_lightning.errors import require
from crl_lightning.imports import OBJECT
from crl_lightning.methods import method_class
from crl_lightning.runs.folder import with_unsaved_settings
from crl_lightning.runs.identity import refuse_other_settings, storable
from crl_lightning.runs.named import check_named
from crl_lightning.runs.recovery import is_finished, run_to_resume
from crl_lightning.runs.run import Run
from crl_lightning.runs.source import PASS_THE_MODULE
from crl_lightning.runs.state import Ancestry
from crl_lightning.runs.teacher import TeacherSource, teacher_of

_NO_DATA = "There are no images to pretrain on. Give --data."


@dataclass(frozen=True)
class PretrainStart:
    """The request for a pretraining, checked as far as it can be before the data is read.

    `earlier` is this run as it was last saved. Without one, `parent` is the run of `--init_from`.
    """

    given: Given[PretrainConfig]
    stored: Stored | None
    config: PretrainConfig
    earlier: Run | None
    parent: Run | None

    @classmethod
    def read(cls, config: Any, flags: dict[str, Any], resuming: bool = False) -> PretrainStart:
        """Check a recipe, file or config object, with the keywords that override it."""
        given = Given.read(PretrainConfig, config, flags)
        earlier = run_to_resume(given) if resuming else None
        parent = stored = None
        if (path := given.value("init_from")) is not None:
            require(path and isinstance(path, str), "Give --init_from a run or a checkpoint.")
            parent = Run(path)
            path = _first_path(parent, earlier) if earlier else os.fspath(parent)
            given = replace(given, settings=given.settings | {"init_from": path})
        if earlier is not None:
            parent, stored = None, Stored(earlier.state.config, resumes=True)
        elif parent is not None:
            history, spec = parent.state.history(), parent.state.encoder
            before = replace(history.config, image_size=spec.image_size, stem=spec.stem)
            stored = Stored(before, False, history.default_optimizer)
        else:
            unnamed = resuming and given.value("data") is None
            given = _for_a_new_run(with_unsaved_settings(given) if unnamed else given, config)
        asked = requested_config(given, stored)
        require(asked.data, _NO_DATA)
        if asked.init_from and stored is not None:
            require(
                asked.weights == stored.config.weights and not (asked.mean or asked.weights_prefix),
                "--init_from brings its own weights. Leave out --weights, --mean and --std.",
            )
        # Neither a contradiction nor a misspelt name should wait for a long scan.
        if earlier is not None:
            refuse_other_settings(earlier.path, earlier.state.config, storable(asked))
        elif asked.encoder and parent is None:
            check_named(asked)
        return cls(given, stored, asked, earlier, parent)

    @property
    def sources(self) -> list[Source | DataIndex]:
        """The data and then, if it is another, the labelled source. The last has the splits."""
        given, config = self.given, self.config
        if is_same_source(data := given.source(config), given.source(config, "labeled")):
            return [given.source_with_splits(config)]
        return [data, given.source_with_splits(config, "labeled")]

    @cached_property
    def teacher(self) -> TeacherSource | None:
        """The teacher that the method learns from, if it takes one."""
        return teacher_of(self.config.method)

    @cached_property
    def ancestry(self) -> Ancestry | None:
        """What the run keeps of the one that it started from, and of its teacher."""
        if self.earlier is not None:
            return self.earlier.state.ancestry
        own = self.parent.source().ancestry if self.parent else None
        if self.teacher is None:
            return own
        rules = reading_rules(self.config, own.split if own else None)
        return self.teacher.bequeath(own, partial(open_indexes, self.sources, rules))

    @property
    def rebuilds_encoder(self) -> bool:
        """Whether a resume was given its first weights again, which must then be the same ones."""
        if self.config.init_from:
            return False
        if self.config.weights is None:
            return self.given.module is not None
        return os.path.isfile(self.given.value("weights") or "")

    @property
    def rules(self) -> Rules:
        """How the sources are read."""
        inherited = self.ancestry.split if self.ancestry else None
        return reading_rules(self.config, inherited, self.earlier)

    @property
    def finished_without_data(self) -> bool:
        """Whether the run has finished, and its data or teacher is gone, so cannot be compared."""
        if self.earlier is None or not is_finished(self.earlier) or self.given.module is not None:
            return False
        own, named = self.earlier.state.history().config, {"data", "labeled"}
        paths = {getattr(self.config, n) for n in named - self.given.datasets.keys()} - {None}
        teacher = self.config.method.get("teacher") or ""
        paths |= {teacher} if os.path.isabs(teacher) else set()
        stored = {own.data, own.labeled, own.method.get("teacher")}
        return not all(map(os.path.exists, paths)) and paths <= stored

    def load_corpus(self, data_indexes: list[DataIndex] | None = None) -> Corpus:
        """Read and split the data. `data_indexes` are the `sources`, if those have been read."""
        config, sources = self.config, data_indexes or self.sources
        before = [self.parent, self.teacher.run if self.teacher and not self.earlier else None]
        resumed = self.earlier.state.split if self.earlier else None
        if resumed and np.array_equal(resumed.pictures, resumed.hashes):
            # It compared no pixels, as in checkpoint format 1, and must go on so.
            sources = [each.by_bytes() for each in open_indexes(sources, self.rules)]
        corpus = load_corpus(
            sources[0],
            None if config.labeled is None else sources[-1],
            use_groups=method_class(config.method["name"]).datamodule_class.uses_groups,
            split_seed=config.split_seed,
            inherited=self.ancestry.split if self.ancestry else None,
            resumed=resumed,
            earlier_data=[each for run in before if run for each in run.unsearched_data()],
            rules=self.rules,
        )
        refuse_idle_range(config, corpus.data, corpus.labeled)
        require(
            corpus.has_labels or not (config.val or config.test),
            "--val and --test need labelled training data too. Give --labeled.",
        )
        return corpus


def _first_path(parent: Run, child: Run) -> str | None:
    """Return the path that `child` knew `parent` by, if it started from that run elsewhere."""
    ancestry, first = child.state.ancestry, child.state.history().config.init_from
    moved = os.fspath(parent) != first and parent.checkpoint_path.exists()
    same = ancestry and moved and parent.source().origin == ancestry.origin
    return first if same else os.fspath(parent)


def _for_a_new_run(given: Given[PretrainConfig], config: Any) -> Given[PretrainConfig]:
    """Return the settings of a new run. With no data and no config, it runs on the digits."""
    require(
        given.module is not None or not str(given.value("encoder")).startswith(OBJECT),
        f"This run's encoder was a Python object. {PASS_THE_MODULE}",
    )
    if given.value("data") is not None:
        return given
    require(config is None and given.value("labeled") is None, _NO_DATA)
    digits = read_settings("digits")
    return replace(given, settings=merge(digits, given.settings, {"data": digits["data"]}))
