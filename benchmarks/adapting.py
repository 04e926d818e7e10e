"""Whether adapting a published model ever leaves its test probe below the start's.

python benchmarks/adapting.py DATA [--encoders dinov2] [--sets eurosat] [--images 2000] [FLAGS]

DATA holds the four sets. Other flags go to `crl pretrain`. Finished runs are kept.
"""

import argparse
import csv
import itertools
import random
from pathlib import Path

from common import crl, print_table, summary

ENCODERS = {
    "dinov2": "timm:vit_small_patch14_dinov2.lvd142m",
    "mobilenet": "timm:mobilenetv3_small_100.lamb_in1k",
    "resnet": "timm:resnet18.a1_in1k",
}
TEST_FOLDERS = {"eurosat": "test", "cifar10": "test", "imagenette": "val", "flowers": None}
LABELS_A_CLASS = {"cifar10": 20}


def manifest(folder: Path, count: int | None, out: Path, labeled: bool = True) -> Path:
    """Write a table of `count` images of `folder`, as many of each class, or of them all."""
    classes = sorted(path for path in folder.iterdir() if path.is_dir())
    with out.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label"][: 1 + labeled])
        for each in classes:
            paths = sorted(each.absolute().iterdir())
            random.Random(0).shuffle(paths)
            chosen = paths[: count and count // len(classes)]
            writer.writerows([path, each.name][: 1 + labeled] for path in chosen)
    return out


def sources(root: Path, name: str, images: int | None, out: Path) -> list[object]:
    """Return the flags for a set, with up to so many training `images`, and as many to test."""
    if (test := TEST_FOLDERS[name]) is None:
        return ["--data", root / name]
    train, labels = root / name / "train", LABELS_A_CLASS.get(name)
    flags = ["--data", manifest(train, images, out / f"{name}-images.csv", labeled=not labels)]
    if labels:
        count = labels * sum(path.is_dir() for path in train.iterdir())
        flags += ["--labeled", manifest(train, count, out / f"{name}-labels.csv")]
    return [*flags, "--test", manifest(root / name / test, images, out / f"{name}-scored.csv")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("root", type=Path)
    parser.add_argument("--encoders", nargs="+", choices=ENCODERS, default=list(ENCODERS))
    parser.add_argument("--sets", nargs="+", choices=TEST_FOLDERS, default=list(TEST_FOLDERS))
    parser.add_argument("--images", type=int, help="The most training images, and test images.")
    parser.add_argument("--out", type=Path, default=Path("runs/adapting"))
    arguments, flags = parser.parse_known_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    rows = []
    for encoder, name in itertools.product(arguments.encoders, arguments.sets):
        data = sources(arguments.root, name, arguments.images, arguments.out)
        out = arguments.out / f"{encoder}-{name}"
        crl("pretrain", *data, "--encoder", ENCODERS[encoder], "--out", out, *flags)
        found = summary(out)
        changes = [
            f"{100 * found[f'untrained/{score}']:.1f} to {100 * found[score]:.1f}"
            for score in ("probe/top1", "fewshot/5")
        ]
        rows.append([encoder, name, found["step"], found["kept"], *changes])
    print_table(["Encoder", "Set", "Steps", "Kept", "Probe", "5-shot"], rows)


if __name__ == "__main__":
    main()
