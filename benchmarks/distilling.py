"""What a student gains from DINOv2-S, and at what cost.

python benchmarks/distilling.py student SET --teacher_size 112 [--seconds 60] [FLAGS]
python benchmarks/distilling.py live SET --teacher_size 112 --steps 100 400 [FLAGS]
python benchmarks/distilling.py classifier SET --teacher_size 98 [--student_size 96] [FLAGS]

`student` trains for about so many seconds, `live` compares the two kinds of teacher at equal
steps, and `classifier` teaches MobileNetV3-Small with 20 labels a class. Other flags go to the
student's command. Finished runs are kept. To time the teacher's pass, empty the cache first.
"""

import argparse
from pathlib import Path

import yaml
from adapting import ENCODERS, TEST_FOLDERS, manifest
from common import crl, print_table, rate_of_run, summary

_TRIAL_STEPS, _LABELS_A_CLASS = 60, 20


def percent(found: dict, *names: str) -> list[str]:
    return [f"{100 * found[name]:.1f}" for name in names]


def distil(arguments: argparse.Namespace, name: str, steps: int, *flags: object) -> Path:
    """Return the folder of a finished distillation."""
    root, out = arguments.set, arguments.out / f"{arguments.set.name}-{name}-{steps}"
    data = ["--data", root]
    if arguments.images:
        data = ["--data", manifest(root / "train", arguments.images, out.with_suffix(".csv"))]
        data += ["--test", root / TEST_FOLDERS[root.name]]
    teacher = ["--method.teacher", ENCODERS[arguments.teacher]]
    teacher += ["--method.teacher_size", arguments.teacher_size]
    crl("--method", "distill", *teacher, *data, "--max_steps", steps, "--out", out, *flags)
    return out


def training_seconds(found: dict) -> float:
    return sum(found[f"time/{part}_s"] for part in ("first_step", "input", "views", "model"))


def student(arguments: argparse.Namespace, flags: list[str]) -> None:
    trial = distil(arguments, "trial", _TRIAL_STEPS, *flags)
    batch = yaml.safe_load((trial / "config.yaml").read_text())["batch_size"]
    rows = []
    for seconds in arguments.seconds:
        steps = round(seconds * rate_of_run(trial, _TRIAL_STEPS // 3) / batch)
        found = summary(distil(arguments, "cached", steps, *flags))
        scores = percent(found, "probe/top1", "teacher/probe/top1")
        rows.append([steps, f"{training_seconds(found):.0f} s", *scores])
    print(f"The trial began to train after {summary(trial)['time/start_s']:.0f} s.")
    print_table(["Steps", "Training", "Probe", "Teacher's probe"], rows)


def live(arguments: argparse.Namespace, flags: list[str]) -> None:
    rows = []
    for steps in arguments.steps:
        for kind in ("cached", "live"):
            found = summary(distil(arguments, kind, steps, "--method.live", kind == "live", *flags))
            scores = percent(found, "probe/top1", "fewshot/5")
            rows.append([steps, kind, f"{training_seconds(found):.0f} s", *scores])
    print_table(["Steps", "Teacher", "Training", "Probe", "5-shot"], rows)


def classifier(arguments: argparse.Namespace, flags: list[str]) -> None:
    root, out = arguments.set, arguments.out / arguments.set.name
    train, classes = root / "train", sum(path.is_dir() for path in (root / "train").iterdir())
    labels = manifest(train, _LABELS_A_CLASS * classes, Path(f"{out}-labels.csv"))
    images = manifest(train, arguments.images, Path(f"{out}-images.csv"), labeled=False)
    data = ["--data", labels, "--test", root / TEST_FOLDERS[root.name]]
    teacher, taught = Path(f"{out}-teacher"), Path(f"{out}-taught")
    large = ["--encoder", ENCODERS[arguments.teacher], "--image_size", arguments.teacher_size]
    small = ["--encoder", ENCODERS["mobilenet"], "--image_size", arguments.student_size]
    crl("probe", *data, *large, "--out", teacher)
    teaching = ["--unlabeled", images, "--teacher", teacher]
    crl("finetune", *data, *small, *teaching, "--out", taught, *flags)
    found, names = summary(taught), ("frozen/top1", "finetune/top1", "teacher/top1")
    own, after, theirs = (found[name] for name in names)
    row = [found["step"], *percent(found, *names), f"{(after - own) / (theirs - own):.0%}"]
    print_table(["Steps", "Its own probe", "Taught", "Teacher", "Gap closed"], [row])


def main() -> None:
    parts = {part.__name__: part for part in (student, live, classifier)}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("part", choices=parts)
    parser.add_argument("set", type=Path)
    parser.add_argument("--teacher", choices=ENCODERS, default="dinov2")
    parser.add_argument("--teacher_size", type=int, required=True)
    parser.add_argument("--student_size", type=int, default=96)
    parser.add_argument("--seconds", type=float, nargs="+", default=[60])
    parser.add_argument("--steps", type=int, nargs="+", default=[100, 400, 1600])
    parser.add_argument("--images", type=int, help="The most training images.")
    parser.add_argument("--out", type=Path, default=Path("runs/distilling"))
    arguments, flags = parser.parse_known_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    parts[arguments.part](arguments, flags)


if __name__ == "__main__":
    main()
