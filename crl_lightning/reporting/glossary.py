"""The metrics' titles and formats, shared by the terminal, the report and the W&B workspace."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

PRETRAINED_START = 'Here "untrained" means the trained weights that this run started from.'
SCORES = {
    "probe/top1": "linear probe, top-1",
    "probe/top5": "linear probe, top-5",
    "knn/top1": "kNN",
    "fewshot/1": "1-shot",
    "fewshot/5": "5-shot",
}
CLASSIFIER = {
    "top1": "top-1",
    "top5": "top-5",
    "balanced": "balanced",
    "avg_2": "among 2 classes",
    "avg_5": "among 5 classes",
}
FROZEN_SCORES = {
    **{f"probe/{name}": f"linear probe, {title}" for name, title in CLASSIFIER.items()},
    "solved/top1": "solved probe, top-1",
    **{f"mean/{name}": f"class means, {CLASSIFIER[name]}" for name in ("top1", "avg_2", "avg_5")},
    **SCORES,
}
CERTIFICATES = {
    "top1_error": "the fitted classifier's top-1 error",
    "err_binary": "the mean classifier's error on pairs of classes",
    "L_mu": "the mean classifier's loss on pairs of classes",
}
HEALTH = {
    "rankme": "Effective rank of the features (RankMe); a steep fall is collapse",
    "centered_rank": "Number of directions over which the features' variance is spread",
    "spread": "Spread of a dimension, relative to the features' size; 0 is collapse",
    "dead_dimensions": "Share of dimensions that never change",
    "lidar": "Number of directions on which positives agree (LiDAR)",
    "retrieval": "Share of examples whose nearest candidate is their positive",
    "alignment": "Squared distance between positives; 0 is identical, 2 unrelated",
    "uniformity": "Evenness over the sphere; 0 is collapse, about -4 even",
    "explained": "Share of the variance that reconstructions explain; 0 is a constant answer",
    "reconstruction_error": "Mean squared error of the reconstructions",
    "perplexity": "Perplexity at masked tokens of held-out documents",
    "filled": "Share of masked tokens that are predicted correctly",
    "active": "Share of the sparse code's units that an image activates",
}
LADDER = {
    "L_mu": "Mean classifier's loss",
    "L_neq_block10": "Bound from blocks of 10",
    "L_neq_block5": "Bound from blocks of 5",
    "L_neq_block2": "Bound from blocks of 2",
    "L_neq": "Bound without collisions",
    "lemma_bound": "Bound from the whole contrastive loss",
}
COMPARED = {
    "verdict/accuracy": "Validation accuracy",
    "monitor/finetune/top1": "Validation accuracy, fine-tuned",
    "verdict/gain": "Validation accuracy, gain over the start",
    **{name: f"Test set: {title}" for name, title in SCORES.items()},
    "probe/balanced": "Test set: linear probe, balanced",
    "finetune/top1": "Test set: fine-tuned, top-1",
    "frozen/top1": "Test set: linear probe before fine-tuning",
    "scratch/top1": "Test set: from scratch",
    "untrained/probe/top1": "Test set: linear probe, untrained",
    "certificate/top1_error": "Certified top-1 error, at most",
    "bound/best/lemma_bound": "Bound on pairs of classes, best temperature",
    "bound/best/CE_bound": "Bound on all classes, best temperature",
    "health/rankme": "Effective rank (RankMe)",
    "health/retrieval": "Positives found",
    "health/perplexity": "Held-out perplexity",
    "health/explained": "Variance explained by reconstructions",
    "train/images_per_s": "Images per second",
}
_SHARES = re.compile(
    r"top[15]|balanced|err_.*|avg_.*|tau.*|top1_error.*|retrieval|dead_dimensions|accuracy|gain"
    r"|explained|active|filled"
)


class Table(NamedTuple):
    """A table of related bounds, with a guide to reading it. `rows` maps metrics to titles."""

    title: str
    guide: str
    rows: dict[str, str]


PAIRS = Table(
    "Pairs of classes",
    "Each line bounds the ones above it. A bound at or above chance is vacuous: true but useless.",
    {
        "err_binary": "Mean classifier's error, at most its loss over chance",
        **LADDER,
        "ell0": "Chance",
    },
)
ALL_CLASSES = Table(
    "All classes at once",
    "Each bound is an upper limit on the first line, from the loss with many negatives.",
    {
        "CE": "Mean classifier's cross-entropy",
        "CE_bound": "Our bound",
        "CE_bound_bao": "Bao et al. (2022)",
        "CE_bound_nozawa": "Nozawa and Sato (2021)",
        "CE_bound_ash": "Ash et al. (2022)",
        "CE_bound_arora": "Arora et al. (2019)",
        "H": "Chance",
        "avg_2": "Mean classifier's accuracy among 2 classes",
        "avg_5": "Mean classifier's accuracy among 5 classes",
        "err_top1": "Mean classifier's error among all classes",
    },
)
BREAKDOWN = Table(
    "Where the loss goes",
    "A collision is a negative of the anchor's own class, which no encoder can tell from a "
    "positive. Both gaps come from spread within classes.",
    {
        "L_un_1": "Contrastive loss with one negative",
        "collision_part": "Part of that loss from collisions",
        "non_collision_part": "Part of that loss from other classes",
        "tau": "Probability that one negative collides",
        "jensen_gap": "Jensen gap: single examples in place of class means",
        "collision_gap": "Collision gap: what a collision costs beyond chance",
        "s": "Deviation within classes",
        "k": "Number of negatives, k",
        "L_un_k": "Contrastive loss with k negatives",
        "J_k": "Loss with k negatives and class means in place of examples",
        "Col": "Lower limit of the loss with k negatives, from collisions alone",
        "tau_k": "Probability that any of the k negatives collides",
    },
)
VIEWS = Table(
    "From the loss on views",
    "Two views of one image are closer than two images of one class, so the training loss needs "
    "a correction before it bounds anything. These lines concern augmented images.",
    {
        "L_aug_k": "Loss on two views, as in training",
        "Delta": "Correction for the dependence between views",
        "L_mu_aug": "Mean classifier's loss on pairs of classes",
        "lemma_bound_aug": "Our corrected bound on the loss on pairs",
        "CE_aug": "Mean classifier's cross-entropy",
        "CE_bound_aug": "Our corrected bound on the cross-entropy",
        "CE_bound_van_elst": "van Elst and Ghoshdastidar (2024), if views keep their class",
    },
)


class Curves(NamedTuple):
    """A chart of metrics against the step. `chance` names the metric of its dashed baseline."""

    title: str
    unit: str
    lines: dict[str, str]
    chance: str | None = None
    span: tuple[float | None, float | None] = (None, None)


def _lines(prefix: str, titles: dict[str, str], *names: str) -> dict[str, str]:
    return {f"monitor/{prefix}{name}": titles[name] for name in names or titles}


_BOUND_PREFIXES = {"bound/": "given", "bound/best/": "best"}
_RUNGS = ("lemma_bound", "L_neq", "L_neq_block2", "L_neq_block10", "L_mu")
CURVES = {
    "Scores": [
        Curves(
            "Validation accuracy",
            "accuracy",
            _lines("", SCORES, "probe/top1", "knn/top1", "fewshot/5", "fewshot/1")
            | {"monitor/finetune/top1": "fine-tuned"},
            span=(0, 1),
        ),
        Curves(
            "Gain over the start",
            "accuracy",
            _lines("verdict/", {"gain": "gain"}),
            "monitor/verdict/noise",
        ),
        Curves("Training loss", "loss", {"train/loss": "loss"}),
    ],
    "Bounds": [
        Curves(
            f"Pairs of classes, {word} temperature",
            "loss",
            _lines(prefix, LADDER, *_RUNGS),
            f"monitor/{prefix}ell0",
        )
        for prefix, word in _BOUND_PREFIXES.items()
    ]
    + [
        Curves(
            "All classes, best temperature",
            "cross-entropy",
            _lines("bound/best/", ALL_CLASSES.rows, "CE_bound", "CE"),
            "monitor/bound/best/H",
        )
    ],
    "Health": [
        Curves(
            "Effective ranks",
            "directions",
            _lines("health/", {"rankme": "RankMe", "lidar": "LiDAR", "centered_rank": "variance"}),
            span=(0, None),
        ),
        Curves("Positives found", "share", _lines("health/", {"retrieval": "top-1"}), span=(0, 1)),
        Curves(
            "Alignment and uniformity",
            "lower is better",
            _lines("health/", {"alignment": "alignment", "uniformity": "uniformity"}),
        ),
        Curves(
            "Reconstructions",
            "share",
            _lines("health/", {"explained": "variance explained", "active": "active units"}),
            span=(0, 1),
        ),
        Curves("Held-out perplexity", "lower is better", {"monitor/health/perplexity": "masked"}),
    ],
    "Regularisation": [
        Curves(
            "Loss on unlabelled images",
            "loss",
            {"regularization/train": "in training", "regularization/held_out": "held out"},
        ),
        Curves("Slack", "loss", {"regularization/slack": "slack"}),
        Curves("Weight", "weight", {"regularization/weight": "weight"}, span=(0, None)),
        Curves("Loss on labels", "cross-entropy", {"train/supervised_loss": "loss"}),
    ],
    "Speed and schedule": [
        Curves("Images per second", "images/s", {"train/images_per_s": "speed"}, span=(0, None)),
        Curves("Learning rate", "learning rate", {"train/lr": "learning rate"}, span=(0, None)),
        Curves("Gradient norm", "before clipping", {"train/grad_norm": "norm"}, span=(0, None)),
        Curves(
            "Waiting for data",
            "share of the time",
            {"train/data_wait": "slowest process"},
            span=(0, 1),
        ),
    ],
}


def reference_title(name: str) -> str:
    """Return the legend's label for a chart's dashed baseline."""
    return "noise" if name.endswith("noise") else "chance"


def oddities(values: Mapping[str, Any]) -> str:
    """Return sentences that count the empty, short and overlong texts, if there are any."""
    titles = {
        "data/empty": "Empty documents, skipped",
        "data/one_sentence": "Documents with only one sentence",
        "data/long": "Long sentences that count as several",
    }
    return " ".join(f"{title}: {values[n]:,}." for n, title in titles.items() if values.get(n))


def standing(values: Mapping[str, Any]) -> str:
    """Return a sentence on the held-out loss, weight and threshold of functional regularisation."""
    loss, weight, slack = (
        values.get(f"regularization/{n}") for n in ("held_out", "weight", "slack")
    )
    text = f"The loss on held-out unlabelled images is {loss:.4g}, at a weight of {weight:.3g}"
    if slack is None:
        return f"{text}."
    return f"{text}: the threshold is {'met' if slack >= 0 else 'unmet'}, by {abs(slack):.3g}."


def certificate_caveats(values: Mapping[str, Any]) -> list[str]:
    """Return a sentence on each part of the data that the test set does not cover."""
    caveats = []
    if classes := values.get("certificate/classes_left_out"):
        caveats.append(f"They say nothing of {classes:,} class(es) with no test example.")
    if share := values.get("certificate/uncovered"):
        caveats.append(
            f"They count {share:.2%} of the data as wrong: it is in groups or sets of copies far "
            "larger than any in the test set."
        )
    return caveats


def show(values: Mapping[str, Any], name: str) -> str:
    """Format a metric: in per cent if it is a share, and with its standard error if it has one."""
    if name not in values:
        return "infinite" if values.get(f"{name}_vacuous") else ""
    value, error = values[name], values.get(f"{name}_se")
    short = name.rpartition("/")[2]
    if _SHARES.fullmatch(short) or name.endswith(tuple(SCORES)):
        return f"{value:.1%}" + (f" ± {error:.2%}" if error else "")
    if short in ("k", "images_per_s"):
        return f"{value:,.0f}"
    if abs(value) >= 100:
        return f"{value:.3g}" + (f" ± {error:.1g}" if error else "")
    return f"{value:.{1 if 'health/' in name and value > 1 else 3}f}" + (
        f" ± {max(error, 1e-4):.4f}" if error else ""
    )
