"""SimCLR's images a second through the command line, for the bare model, and with lightly.

python benchmarks/training.py CIFAR10_FOLDER
python benchmarks/training.py FLOWERS_FOLDER --job photos
"""

import argparse
import contextlib
import itertools
from pathlib import Path
from typing import NamedTuple

from common import logged_rate, per_second, print_rates, take_turns


class Job(NamedTuple):
    encoder: str
    size: int
    batch: int
    warmup: int
    cpu_steps: int  # of the command


JOBS = {
    "small_cnn": Job("small_cnn", 32, 256, 10, 720),
    "resnet18": Job("resnet18", 32, 128, 3, 33),
    "photos": Job("resnet18", 224, 32, 3, 50),
}
CONTESTANTS = (
    "crl",
    "bare model",
    "lightly plain",
    "lightly tuned",
    "lightly tuned, our allocator",
)
SECONDS = 30


def through_the_cli(data: Path, job: Job, device: str) -> float:
    encoder, size, batch, warmup, steps = job
    split = (data / "test").exists()
    sources = ["--data", data / "train", "--labeled", data / "test"] if split else ["--data", data]
    return logged_rate(
        warmup,
        *(*sources, "--encoder", encoder, "--image_size", size, "--batch_size", batch),
        *("--max_steps", steps if device == "cpu" else 2000),
    )


def bare_model(job: Job, device: str) -> float:
    """Forward, loss, backward and AdamW on one fixed batch, with every saving that `crl` has."""
    import torch

    from crl_lightning.losses import nt_xent
    from crl_lightning.losses.precision import has_fast_bf16
    from crl_lightning.networks import build_encoder, projection_head
    from crl_lightning.workflows.hardware import reusing_memory

    encoder, size, batch, warmup, _ = job
    backbone = build_encoder(encoder, size).backbone
    model = torch.nn.Sequential(backbone, projection_head(512, 512, 128)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    views = torch.randn(2 * batch, 3, size, size, device=device).to(
        memory_format=torch.channels_last
    )

    def step() -> int:
        with torch.autocast(device, torch.bfloat16, enabled=has_fast_bf16(device)):
            loss = nt_xent(model(views).view(2, batch, -1), 0.2)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return batch

    with reusing_memory():
        return per_second(step, warmup, SECONDS)


def lightly(data: Path, job: Job, device: str, tuned: bool, allocator: bool) -> float:
    """The plain PyTorch loop that lightly documents, with our network and view settings."""
    import torch
    from lightly.data import LightlyDataset
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead
    from lightly.transforms import SimCLRTransform

    from crl_lightning.augment import ViewsConfig
    from crl_lightning.data.parallel import cores_per_rank
    from crl_lightning.networks import build_encoder
    from crl_lightning.workflows.hardware import reusing_memory

    encoder, size, batch, warmup, _ = job
    layout = torch.channels_last if tuned else torch.contiguous_format
    backbone = build_encoder(encoder, size).backbone
    model = torch.nn.Sequential(backbone, SimCLRProjectionHead(512, 512, 128))
    model = model.to(device, memory_format=layout)
    views = ViewsConfig().for_size(size)
    transform = SimCLRTransform(
        size,
        cj_strength=views.jitter_strength,
        min_scale=views.crop_scale[0],
        gaussian_blur=views.blur,
    )
    loader = torch.utils.data.DataLoader(
        LightlyDataset(
            str(data / "train" if (data / "train").exists() else data), transform=transform
        ),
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
    parser.add_argument("data", type=Path, help="class folders, or those under train/ and test/")
    parser.add_argument("--job", choices=JOBS, help="by default both at 32 pixels")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=CONTESTANTS, help="print this contestant's rate alone")
    arguments = parser.parse_args()
    if arguments.only:
        import torch

        device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.backends.cudnn.benchmark = True
        name, data, job = arguments.only, arguments.data, JOBS[arguments.job]
        if name == "crl":
            print(through_the_cli(data, job, device))
        elif name == "bare model":
            print(bare_model(job, device))
        else:
            print(lightly(data, job, device, "tuned" in name, "allocator" in name))
        return

    for title in [arguments.job] if arguments.job else ["small_cnn", "resnet18"]:
        rates = take_turns(CONTESTANTS, arguments.rounds, __file__, arguments.data, "--job", title)
        print_rates(f"{title}, batch {JOBS[title].batch}", rates)


if __name__ == "__main__":
    main()
