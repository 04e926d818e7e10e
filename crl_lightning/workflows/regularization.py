"""The method and the unlabelled images of a fine-tuning."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

from crl_lightning.data import Corpus, RegularizedDataModule, load_corpus
from crl_lightning.data.corpus import is_same_source
from crl_lightning.errors import require
from crl_lightning.methods import Method
from crl_lightning.networks import Encoder
from crl_lightning.randomness import seed_torch
from crl_lightning.workflows.config import FinetuneConfig, PretrainConfig
from crl_lightning.workflows.settings import build_method, parse_settings, take_head
from crl_lightning.workflows.starting import Start


class Regularizer(NamedTuple):
    """`corpus` has the labelled split, and the unlabelled images that keep clear of it."""

    method: Method
    corpus: Corpus
    datamodule: Callable[..., RegularizedDataModule]
    new_head: bool

    @classmethod
    def of(cls, start: Start[FinetuneConfig], encoder: Encoder, labeled: Corpus) -> Regularizer:
        """That of `start`, whose config then names it in full."""
        config, before = start.config, start.base.method[0]
        same = config.method.get("name", before["name"]) == before["name"]
        asked = (before if same else {}) | config.method
        config.method = parse_settings(PretrainConfig, {"method": asked}).method
        seed_torch(config.seed)
        method = build_method(config, encoder)
        new_head = start.earlier is None and not (same and take_head(method, start.base))
        views = start.views("unlabeled_views", encoder.image_size, {}, method.default_views)

        source = start.objects.get("unlabeled", cast(str, config.unlabeled))
        catalog = labeled.labeled
        if not is_same_source(source, catalog):
            catalog = start.catalog_of(source, labeled.split)
        config.unlabeled = catalog.name
        corpus = load_corpus(
            catalog,
            labeled.labeled,
            use_groups=method.datamodule_class.uses_groups,
            split_seed=config.split_seed,
            inherited=labeled.split,
            resumed=start.earlier.split if start.earlier else None,
        )
        require(
            corpus.groups is None or corpus.groups.names,
            f"{config.method['name']} draws pairs from groups, and {catalog.name} has none. Use "
            "class folders or a group column, or another --method.",
        )
        build = partial(
            RegularizedDataModule,
            datamodule=method.datamodule,
            unlabeled_batch_size=config.regularization.batch_size,
            unlabeled_views=views,
        )
        return cls(method, corpus, build, new_head)

    def stored(self, stored: dict[str, Any], config: FinetuneConfig) -> dict[str, Any]:
        """The checkpoint's entries, which the unlabelled images and a user's method change."""
        pretraining = stored["pretraining"]
        if "." in config.method["name"] and not (pretraining.get("ancestry") or {}).get("outside"):
            pretraining = pretraining | {"ancestry": {"outside": "the method that you supplied"}}
        fingerprint = stored["fingerprint"] + self.corpus.fingerprint()
        return stored | {"pretraining": pretraining, "fingerprint": fingerprint}


def describe(config: FinetuneConfig, data: RegularizedDataModule, new_head: bool) -> dict[str, str]:
    """What to print at the start."""
    unlabeled, rule = data.unlabeled, config.regularization
    form = f"at a weight of {rule.weight:g}"
    if rule.threshold is not None:
        form = f"kept under {rule.threshold:g}, from a weight of {rule.weight:g}"
    return {
        "unlabelled": f"{unlabeled.describe()['amount']} "
        f"in {config.unlabeled}, {unlabeled.batch_size} a step",
        "their loss": f"{config.method['name']}{' with a new head' * new_head}, {form}; "
        f"{config.unlabeled_views.describe()}",
    }
