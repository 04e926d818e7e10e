"""Accuracy against the number of labels, for four ways to use them.

python benchmarks/labels.py images LABELED [--unlabeled DIR] [--method simclr] --out runs/labels
python benchmarks/labels.py synthetic

Pretraining and joint regularisation get the same steps on the unlabelled images. Fine-tuning and
end-to-end training get as many on the labels. Finished runs are kept.
"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

import synthetic
from common import print_table

import crl_lightning as crl

WAYS = ("end to end", "pretrain, probe", "pretrain, fine-tune", "joint")
Results = dict[int, dict[str, list[float]]]


def on_images(arguments: argparse.Namespace) -> Results:
    """Every way has the same labels, network, first weights and reported split for a seed."""
    results: Results = defaultdict(lambda: defaultdict(list))
    labeled, unlabeled = arguments.labeled, arguments.unlabeled or arguments.labeled
    for seed in range(arguments.seeds):
        out = arguments.out / f"{arguments.method}-{arguments.steps}-seed{seed}"
        common = {"seed": seed, "max_steps": arguments.steps, "wandb.mode": "disabled"}
        common |= {"trainer.progress": False}
        run = crl.pretrain(
            data=unlabeled,
            labeled=labeled,
            method=arguments.method,
            out=out / "pretrained",
            **common | {"monitor.enabled": False},
        )
        for fraction in arguments.fractions:
            few = common | {"label_fraction": fraction, "batch_size": arguments.batch_size}
            few |= {"check_every_n_steps": arguments.steps}
            tuned = crl.finetune(run, out=out / f"tuned-{fraction}", scratch=True, **few).summary
            joint = crl.finetune(
                run,
                out=out / f"joint-{fraction}",
                reinitialize=True,
                unlabeled=unlabeled,
                method=arguments.method,
                **few,
            ).summary
            scores = [tuned[f"{name}/top1"] for name in ("scratch", "frozen", "finetune")]
            for way, score in zip(WAYS, [*scores, joint["finetune/top1"]], strict=True):
                results[tuned["data/labels"]][way].append(100 * score)
    return results


def print_results(results: Results, title: str, form: str) -> None:
    def cell(values: list[float]) -> str:
        spread = f" ± {statistics.stdev(values):{form}}" if len(values) > 1 else ""
        return f"{statistics.mean(values):{form}}{spread}"

    print(f"\n{title}: the mean and the standard deviation over seeds\n")
    rows = [[f"{count:,}", *map(cell, ways.values())] for count, ways in sorted(results.items())]
    print_table(["labels", *next(iter(results.values()))], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["images", "synthetic"])
    parser.add_argument("labeled", nargs="?", help="any labelled source")
    parser.add_argument("--unlabeled", help="by default the labelled images themselves")
    parser.add_argument("--method", default="simclr")
    parser.add_argument("--fractions", type=float, nargs="+", default=[0.005, 0.02, 0.1])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--batch_size", type=int, default=64, help="of labels")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/labels"))
    arguments = parser.parse_args()
    if arguments.task == "synthetic":
        for kind, results in synthetic.compare(arguments.seeds, WAYS).items():
            errors = {n: {w: [100 * e for e in r[w]] for w in r} for n, r in results.items()}
            print_results(errors, f"{kind} autoencoder, per cent of the variance left", ".3f")
    elif arguments.labeled is None:
        parser.error("name the labelled images")
    else:
        print_results(on_images(arguments), "Top-1 accuracy in per cent", ".1f")


if __name__ == "__main__":
    main()
