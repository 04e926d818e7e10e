"""Certificates under their metric names, or the reason for which there are none."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from crl_lightning.data import Corpus
from crl_lightning.errors import require
from crl_lightning.evaluation.bounds import Sample, Setting
from crl_lightning.evaluation.features import Features
from crl_lightning.theory import certify_means, certify_top1


@dataclass
class CertificateConfig:
    """Upper bounds on the errors of new data, made once on the reported split.

    Args:
        delta: The chance that one certificate fails.
        unseen: Declares that outside embeddings, or an encoder or method given as a class or an
            object, were never trained or selected on the reported data.
    """

    delta: float = 0.05
    unseen: bool = False

    def __post_init__(self) -> None:
        require(
            0 < self.delta < 1,
            f"certificate.delta is {self.delta}; use a probability between 0 and 1, such as 0.05.",
        )


def withheld(corpus: Corpus, outside: str | None, config: CertificateConfig) -> dict[str, str]:
    """Why nothing can be certified, if so. `outside` names a part of unknown history."""
    if not corpus.has_labels:
        reason = "No labelled examples are held out."
    elif seen := corpus.reported_but_seen():
        reason = (
            f"{seen:,} of the held-out examples, or others of their groups, were trained or "
            "selected on. Give labelled data that no earlier run has used."
        )
    elif outside and not config.unseen:
        reason = (
            f"There is no telling what {outside} was trained or selected on. If it never met the "
            "held-out data, run crl diagnose with --certificate.unseen."
        )
    else:
        return {}
    return {"certificate/withheld": reason}


def certificate_scores(
    corpus: Corpus,
    reported: Features,
    correct: Tensor,
    outside: str | None,
    config: CertificateConfig,
    means: tuple[Sample, Sample, Setting] | None = None,
) -> dict[str, Any]:
    """Certify the probe, which was `correct` on `reported`, once `withheld` has found no reason.

    `means` adds the mean classifier: the embeddings to fit it on, `reported`'s, and their setting.
    """
    options: dict[str, Any] = {
        "units": torch.from_numpy(corpus.units(reported.rows.numpy())),
        "delta": config.delta,
        "rho": means and means[2].weights(reported.labels),
    }
    made = {"top1_error": certify_top1(~correct, reported.labels, **options)}
    scores: dict[str, Any] = {
        "delta": config.delta,
        "declared_unseen": int(outside is not None),
        "examples": len(correct),
        "units": len(options["units"].unique()),
    }
    if means is not None and len(reported.labels.unique()) > 1:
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
