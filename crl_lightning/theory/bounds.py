"""The library's entry points: embeddings and labels in, named numbers out.

Embeddings [N, D] are used as given. `rho` weighs the classes in sorted label order, by default by
their frequencies. An expectation is exact if listing its tuples takes at most `tuples`, and is
otherwise sampled; `<name>_se` is its standard error. `<name>_vacuous` is 1 where a bound is no
better than chance.
"""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from crl_lightning.errors import require
from crl_lightning.losses import LossName
from crl_lightning.theory import published
from crl_lightning.theory.binary import ladder, tightest_scale
from crl_lightning.theory.classifier import mean_classifier
from crl_lightning.theory.collisions import collisions
from crl_lightning.theory.negatives import latent_losses, view_loss
from crl_lightning.theory.pools import ClassPools, Mode, check_sample
from crl_lightning.theory.sampling import Estimate, chance_loss
from crl_lightning.theory.spread import class_spread
from crl_lightning.theory.tasks import task_scores

TUPLES = 100_000
BLOCKS = (2, 5, 10)
MAX_NEGATIVES = 2**17
_ROUNDING = 1e-9


def binary_bounds(
    embeddings: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    *,
    loss: LossName = "logistic",
    mode: Mode = "loo",
    rho: Sequence[float] | None = None,
    blocks: Sequence[int] = BLOCKS,
    tuples: int = TUPLES,
    seed: int = 0,
) -> dict[str, float]:
    """Return the mean classifier's losses and their bounds from pairs with one negative."""
    pools = ClassPools(embeddings, labels, temperature, mode, rho)
    return _flagged(_binary(pools, loss, blocks, tuples, seed), pools, loss)


def all_bounds(
    embeddings: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    *,
    k: int = 1,
    loss: LossName = "logistic",
    mode: Mode = "loo",
    rho: Sequence[float] | None = None,
    blocks: Sequence[int] = BLOCKS,
    tuples: int = TUPLES,
    seed: int = 0,
) -> dict[str, float]:
    """Return `binary_bounds`, and the quantities for `k` negatives and for several classes.

    The bounds on `CE` need the logistic loss, and an n-way task needs n classes.
    """
    _check_negatives(k)
    pools = ClassPools(embeddings, labels, temperature, mode, rho)
    values = _binary(pools, loss, blocks, tuples, seed)
    constants = collisions(pools.rho.tolist(), k)
    l_un, j_k = latent_losses(pools, k, constants.Col, loss, tuples, seed)
    values |= {"k": k, "tau_k": 1 - float(pools.rho @ (1 - pools.rho) ** k)}
    values["avg_2"] = 1 - values["err_binary"]
    for ways, name in ((5, "5"), (k + 1, "kplus1")):
        if ways == 2:
            scores = Estimate(values["L_mu"]), Estimate(values["avg_2"])
        elif ways <= len(pools.rho):
            scores = task_scores(pools, ways, loss, tuples, seed)
        else:
            continue
        values |= scores[0].named(f"L_mu_{name}_way") | scores[1].named(f"avg_{name}")
    if loss == "logistic":
        l_un, j_k = (part.at_least(constants.least_loss(values["CE"])) for part in (l_un, j_k))
        ours = constants.cross_entropy_bound(l_un)
        theirs = published.latent_bounds(pools, l_un, constants.Col, k)
        theirs = {name: bound.at_least(values["CE_no_prior"]) for name, bound in theirs.items()}
        least = min(ours, *theirs.values()) if pools.uniform else ours
        values |= constants._asdict() | ours.named("CE_bound") | least.named("CE_bound_least")
        for name, estimate in theirs.items():
            values |= estimate.named(f"CE_bound_{name}")
    return _flagged(values | l_un.named("L_un_k") | j_k.named("J_k"), pools, loss)


def view_bounds(
    embeddings: Tensor,
    positives: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    *,
    k: int = 1,
    both_views: bool = False,
    loss: LossName = "logistic",
    mode: Mode = "loo",
    rho: Sequence[float] | None = None,
    tuples: int = TUPLES,
    seed: int = 0,
) -> dict[str, float]:
    """Return the bounds for a loss whose `positives` are second views of the `embeddings`.

    Two views are closer than two classmates, so each bound adds Delta = E max(0, g.(g+ - mu)).
    They bound `L_mu_aug` and `CE_aug`, the mean classifier's losses on augmented inputs. NT-Xent
    on n images has k = n - 1 and `both_views` of each negative.
    """
    _check_negatives(k)
    require(positives.shape == embeddings.shape, "Give one positive for each embedding.")
    check_sample(positives, labels, temperature)
    pools = ClassPools(
        embeddings, labels, temperature, mode, rho, positives if both_views else None
    )
    scores = torch.linalg.vecdot(pools.g, pools.arrange(positives))
    delta = float((scores - pools.own_scores).clamp(min=0) @ pools.anchor_weights)
    l_aug_1 = view_loss(pools, scores, 1, loss, tuples, seed, joint=False)
    l_aug_k = view_loss(pools, scores, k, loss, tuples, seed, joint=True)
    lemma = l_aug_1.shifted(delta - pools.tau * chance_loss(loss), 1 / (1 - pools.tau))
    classifier = mean_classifier(pools, loss)
    lemma = lemma.at_least(classifier["L_mu"])
    values = {"Delta": delta, "L_mu_aug": classifier["L_mu"], "CE_aug": classifier["CE"]}
    values |= l_aug_1.named("L_aug_1") | l_aug_k.named("L_aug_k") | lemma.named("lemma_bound_aug")
    if loss == "logistic":
        views = len(pools.views)
        constants = collisions(pools.rho.tolist(), k, views)
        corrected = l_aug_k.shifted(delta).at_least(constants.least_loss(classifier["CE"]))
        values |= constants.cross_entropy_bound(corrected).named("CE_bound_aug")
        if pools.uniform:
            values |= published.van_elst(pools, l_aug_k, views * k).named("CE_bound_van_elst")
    return _flagged(values, pools, loss)


def best_temperature(
    embeddings: Tensor,
    labels: Tensor,
    *,
    loss: LossName = "logistic",
    mode: Mode = "loo",
    rho: Sequence[float] | None = None,
    tuples: int = TUPLES,
    seed: int = 0,
) -> float:
    """Return the temperature at which `lemma_bound` is least, to three digits."""
    pools = ClassPools(embeddings, labels, 1.0, mode, rho)
    return float(f"{tightest_scale(pools, loss, tuples, seed):.3g}")


def _check_negatives(k: int) -> None:
    require(1 <= k <= MAX_NEGATIVES, f"There are {k} negatives; use 1 to {MAX_NEGATIVES:,}.")


def _binary(
    pools: ClassPools, loss: LossName, blocks: Sequence[int], tuples: int, seed: int
) -> dict[str, float]:
    values = mean_classifier(pools, loss)
    values |= ladder(pools, values["L_mu"], loss, blocks, tuples, seed)
    return values | class_spread(pools, loss) | {"H": _entropy(pools)}


def _entropy(pools: ClassPools) -> float:
    return float(torch.special.entr(pools.rho).sum())


def _flagged(values: dict[str, float], pools: ClassPools, loss: LossName) -> dict[str, float]:
    chances = {"lemma_bound|L_neq": chance_loss(loss), "CE_bound": _entropy(pools)}
    return values | {
        f"{name}_vacuous": int(value >= chance - _ROUNDING)
        for name, value in values.items()
        for kind, chance in chances.items()
        if re.match(kind, name) and not name.endswith("_se")
    }
