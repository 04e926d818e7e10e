"""SimCLR's images a second through the command line, for the bare model, and with lightly.

python benchmarks/training.py CIFAR10_FOLDER
python benchmarks/training.py FLOWERS_FOLDER --job photos
"""

import argparse
import contextlib
from pathlib import Path
from typing import NamedTuple

from common import bare_rate, logged_rate, per_second, print_rates, take_turns
from peer import FOR_TWO_CORES, Peer, lightly_step


class Job(NamedTuple):
    encoder: str
    size: int
    batch: int
    warmup: int
    steps: int  # of the command
    seconds: float = 30  # of the others
    compiled: bool = False


JOBS = {
    "small_cnn": Job("small_cnn", 32, 256, 10, 390, 15),
    "resnet18": Job("resnet18", 32, 128, 3, 33),
    "photos": Job("resnet18", 224, 32, 3, 50),
    "gpu_resnet18": Job("resnet18", 32, 512, 30, 500, 5, compiled=True),
    "gpu_resnet50": Job("resnet50", 224, 256, 10, 100, 5, compiled=True),
    # Only to see that the two above run.
    "emulated_resnet18": Job("resnet18", 32, 8, 1, 3, 1, compiled=True),
    "emulated_resnet50": Job("resnet50", 64, 4, 1, 3, 1, compiled=True),
}
PEERS = {
    "lightly plain": {},
    "lightly tuned": {"bf16": True},
    "lightly in memory": {"bf16": True, "one_pass": True, "in_memory": True},
    "lightly for two cores": FOR_TWO_CORES,
}
CONTESTANTS = ("crl", "bare model", *PEERS)


def through_the_cli(data: Path, job: Job) -> float:
    split = (data / "test").exists()
    sources = ["--data", data / "train", "--labeled", data / "test"] if split else ["--data", data]
    return logged_rate(
        job.warmup,
        *(*sources, "--encoder", job.encoder, "--image_size", job.size, "--batch_size", job.batch),
        *("--max_steps", job.steps, "--optimizer.name", "adamw", "--trainer.compile", job.compiled),
        # So short a run on a GPU would be mostly checks, and decoding for the first time.
        *["--monitor.enabled", "false", "--trainer.cache", "true"] * job.compiled,
    )


def bare_model(job: Job, device: str) -> float:
    import torch

    from crl_lightning.losses import nt_xent
    from crl_lightning.networks import build_encoder, projection_head

    encoder = build_encoder(job.encoder, job.size)
    model = torch.nn.Sequential(encoder.backbone, projection_head(encoder.width, None, 128))
    if job.compiled:
        encoder.compile(mode="reduce-overhead")
    views = torch.randn(2 * job.batch, 3, job.size, job.size, device=device)
    views = views.to(memory_format=torch.channels_last)

    def loss() -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return nt_xent(model(views).view(2, job.batch, -1), 0.2)

    return bare_rate(model, loss, job.batch, device, job.warmup, job.seconds)


def lightly(data: Path, job: Job, device: str, options: dict) -> float:
    """With our network and view settings and, if it is tuned, our setting of the allocator."""
    from crl_lightning.augment import ViewsConfig
    from crl_lightning.engine.process import reusing_memory
    from crl_lightning.networks import build_encoder

    peer = Peer(job.batch, crop=ViewsConfig().for_size(job.size).crop_scale[0], **options)
    backbone = build_encoder(job.encoder, job.size).backbone
    step = lightly_step(backbone, data, job.size, peer, device)
    with reusing_memory() if options else contextlib.nullcontext():
        return per_second(step, job.warmup, job.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="class folders, or those under train/ and test/")
    parser.add_argument("--job", choices=JOBS, help="by default both at 32 pixels on a CPU")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=CONTESTANTS, help="print this contestant's rate alone")
    arguments = parser.parse_args()
    if arguments.only:
        import torch

        device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.backends.cudnn.benchmark = True
        name, data, job = arguments.only, arguments.data, JOBS[arguments.job]
        if name == "crl":
            print(through_the_cli(data, job))
        elif name == "bare model":
            print(bare_model(job, device))
        else:
            print(lightly(data, job, device, PEERS[name]))
        return

    for title in [arguments.job] if arguments.job else ["small_cnn", "resnet18"]:
        rates = take_turns(CONTESTANTS, arguments.rounds, __file__, arguments.data, "--job", title)
        print_rates(f"{title}, batch {JOBS[title].batch}", rates)


if __name__ == "__main__":
    main()
