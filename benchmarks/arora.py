"""Arora et al.'s (2019) CIFAR-100 experiment: our table beside theirs, and sweeps over k and b.

python benchmarks/arora.py cifar100 --out runs/arora

Every run draws positives from the anchor's class, so it uses the labels. Finished runs are kept.
"""

import argparse
from pathlib import Path

import torch
from common import crl, print_table, summary

import crl_lightning
from crl_lightning.config.hardware import Hardware
from crl_lightning.data import load_corpus
from crl_lightning.data.splitting.record import Role
from crl_lightning.engine.trainer import rank_device
from crl_lightning.evaluation.means import ClassMeans
from crl_lightning.evaluation.suite import FEW_SHOT_DRAWS, TestSet
from crl_lightning.reporting.glossary import show

# Their contrastive encoder: trained head, mean classifier, means of 5 examples.
PAPER = {"avg_2": (93.2, 92.0, 90.6), "avg_5": (80.9, 79.4, 75.7), "top1": (36.9, 31.8, 25.0)}
COLUMNS = {"probe": "trained head", "mean": "mean classifier", "five": "means of 5"}
ACCURACIES = ("probe/top1", "probe/avg_2", "mean/avg_2")
BOUNDS = ("L_mu", "L_neq_block5", "L_neq", "lemma_bound", "CE", "CE_bound")


def five_example_means(folder: Path) -> dict[str, float]:
    """The paper's rule, a dot product with the mean, where `fewshot/5` takes the cosine."""
    run = crl_lightning.Run(folder)
    corpus = load_corpus(run.state.config.data, run.state.config.data, inherited=run.state.split)
    settings = crl_lightning.ProbeConfig().trainer
    device = rank_device(Hardware.choose(1, settings))
    encoder = run.encoder().to(device.device)
    train, test = (
        device.extract(encoder, corpus.labeled, corpus.rows(*roles))
        for roles in ([Role.TRAIN, Role.MONITOR], [Role.TEST])
    )
    test_set = TestSet(corpus, test)
    means = ClassMeans(train, test_set.classes, device.device)
    draws = [test_set.classifier("five", means.head(d)) for d in means.draws(5, FEW_SHOT_DRAWS)]
    return {name: float(torch.tensor([d[name] for d in draws]).mean()) for name in draws[0]}


def pretrain(data: Path, out: Path, *flags: object) -> float:
    return crl(
        "pretrain", "--config", "cifar100_latent", "--data", data, "--out", out, *flags
    ).seconds


def table(data: Path, out: Path) -> None:
    new = not (out / "last.ckpt").exists()
    seconds = pretrain(data, out)
    ours = summary(out) | five_example_means(out)
    print(
        f"cifar100_latent (used labels){f', in {seconds / 60:.1f} minutes' * new}: ours / theirs\n"
    )
    rows = [
        [
            name,
            *(
                f"{100 * ours[f'{prefix}/{name}']:.1f} / {paper}"
                for prefix, paper in zip(COLUMNS, theirs, strict=True)
            ),
        ]
        for name, theirs in PAPER.items()
    ]
    print_table(["", *COLUMNS.values()], rows)


def sweeps(data: Path, out: Path, steps: int) -> None:
    """Every run has the same anchors and steps, so a larger k or b encodes more images."""
    runs = [(k, 1) for k in (1, 2, 4, 10)] + [(1, b) for b in (2, 5)]
    rows = []
    for k, b in runs:
        folder = out / f"k{k}-b{b}-{steps}"
        flags = ["--method.negatives", k, "--method.block_size", b, "--monitor.enabled", "false"]
        pretrain(data, folder, "--batch_size", 64, "--max_steps", steps, *flags)
        found = summary(folder)
        bounds = [f"bound/best/{name}" for name in ("temperature", *BOUNDS)]
        cells = [show(found, name).partition(" ±")[0] for name in (*ACCURACIES, *bounds)]
        rows.append([k, b, *cells])
    print(f"{steps:,} steps of 64 anchors (used labels); bounds at the best temperature\n")
    print_table(["k", "b", *ACCURACIES, "T", *BOUNDS], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="CIFAR-100 in train/ and test/ class folders")
    parser.add_argument("--out", type=Path, default=Path("runs/arora"))
    parser.add_argument("--only", choices=["table", "sweeps"])
    parser.add_argument("--steps", type=int, default=1000, help="of each run in the sweeps")
    arguments = parser.parse_args()
    if arguments.only != "sweeps":
        table(arguments.data, arguments.out / "recipe")
    if arguments.only != "table":
        sweeps(arguments.data, arguments.out, arguments.steps)


if __name__ == "__main__":
    main()
