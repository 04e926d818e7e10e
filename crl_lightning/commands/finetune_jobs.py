"""The module and the data of a fine-tuning, on labels alone or with unlabelled images too."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from crl_lightning.commands.reading import reading_rules
from crl_lightning.commands.supervised_start import Inputs, SupervisedStart, build_datamodule
from crl_lightning.config.hardware import Hardware
from crl_lightning.config.parsing import parse_settings
from crl_lightning.config.resolve import resolve_supervised, resolve_teaching, resolve_views
from crl_lightning.config.schema import FinetuneConfig, PretrainConfig
from crl_lightning.data import Corpus, RegularizedDataModule, SupervisedDataModule, load_corpus
from crl_lightning.data.indexing.data_index import open_index
from crl_lightning.data.splitting.corpus import is_same_source
from crl_lightning.errors import require
from crl_lightning.methods import FineTune, Regularized, build_method, method_class
from crl_lightning.methods.soft_labels import SoftLabels
from crl_lightning.networks import Encoder
from crl_lightning.networks.spec import EncoderSpec
from crl_lightning.randomness import seed_torch
from crl_lightning.runs.state import USERS_METHOD, RunState
from crl_lightning.runs.teacher import classifying_teacher, give_teacher, teacher_of

_EPOCHS = 30


class Job(NamedTuple):
    """What is to be trained, and the lines to print about it."""

    config: FinetuneConfig
    module: FineTune
    data: SupervisedDataModule
    corpus: Corpus
    state: RunState
    facts: dict[str, str]


def supervised_job(
    start: SupervisedStart[FinetuneConfig],
    inputs: Inputs[FinetuneConfig],
    encoder: Encoder,
    spec: EncoderSpec,
    hardware: Hardware,
) -> Job:
    """Return the job that trains on the labels alone."""
    corpus, fraction = inputs.corpus, inputs.config.label_fraction
    config = resolve_supervised(inputs.config, corpus, hardware, _EPOCHS, fraction)
    build = partial(SupervisedDataModule, corpus, label_fraction=fraction)
    data = build_datamodule(build, config, encoder, hardware)
    decay = cast(float, config.layer_decay)
    module = FineTune(encoder, len(data.classes), config.optimizer, decay, config.label_smoothing)
    return Job(config, module, data, corpus, inputs.first_state(config, spec, data.corpus), {})


def regularized_job(
    start: SupervisedStart[FinetuneConfig],
    inputs: Inputs[FinetuneConfig],
    encoder: Encoder,
    spec: EncoderSpec,
    hardware: Hardware,
) -> Job:
    """Return the job that also has a method's loss, a teacher's or both on unlabelled data."""
    config, source, labeled, earlier = inputs.config, inputs.source, inputs.corpus, start.earlier
    same = config.method.get("name", source.method["name"]) == source.method["name"]
    if config.method or not config.teacher:
        asked = {**(source.method if same else {}), **config.method}
        config = replace(config, method=parse_settings(PretrainConfig, {"method": asked}).method)
    name = config.method.get("name", "")
    kind = method_class(name) if name else SoftLabels
    if earlier is None:
        views = resolve_views(start.given, source.pretraining.config, encoder, kind.default_views)
        config = replace(config, unlabeled_views=views)

    data_index, unlabeled = labeled.labeled, start.given.source(config, "unlabeled")
    if not is_same_source(unlabeled, data_index):
        data_index = open_index(unlabeled, rules=reading_rules(config, labeled.split, earlier))
    corpus = load_corpus(
        data_index,
        labeled.labeled,
        use_groups=kind.datamodule_class.uses_groups,
        split_seed=config.split_seed,
        inherited=labeled.split,
        resumed=earlier.state.split if earlier else None,
    )
    require(
        corpus.groups is None or corpus.groups.names,
        f"{name} draws pairs from groups, and {data_index.name} has none. Use class folders or a "
        "group column, or another --method.",
    )
    seed_torch(config.seed)
    method, losses, origins = None, [], ""
    if name:
        method = build_method(config.method, encoder, config.optimizer)
        if of_method := teacher_of(config.method):
            teacher, options = give_teacher(
                method, config.method, of_method, corpus, hardware.accelerator
            )
            config, origins = replace(config, method=options), teacher.origin
        new_head = earlier is None and not (same and source.load_head(method))
        losses += [name + " with a new head" * new_head]
    if config.teacher or method is None:
        teacher = classifying_teacher(str(config.teacher), corpus, hardware.accelerator)
        (method := SoftLabels(encoder, method)).learn_from(teacher)
        config = resolve_teaching(config, len(corpus.pretrain_rows), hardware)
        losses, origins = ["the teacher's predictions", *losses], origins + teacher.origin
    config = resolve_supervised(config, corpus, hardware, _EPOCHS, config.label_fraction)
    build = partial(
        RegularizedDataModule,
        corpus,
        method.datamodule,
        unlabeled_batch_size=config.regularization.batch_size,
        unlabeled_views=config.unlabeled_views,
        label_fraction=config.label_fraction,
    )
    data = build_datamodule(build, config, encoder, hardware)
    rule = replace(config.regularization, batch_size=data.unlabeled.batch_size)
    config, decay = replace(config, regularization=rule), cast(float, config.layer_decay)
    classes = len(data.classes)
    module = Regularized(method, classes, config.optimizer, rule, decay, config.label_smoothing)

    state = inputs.first_state(config, spec, data.corpus, corpus.fingerprint() + origins)
    if "." in name and not source.pretraining.unknown_history:
        state = replace(
            state, pretraining=replace(source.pretraining, unknown_history=USERS_METHOD)
        )
    weight = f"at a weight of {rule.weight:g}"
    if rule.threshold is not None:
        weight = f"kept under {rule.threshold:g}, from a weight of {rule.weight:g}"
    amount = data.unlabeled.describe()["amount"]
    facts = {
        "unlabelled": f"{amount} in {config.unlabeled}, {rule.batch_size} a step",
        "their loss": f"{' and '.join(losses)}, {weight}; {config.unlabeled_views.describe()}",
    }
    return Job(config, module, data, corpus, state, facts)
