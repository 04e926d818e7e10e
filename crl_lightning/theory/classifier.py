"""Exact losses of the mean classifier, which scores a class by the dot product with its mean."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crl_lightning.losses import LossName
from crl_lightning.theory.pools import ClassPools, chunks


def pair_terms(margins: Tensor, labels: Tensor, rho: Tensor, loss: LossName, tie: float) -> Tensor:
    """Return each row's binary loss and error [2, N], summed over other classes with weights rho.

    `margins` [N, C] is the row's score for its own class less its score for each class.
    """
    # The k = 1 case of `margin_loss`, written out because it runs over N x C values.
    losses = F.relu(1 - margins) if loss == "hinge" else F.logsigmoid(margins).neg_()
    terms = [
        values.scatter_(1, labels[:, None], 0) for values in (losses, (margins <= tie).double())
    ]
    return torch.stack([values @ rho for values in terms])


def mean_classifier(pools: ClassPools, loss: LossName) -> dict[str, float]:
    """Return the loss and error on pairs of classes, and cross-entropy and error among all.

    `CE` and `err_top1` add ln rho to the scores, and `CE_no_prior` does not.
    """
    log_rho, totals = pools.rho.log(), torch.zeros(5, dtype=torch.float64)
    for rows in chunks(len(pools.g), len(pools.rho)):
        labels = pools.labels[rows]
        margins = torch.addmm(pools.own_scores[rows, None], pools.g[rows], pools.means.T, alpha=-1)
        margins.scatter_(1, labels[:, None], 0)
        pairs = pair_terms(margins, labels, pools.rho, loss, pools.tie) / (1 - pools.tau)
        least = margins.amin(dim=1)
        odds = torch.sub(least[:, None], margins).exp_()
        entropy = (odds @ pools.rho).log() - least - log_rho[labels]
        no_prior = odds.sum(dim=1).log() - least
        margins.add_(log_rho[labels, None] - log_rho).scatter_(1, labels[:, None], torch.inf)
        wrong = margins.amin(dim=1) <= pools.tie
        totals += torch.stack([*pairs, entropy, no_prior, wrong]) @ pools.anchor_weights[rows]
    names = ("L_mu", "err_binary", "CE", "CE_no_prior", "err_top1")
    return dict(zip(names, totals.tolist(), strict=True))
