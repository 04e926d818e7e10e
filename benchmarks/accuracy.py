"""Accuracy against wall time, for crl and for lightly, by scikit-learn's linear probe.

python benchmarks/accuracy.py CIFAR10_FOLDER RESULTS.jsonl --plot docs/accuracy.svg
python benchmarks/accuracy.py CIFAR10_FOLDER TUNING.jsonl --tune

Each point is a run of its own, whose schedule ends with its budget. The clock runs from the start
of the process to its end. Results that the file has already are kept, so it can be run in parts.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from common import ENVIRONMENT, crl, print_table, run, summary
from peer import FOR_TWO_CORES, Peer, lightly_step

STARTED = time.perf_counter()
TUNED = Peer(256, 0.2, "adamw", lr=3e-3, warmup=0.05, crop=0.3, view_size=24, **FOR_TWO_CORES)
PEERS = {
    "lightly, as documented": ("small_cnn", Peer()),
    "lightly, tuned": ("whitened_cnn", TUNED),
}
BUDGETS = {  # epochs for crl, and seconds for lightly
    "crl": (3, 7, 14, 20),
    "lightly, as documented": (100,),
    "lightly, tuned": (600,),
}
HELD_FOR_TUNING = 5  # one training image in so many
INVERSE_PENALTY = 0.03


def tuning_split(data: Path, folder: Path) -> Path:
    """Links to the training images, with some of them as `test/`."""
    for index, path in enumerate(sorted(data.glob("train/*/*"))):
        link = (
            folder / ("train" if index % HELD_FOR_TUNING else "test") / path.parent.name / path.name
        )
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path.resolve())
    return folder


def train_lightly(data: Path, name: str, seconds: float, seed: int, out: Path) -> None:
    import torch

    from crl_lightning.engine.process import reusing_memory
    from crl_lightning.networks import build_encoder

    torch.manual_seed(seed)
    encoder, peer = build_encoder(PEERS[name][0], 32), PEERS[name][1]
    step, images = lightly_step(encoder.backbone, data, 32, peer, "cpu"), 0
    first = time.perf_counter()
    with reusing_memory():
        while (now := time.perf_counter()) < STARTED + seconds:
            images += step((now - first) / (STARTED + seconds - first))
    torch.save(encoder.state_dict(), out)
    print(images)


class Probe:
    """Shares no code with crl's own scoring: Pillow reads, and scikit-learn fits."""

    def __init__(self, data: Path) -> None:
        import numpy as np
        from PIL import Image

        self.splits = []
        for split in ("train", "test"):
            paths = sorted(data.glob(f"{split}/*/*"))
            pixels = np.stack([np.asarray(Image.open(path).convert("RGB")) for path in paths])
            self.splits.append((pixels, [path.parent.name for path in paths]))

    def __call__(self, encoder) -> float:
        import torch
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        def features(pixels):
            batches = torch.from_numpy(pixels).permute(0, 3, 1, 2).split(128)
            with torch.no_grad():
                return torch.cat([encoder.eval()(batch / 255) for batch in batches]).numpy()

        train, test = ((features(pixels), labels) for pixels, labels in self.splits)
        classifier = LogisticRegression(C=INVERSE_PENALTY, max_iter=2000)
        return make_pipeline(StandardScaler(), classifier).fit(*train).score(*test)


def contest(data: Path, name: str, budget: int, seed: int, probe: Probe) -> dict:
    import torch

    from crl_lightning import Run
    from crl_lightning.networks import build_encoder

    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        ENVIRONMENT["CRL_CACHE_DIR"] = f"{scratch}/cache"  # every run reads the files anew
        if name == "crl":
            flags = "--data", data, "--epochs", budget, "--seed", seed, "--out", out
            finished, own = crl("--config", "cifar10_cpu", *flags), summary(out)
            encoder = Run(out).encoder()
            facts = {key: own[key] for key in own if key.startswith("time/") and key.endswith("_s")}
            facts |= {key: own[key] for key in ("probe/top1", "knn/top1", "untrained/probe/top1")}
        else:
            finished = run(__file__, data, out, "--train", name, budget, seed)
            encoder, facts = build_encoder(PEERS[name][0], 32), {"images": int(finished.output)}
            encoder.load_state_dict(torch.load(out))
    return {"seconds": finished.seconds, "accuracy": probe(encoder), **facts}


def points(results: list[dict]) -> dict[str, list[tuple[int, float, list[float]]]]:
    """For each contestant and budget, the mean time and each seed's accuracy in per cent."""
    runs, curves = defaultdict(list), defaultdict(list)
    for result in sorted(results, key=lambda result: (result["name"], result["budget"])):
        runs[result["name"], result["budget"]].append(result)
    for (name, budget), seeds in runs.items():
        seconds = statistics.mean(each["seconds"] for each in seeds)
        curves[name].append((budget, seconds, [100 * each["accuracy"] for each in seeds]))
    return curves


def plot(curves: dict, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 11}
    figure, axes = pyplot.subplots(figsize=(7, 3.8), layout="constrained")
    for (name, curve), color in zip(
        curves.items(), ("#1765ad", "#777777", "#c4620a"), strict=False
    ):
        seconds, means = [p[1] for p in curve], [statistics.mean(p[2]) for p in curve]
        axes.plot(seconds, means, "o-", color=color, label=name)
        axes.vlines(seconds, [min(p[2]) for p in curve], [max(p[2]) for p in curve], color=color)
    axes.set(xlabel="Whole command on 2 CPU cores, seconds", ylabel="CIFAR-10 linear probe, %")
    axes.set_xlim(left=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="class folders under train/ and test/")
    parser.add_argument("results", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tune", action="store_true", help="score a fifth of train/, not test/")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    data, path = arguments.data, arguments.results
    if arguments.train:
        name, seconds, seed = arguments.train
        return train_lightly(data, name, float(seconds), int(seed), path)

    path.touch()
    results = [json.loads(line) for line in path.read_text().splitlines()]
    results = [result for result in results if result["tuning"] == arguments.tune]
    done = {(result["name"], result["budget"], result["seed"]) for result in results}
    with tempfile.TemporaryDirectory() as scratch:
        data = tuning_split(data, Path(scratch)) if arguments.tune else data
        probe = Probe(data)
        for seed in range(arguments.seeds):
            for name, budgets in BUDGETS.items():
                for budget in (each for each in budgets if (name, each, seed) not in done):
                    result = {
                        "name": name,
                        "budget": budget,
                        "seed": seed,
                        "tuning": arguments.tune,
                    }
                    results.append(result | contest(data, name, budget, seed, probe))
                    with path.open("a") as file:
                        print(json.dumps(results[-1]), file=file)
    curves = points(results)
    rows = [
        [
            name,
            budget,
            f"{seconds:.0f} s",
            f"{statistics.mean(seeds):.1f}",
            *(f"{x:.1f}" for x in seeds),
        ]
        for name, curve in curves.items()
        for budget, seconds, seeds in curve
    ]
    print_table(
        ["", "budget", "time", "mean", *(f"seed {n}" for n in range(arguments.seeds))], rows
    )
    return plot(curves, arguments.plot) if arguments.plot else None


if __name__ == "__main__":
    main()
