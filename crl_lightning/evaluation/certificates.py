"""Certificates under their metric names, or the reason why there are none."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crl_lightning.data import Corpus
from crl_lightning.data.sources.listing import UNLABELED, Declared
from crl_lightning.data.splitting.record import Role
from crl_lightning.errors import require
from crl_lightning.evaluation.bounds import Sample, Setting
from crl_lightning.evaluation.features import Features
from crl_lightning.theory import certify_means, certify_top1

_FAR_LARGER = 2


@dataclass
class CertificateConfig:
    """Upper bounds on the error on new data, computed once on the test set.

    Args:
        delta: The chance that one certificate fails.
        unseen: Declares that outside embeddings, pretrained weights, or an encoder or method given
            as a class or an object, were never trained or selected on the test set.
    """

    delta: float = 0.05
    unseen: bool = False

    def __post_init__(self) -> None:
        require(
            0 < self.delta < 1,
            f"certificate.delta is {self.delta}; use a probability between 0 and 1, such as 0.05.",
        )


def withheld(
    corpus: Corpus, outside: str | None, config: CertificateConfig, setting: Setting | None
) -> dict[str, str]:
    """Return why nothing can be certified, if so. `outside` names a part of unknown history."""
    data_index, groups = corpus.labeled, corpus.labeled.groups
    absent = len(data_index.classes) - len(np.unique(data_index.labels[corpus.rows(Role.TEST)]))
    roles = corpus.roles[groups.rows]
    if not corpus.has_labels:
        reason = "There is no labelled test set."
    elif seen := corpus.test_examples_seen():
        reason = (
            f"{seen:,} of the held-out examples, their near copies or others of their "
            "groups were trained or selected on. Give labelled data that no earlier run has used."
        )
    elif np.isin(groups.ids[roles == Role.TEST], groups.ids[roles < Role.TEST]).any():
        reason = (
            "Each group is a whole class, so the test set shares its groups with the "
            "training set. If the examples of a class are independent, leave the groups out."
        )
    elif absent and setting is not None and setting.rho is not None:
        reason = f"rho gives weight to {absent:,} class(es) that have no test example. Add some."
    elif outside and not config.unseen:
        reason = (
            f"It is unknown what {outside} was trained or selected on. If it never saw the "
            "test set, run crl diagnose or crl probe with --certificate.unseen."
        )
    else:
        return {}
    return {"certificate/withheld": reason}


def _uncovered(corpus: Corpus) -> np.ndarray:
    """Return each class's share that lies in groups far larger than any in the test set.

    A random split keeps a group out of the test set if it would take most of its class, so the test
    set says nothing about such groups. A declared split has no uncovered share.
    """
    data_index, classes = corpus.labeled, len(corpus.labeled.classes)
    if (data_index.splits[corpus.rows(Role.TEST)] != Declared.TRAIN).all():
        return np.zeros(classes)
    rows = np.flatnonzero(data_index.labels != UNLABELED)
    units = corpus.units(rows)
    sizes, labels = np.bincount(units)[units], data_index.labels[rows]
    large = sizes > _FAR_LARGER * sizes[corpus.roles[rows] == Role.TEST].max()
    return np.bincount(labels, large, classes) / np.bincount(labels, minlength=classes).clip(min=1)


def certificate_scores(
    corpus: Corpus,
    test_set: Features,
    correct: Tensor,
    outside: str | None,
    config: CertificateConfig,
    means: tuple[Sample, Sample, Setting] | None = None,
) -> dict[str, Any]:
    """Return the certificates of a probe, given where it was `correct` on `test_set`.

    Call this only if `withheld` gives no reason. `means` also certifies the mean classifier: it
    holds the embeddings to fit on, those of the test set, and their setting.
    """
    options: dict[str, Any] = {
        "units": torch.from_numpy(corpus.units(test_set.rows.numpy())),
        "delta": config.delta,
        "uncovered": torch.from_numpy(_uncovered(corpus))[test_set.labels],
        "rho": means and means[2].weights(test_set.labels),
    }
    made = {"top1_error": certify_top1(~correct, test_set.labels, **options)}
    scores: dict[str, Any] = {
        "delta": config.delta,
        "declared_unseen": int(outside is not None),
        "examples": len(correct),
        "classes_left_out": len(corpus.labeled.classes) - len(test_set.labels.unique()),
        "uncovered": float(options["uncovered"].mean()),
        "units": len(options["units"].unique()),
    }
    if means is not None and len(test_set.labels.unique()) > 1:
        fit, held_out, setting = means
        made |= certify_means(
            fit[:2],
            held_out[:2],
            setting.temperature,
            norm_limit=setting.norm_limit,
            loss=setting.loss,
            **options,
        )
        if setting.norm_limit is None:
            scores["L_mu_withheld"] = "The embeddings have no known norm limit."
        else:
            scores |= {"temperature": setting.temperature, "norm_limit": setting.norm_limit}
    for name, certificate in made.items():
        scores |= {
            name: certificate.upper,
            f"{name}_observed": certificate.observed,
            f"{name}_n_eff": certificate.n_eff,
            f"{name}_vacuous": int(certificate.upper >= certificate.chance),
        }
    return {f"certificate/{name}": value for name, value in scores.items()}
