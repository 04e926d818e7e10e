"""SimCLR's images a second at 32 pixels: the command line, the bare model, and lightly.

python benchmarks/training.py CIFAR10_FOLDER
"""

import argparse
import contextlib
import csv
import itertools
import statistics
import tempfile
from pathlib import Path

from common import crl, per_second, print_table, run

# encoder: batch, warm-up steps, the command's steps on a CPU
JOBS = {"small_cnn": (256, 10, 720), "resnet18": (128, 3, 33)}
CONTESTANTS = (
    "crl",
    "bare model",
    "lightly plain",
    "lightly tuned",
    "lightly tuned, our allocator",
)
SECONDS = 30


def through_the_cli(data: Path, encoder: str, device: str) -> float:
    """The logged rate after the warm-up. It includes input, views, logging, checks and saving."""
    batch, warmup, steps = JOBS[encoder]
    with tempfile.TemporaryDirectory() as out:
        crl(
            *("--data", data / "train", "--labeled", data / "test", "--out", out, "--devices", 1),
            *("--encoder", encoder, "--batch_size", batch),
            *("--max_steps", steps if device == "cpu" else 2000),
        )
        with open(f"{out}/metrics.csv") as file:
            rows = [row for row in csv.DictReader(file) if row["train/images_per_s"]]
    windows = [
        (int(row["step"]) - int(previous["step"]), float(row["train/images_per_s"]))
        for previous, row in itertools.pairwise(rows)
        if int(previous["step"]) >= warmup
    ]
    return sum(steps for steps, _ in windows) / sum(steps / rate for steps, rate in windows)


def bare_model(encoder: str, device: str) -> float:
    """Forward, loss, backward and AdamW on one fixed batch, with every saving that `crl` has."""
    import torch

    from crl_lightning.losses import nt_xent
    from crl_lightning.networks import build_encoder, projection_head
    from crl_lightning.workflows.hardware import has_fast_bf16, reusing_memory

    batch, warmup, _ = JOBS[encoder]
    backbone = build_encoder(encoder, 32).backbone
    model = torch.nn.Sequential(backbone, projection_head(512, 512, 128)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    views = torch.randn(2 * batch, 3, 32, 32, device=device).to(memory_format=torch.channels_last)

    def step() -> int:
        with torch.autocast(device, torch.bfloat16, enabled=has_fast_bf16(device)):
            loss = nt_xent(model(views).view(2, batch, -1), 0.2)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return batch

    with reusing_memory():
        return per_second(step, warmup, SECONDS)


def lightly(data: Path, encoder: str, device: str, tuned: bool, allocator: bool) -> float:
    """The plain PyTorch loop that lightly documents, with our network and view settings."""
    import torch
    from lightly.data import LightlyDataset
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead
    from lightly.transforms import SimCLRTransform

    from crl_lightning.data.parallel import cores_per_rank
    from crl_lightning.networks import build_encoder
    from crl_lightning.workflows.hardware import reusing_memory

    batch, warmup, _ = JOBS[encoder]
    layout = torch.channels_last if tuned else torch.contiguous_format
    backbone = build_encoder(encoder, 32).backbone
    model = torch.nn.Sequential(backbone, SimCLRProjectionHead(512, 512, 128))
    model = model.to(device, memory_format=layout)
    transform = SimCLRTransform(input_size=32, cj_strength=0.5, min_scale=0.3, gaussian_blur=0.0)
    loader = torch.utils.data.DataLoader(
        LightlyDataset(str(data / "train"), transform=transform),
        batch_size=batch,
        shuffle=True,
        drop_last=True,
        num_workers=max(1, cores_per_rank() - 1),
        persistent_workers=True,
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    criterion = NTXentLoss(temperature=0.2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.06, momentum=0.9, weight_decay=5e-4)

    def step() -> int:
        views = next(batches)[0]
        with torch.autocast(device, torch.bfloat16, enabled=tuned):
            loss = criterion(*(model(view.to(device, memory_format=layout)) for view in views))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return batch

    with reusing_memory() if allocator else contextlib.nullcontext():
        return per_second(step, warmup, SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train/<class>/ and test/<class>/")
    parser.add_argument("--encoder", choices=JOBS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=CONTESTANTS, help="print this contestant's rate alone")
    arguments = parser.parse_args()
    if arguments.only:
        import torch

        device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.backends.cudnn.benchmark = True
        name, data, encoder = arguments.only, arguments.data, arguments.encoder
        if name == "crl":
            print(through_the_cli(data, encoder, device))
        elif name == "bare model":
            print(bare_model(encoder, device))
        else:
            print(lightly(data, encoder, device, "tuned" in name, "allocator" in name))
        return

    for encoder in [arguments.encoder] if arguments.encoder else JOBS:
        rates: dict[str, list[float]] = {name: [] for name in CONTESTANTS}
        for _, name in itertools.product(range(arguments.rounds), CONTESTANTS):
            result = run(__file__, arguments.data, "--encoder", encoder, "--only", name)
            rates[name].append(float(result.output))
        ours, rows = statistics.median(rates["crl"]), []
        for name, values in rates.items():
            rate = statistics.median(values)
            rows.append(
                [
                    name,
                    f"{rate:,.0f}",
                    f"{min(values):,.0f} to {max(values):,.0f}",
                    f"{ours / rate:.2f}x",
                ]
            )
        print_table(
            [f"{encoder}, batch {JOBS[encoder][0]}", "images/s", "range", "crl's ratio"], rows
        )


if __name__ == "__main__":
    main()
