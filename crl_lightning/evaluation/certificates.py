"""Certificates under their metric names, or the reason for which there are none."""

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
    """Upper bounds on the errors of new data, made once on the reported split.

    Args:
        delta: The chance that one certificate fails.
        unseen: Declares that outside embeddings, pretrained weights, or an encoder or method given
            as a class or an object, were never trained or selected on the reported data.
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
    """Why nothing can be certified, if so. `outside` names a part of unknown history."""
    data_index, groups = corpus.labeled, corpus.labeled.groups
    absent = len(data_index.classes) - len(np.unique(data_index.labels[corpus.rows(Role.TEST)]))
    roles = corpus.roles[groups.rows]
    if not corpus.has_labels:
        reason = "No labelled examples are held out."
    elif seen := corpus.test_examples_seen():
        reason = (
            f"{seen:,} of the held-out examples, their near copies or others of their "
            "groups were trained or selected on. Give labelled data that no earlier run has used."
        )
    elif np.isin(groups.ids[roles == Role.TEST], groups.ids[roles < Role.TEST]).any():
        reason = (
            "Each group is a whole class, so the held-out examples share their groups with the "
            "training ones. If the examples of a class are independent, leave the groups out."
        )
    elif absent and setting is not None and setting.rho is not None:
        reason = (
            f"rho gives weight to {absent:,} class(es) that have no held-out example. Add some."
        )
    elif outside and not config.unseen:
        reason = (
            f"There is no telling what {outside} was trained or selected on. If it never met the "
            "held-out data, run crl diagnose or crl probe with --certificate.unseen."
        )
    else:
        return {}
    return {"certificate/withheld": reason}


def _uncovered(corpus: Corpus) -> np.ndarray:
    """Each class's share that lies in units far larger than any held out, if we drew the split.

    The draw avoids a unit that would take most of its class, so the rest cannot speak for those.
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
    """Certify the probe, which was `correct` on `test_set`, once `withheld` has found no reason.

    `means` adds the mean classifier: the embeddings to fit it on, `test_set`'s, and their setting.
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
