"""Finding a teacher by its name, and what its student inherits from it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from crl_lightning.config.schema import MAX_IMAGE_SIZE, FinetuneConfig, SupervisedConfig
from crl_lightning.data import Corpus
from crl_lightning.data.indexing.data_index import DataIndex
from crl_lightning.data.indexing.embeddings import read_embeddings
from crl_lightning.data.sources.listing import Declared
from crl_lightning.data.splitting.record import Role, SplitRecord
from crl_lightning.data.text.documents import Documents
from crl_lightning.errors import abridge, require
from crl_lightning.evaluation.teachers import EncoderTeacher, FileTeacher, Teacher
from crl_lightning.global_state import keeping_global_state
from crl_lightning.methods import Method, method_class
from crl_lightning.methods.student import Student
from crl_lightning.networks.backbones import is_class_path, is_pretrained, library_model
from crl_lightning.runs.named import named_source
from crl_lightning.runs.run import Run
from crl_lightning.runs.state import Ancestry

_UNKNOWN = "the teacher"


@dataclass(frozen=True)
class TeacherSource:
    """A teacher as the user named it with `flag`: a run, an `.npz` file or a pretrained encoder."""

    name: str
    flag: str

    def __post_init__(self) -> None:
        """Refuse a wrong name now, since it should not wait for a long scan."""
        name = self.name
        if self.run is None and self._file is None:
            is_path = ":" not in name and (os.sep in name or name.endswith(".ckpt"))
            require(not is_path, f"The teacher, {name}, does not exist. Correct {self.flag}.")
            require(
                is_pretrained(name) or is_class_path(name),
                f"{name} is neither a run nor an encoder with weights. Give {self.flag} a run's "
                "folder, an .npz file, or a name such as timm:vit_small_patch14_dinov2.lvd142m.",
            )
            library_model(name)

    @cached_property
    def run(self) -> Run | None:
        """The teacher's run, if it is one."""
        return Run(self.name) if os.path.exists(self.name) and self._file is None else None

    @cached_property
    def _file(self) -> FileTeacher | None:
        if not self.name.lower().endswith(".npz"):
            return None
        require(os.path.isfile(self.name), f"The teacher, {self.name}, does not exist.")
        return FileTeacher(self.name, read_embeddings(Path(self.name)))

    def bequeath(
        self, ancestry: Ancestry | None, read_data: Callable[[], Sequence[DataIndex]]
    ) -> Ancestry:
        """Return the student's `ancestry` with the teacher's split, mark and unknown history."""
        split, unknown = SplitRecord.empty(), _UNKNOWN
        if self.run is not None:
            split = self.run.state.split
            unknown = _UNKNOWN if self.run.state.history().unknown_history else ""
        elif self._file is not None:
            split = _declared_split(self._file, read_data)
        own = ancestry or Ancestry(SplitRecord.empty(), None, "")
        unknown_history = own.unknown_history or unknown or None
        return replace(own, split=own.split.shared_with(split), unknown_history=unknown_history)

    @keeping_global_state()
    def open(self, corpus: Corpus, size: int | None, accelerator: str) -> Teacher:
        """Return the teacher for this data, at the image `size` if one is given."""
        inputs, is_text = corpus.data.inputs, isinstance(corpus.data.inputs, Documents)
        require(
            size is None or not (is_text or self._file),
            f"{self.flag}_size is for a teacher that encodes images. Leave it out.",
        )
        require(
            size is None or 4 <= size <= MAX_IMAGE_SIZE,
            f"{self.flag}_size is {size}; use 4 to {MAX_IMAGE_SIZE}.",
        )
        if self._file is not None:
            return self._file
        if self.run is None:
            size = inputs.usual_size(self.name, accelerator, size)
            config = SupervisedConfig(encoder=self.name, image_size=size)
            source = named_source(config, None, size, corpus.training_texts)
        else:
            source = self.run.source()
        encoder, _ = source.continued(size, None, {})
        kinds = ("images", "text")
        require(
            (encoder.image_size is None) == is_text,
            f"The teacher encodes {kinds[not is_text]}, and the data is {kinds[is_text]}.",
        )
        if self.run is None:
            return EncoderTeacher(encoder, self.name, self.name)
        return EncoderTeacher(encoder, self.name, source.origin, self.run.state.classifier)


def teacher_of(method: Mapping[str, Any]) -> TeacherSource | None:
    """Return the teacher that the `method` section of a config names, if the method takes one."""
    if not issubclass(method_class(method["name"]), Student):
        return None
    require(method.get("teacher"), f"--method {method['name']} needs a --method.teacher.")
    return TeacherSource(method["teacher"], "--method.teacher")


def teachers_in(config: SupervisedConfig) -> list[TeacherSource]:
    """Return the teachers that a fine-tuning names: of its classifier, and of its method."""
    if not isinstance(config, FinetuneConfig):
        return []
    names = {"--teacher": config.teacher, "--method.teacher": config.method.get("teacher")}
    return [TeacherSource(str(name), flag) for flag, name in names.items() if name]


def classifying_teacher(name: str, corpus: Corpus, accelerator: str) -> Teacher:
    """Return the run that `--teacher` names. It must classify into the labelled data's classes."""
    source = TeacherSource(name, "--teacher")
    theirs, ours = source.run.state.classes if source.run else [], corpus.labeled.classes
    require(
        source.run and source.run.state.classifier,
        f"{name} has no classifier. Fit one with crl probe or crl finetune, and give its --out.",
    )
    require(
        theirs == ours,
        f"The teacher and the data differ in the classes {abridge(sorted({*theirs} ^ {*ours}))}. "
        "Fit the teacher on the same classes.",
    )
    return source.open(corpus, None, accelerator)


def give_teacher(
    method: Method,
    settings: Mapping[str, Any],
    source: TeacherSource,
    corpus: Corpus,
    accelerator: str,
) -> tuple[Teacher, dict[str, Any]]:
    """Have `method` learn from `source`. Return the teacher, and the settings with its size."""
    teacher = source.open(corpus, settings.get("teacher_size"), accelerator)
    cast(Student, method).learn_from(teacher)
    size = teacher.encoder.image_size if isinstance(teacher, EncoderTeacher) else None
    return teacher, {**settings, "teacher_size": size}


def _declared_split(
    teacher: FileTeacher, read_data: Callable[[], Sequence[DataIndex]]
) -> SplitRecord:
    """Return the split that a file of embeddings declares, for the inputs that it matches."""
    declared, record = teacher.file.data_index.splits, SplitRecord.empty()
    roles = np.select(
        [declared == Declared.TEST, declared == Declared.VAL], [Role.TEST, Role.VALIDATION]
    )
    for data_index in read_data() if roles.any() else ():
        places = teacher.places(data_index)
        own = SplitRecord.of_roles(data_index.hashes[places >= 0], roles[places[places >= 0]])
        record = record.shared_with(replace(own, levels=data_index.levels))
    return replace(record, used_labels=teacher.file.used_labels)
