"""The verdict on real runs, healthy and broken on purpose: its misses and its false alarms.

python benchmarks/verdicts.py DATA --steps 300 [--config RECIPE]
python benchmarks/verdicts.py DATA --few_labels 20 [--draws 20 100] [--encoder NAME]

With --few_labels, it is the verdict on that many labels a class. A pretrained encoder is damaged
with noise until it is truly 15 points worse, and compared with itself whole, both ways round. Two
encoders with different damage and the same accuracy stand for no change.
"""

import argparse
import contextlib
import copy
import functools
import io
import itertools
import json
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from common import print_table
from scipy.optimize import brentq
from torch import nn

import crl_lightning as crl
from crl_lightning.data import load_corpus
from crl_lightning.data.indexing.data_index import open_index
from crl_lightning.data.indexing.embeddings import read_embeddings
from crl_lightning.data.modules.labeled import scoring_loader
from crl_lightning.data.sampling.samplers import place_in_class
from crl_lightning.errors import Diverged
from crl_lightning.evaluation.evaluator import VERDICT_SCORES, Evaluation, monitored_rows
from crl_lightning.evaluation.features import Features, collect, encode
from crl_lightning.evaluation.folds import Fold, fold_hits
from crl_lightning.evaluation.verdict import COLLAPSED, DIVERGED, LEARNING
from crl_lightning.evaluation.verdict_rules import VerdictRules
from crl_lightning.networks import build_encoder
from crl_lightning.theory.health import feature_shape


class Constant(nn.Module):
    """Gives every image the same features."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 64)

    def forward(self, images):
        return self.layer(0 * images.mean(dim=(2, 3)))


FAULTS = {
    "healthy": {},
    "healthy, latent classes": {"method.name": "latent_class"},
    "zero rate": {"optimizer.lr": 0},
    "rate x 1,000": {"optimizer.lr": 4},
    "rate x 100,000": {"optimizer.lr": 400},
    "no augmentation": {"views.enabled": False},
    "constant encoder": {"encoder": Constant()},
}
QUIET = {"wandb.mode": "disabled", "trainer.progress": False}
CPU, TRUTH_DRAWS = torch.device("cpu"), 10
GAP, GAP_TOLERANCE, MOST_DAMAGE = 0.15, 0.002, 0.5
SCORINGS = {"cross-validated": True, "monitoring split": False}
CHANGES = {"gain": ("worse", "whole"), "loss": ("whole", "worse"), "none": ("worse", "as bad")}


def judge(out, **settings):
    """The run's verdicts, and its probe's gain on the reported split."""
    gain = None
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(Diverged):
        summary = crl.pretrain(out=out, **QUIET, **settings).summary
        gain = 100 * (summary["probe/top1"] - summary["untrained/probe/top1"])
    return json.loads((out / "findings.json").read_text())["verdicts"], gain


def draw(labels, each, seed):
    """A mask of `each` random examples of every class."""
    keys = np.random.default_rng(seed).random(len(labels))
    return torch.from_numpy(place_in_class(labels.numpy(), keys) < each)


def true_accuracy(features, labels_a_class):
    """What the verdict estimates, fitted on as many labels as the probe and tested on the rest."""
    fits = (draw(features.labels, round(0.8 * labels_a_class), [0, n]) for n in range(TRUTH_DRAWS))
    hits = (fold_hits(features, [Fold(fit, ~fit)], CPU) for fit in fits)
    return float(np.mean([each[name].mean() for each in hits for name in VERDICT_SCORES]))


def damaged(encoder, strength, seed):
    """A copy whose weights have noise added, of `strength` times each tensor's own spread."""
    encoder, generator = copy.deepcopy(encoder), torch.Generator().manual_seed(seed)
    for weight in (weight.data for weight in encoder.parameters() if weight.ndim > 1):
        weight += strength * weight.std() * torch.randn(weight.shape, generator=generator)
    return encoder


def few_label_checks(encoded, labels_a_class, seed):
    """One draw of labels' checks of each encoder's features, by name and by `SCORINGS`."""
    chosen = draw(encoded["worse"].labels, labels_a_class, [1, seed])
    values, labels = encoded["worse"].select(chosen)[:2]
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(file := Path(scratch, "a.npz"), embeddings=values, labels=labels)
        corpus = load_corpus(read_embeddings(file).data_index)
    rows, checks = torch.from_numpy(monitored_rows(corpus)), {}
    for (name, features), scoring in itertools.product(encoded.items(), SCORINGS):
        sample = Features(features.values[chosen][rows], labels[rows], rows)
        check = Evaluation(0, {}, shape := feature_shape(sample.values), corpus.labeled, sample)
        check.add_health(shape.scores)
        check.add_labeled(corpus, sample, CPU, SCORINGS[scoring])
        checks[name, scoring] = check
    return checks


def tally(pairs):
    """The table's cells for these checks, from the start and the end of pretrained runs."""
    verdicts = []
    for start, end in pairs:
        judge = VerdictRules(warm=True)
        judge.remember(start)
        verdicts.append(judge.verdict(replace(end, step=1000), finished=True))
    states = Counter(verdict.state for verdict in verdicts)
    changes, noises = (
        [100 * verdict.scores[f"verdict/{name}"] for verdict in verdicts]
        for name in ("gain", "noise")
    )
    counts = [len(verdicts), states[LEARNING], states[DIVERGED] + states[COLLAPSED]]
    return [*counts, f"{np.mean(changes):+.1f} ± {np.std(changes):.1f}", f"{np.mean(noises):.1f}"]


def few_labels(arguments):
    """Print how often a true gain, a true loss and no change are each called what."""
    data_index, each = open_index(arguments.data), arguments.few_labels
    rows = np.flatnonzero(draw(torch.from_numpy(data_index.labels), 200, 0))
    encoder = build_encoder(arguments.encoder, arguments.image_size)
    batches = list(scoring_loader(data_index, rows, encoder.form, "cpu"))

    def measure(encoder):
        features = collect([encode(encoder, batch) for batch in batches])
        return features, true_accuracy(features, each)

    def worse_by_the_gap(seed):
        at = functools.cache(lambda strength: measure(damaged(encoder, strength, seed)))

        def excess(strength):
            beyond = whole[1] - at(strength)[1] - GAP
            return 0 if abs(beyond) < GAP_TOLERANCE else beyond

        return at(brentq(excess, 0, MOST_DAMAGE))

    whole, table = measure(encoder), []
    measured = {"whole": whole, "worse": worse_by_the_gap(1), "as bad": worse_by_the_gap(2)}
    encoded = {name: features for name, (features, _) in measured.items()}
    draws = [few_label_checks(encoded, each, seed) for seed in range(max(arguments.draws))]
    for count, scoring, case in itertools.product(arguments.draws, SCORINGS, CHANGES):
        truth = " to ".join(f"{measured[name][1]:.1%}" for name in CHANGES[case])
        pairs = [[checks[name, scoring] for name in CHANGES[case]] for checks in draws[:count]]
        table.append([case, truth, scoring, *tally(pairs)])
    headings = ["draws", "called a gain", "called a loss", "estimate ± SD", "noise"]
    print_table(["truth", "accuracy", "scored", *headings], table)


def broken_runs(arguments):
    """Print the verdicts on runs with each of `FAULTS`."""
    common = {"config": arguments.config, "data": arguments.data, "epochs": None}
    common |= {"max_steps": arguments.steps, "monitor.every_n_steps": arguments.steps // 6}
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, fault in FAULTS.items():
            runs = [
                judge(
                    Path(arguments.keep or scratch, f"{name}-{seed}"), seed=seed, **common, **fault
                )
                for seed in range(arguments.seeds)
            ]
            finals = Counter(verdicts[-1]["state"] for verdicts, _ in runs)
            checks = [verdict["bad"] for verdicts, _ in runs for verdict in verdicts]
            rows.append(
                [
                    name,
                    ", ".join(f"{count} {state}" for state, count in finals.most_common()),
                    f"{sum(verdicts[-1]['bad'] for verdicts, _ in runs)} of {len(runs)}",
                    f"{sum(checks)} of {len(checks)}",
                    ", ".join("none" if gain is None else f"{gain:+.1f}" for _, gain in runs),
                ]
            )
    print_table(
        ["run", "final verdicts", "ending in alarm", "checks in alarm", "probe's gain"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--config")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs")
    parser.add_argument("--few_labels", type=int, help="labels a class")
    parser.add_argument("--draws", type=int, nargs="+", default=[20])
    parser.add_argument("--encoder", default="timm:resnet18.a1_in1k")
    parser.add_argument("--image_size", type=int, default=64)
    arguments = parser.parse_args()
    if arguments.few_labels:
        few_labels(arguments)
    else:
        broken_runs(arguments)


if __name__ == "__main__":
    main()
