"""SimCLR with lightly's parts, in the plain PyTorch loop that it documents."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Peer(NamedTuple):
    """The defaults are those of lightly's CIFAR-10 benchmark."""

    batch: int = 128
    temperature: float = 0.5
    optimizer: str = "sgd"
    lr: float = 0.06
    warmup: float = 0.0
    crop: float = 0.08
    view_size: int | None = None
    bf16: bool = False  # with channels-last
    one_pass: bool = False  # for both views
    in_memory: bool = False  # whether the files are decoded once
    threads: int | None = None
    workers: int | None = None


# torch's second thread and the loader would otherwise fight over a core.
FOR_TWO_CORES = {"bf16": True, "one_pass": True, "in_memory": True, "threads": 1, "workers": 2}


def lightly_step(backbone, data: Path, size: int, peer: Peer, device: str) -> Callable[..., int]:
    """A function that trains on one batch, at that share of the schedule, and returns its size."""
    import torch
    from lightly.data import LightlyDataset
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead
    from lightly.transforms import SimCLRTransform

    from crl_lightning.augment import ViewsConfig
    from crl_lightning.data.processes.parallel import cores_per_rank
    from crl_lightning.losses.precision import has_fast_bf16

    torch.set_num_threads(peer.threads or torch.get_num_threads())
    layout = torch.channels_last if peer.bf16 else torch.contiguous_format
    model = torch.nn.Sequential(backbone, SimCLRProjectionHead(512, 512, 128))
    model = model.to(device, memory_format=layout)
    views = ViewsConfig().for_size(size)
    transform = SimCLRTransform(
        peer.view_size or size,
        cj_strength=views.jitter_strength,
        min_scale=peer.crop,
        gaussian_blur=views.blur,
    )
    dataset = LightlyDataset(str(data / "train" if (data / "train").exists() else data), transform)
    if peer.in_memory:
        folder = dataset.dataset
        folder.loader = {path: folder.loader(path) for path, _ in folder.samples}.__getitem__
    workers = max(1, cores_per_rank() - 1) if peer.workers is None else peer.workers
    loader = torch.utils.data.DataLoader(
        dataset,
        batch_size=peer.batch,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=device == "cuda",
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    criterion = NTXentLoss(peer.temperature)
    if peer.optimizer == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), peer.lr, momentum=0.9, weight_decay=5e-4)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), peer.lr, weight_decay=0.05, fused=True)

    def step(done: float = 0.5) -> int:
        falling = (1 + math.cos(math.pi * max(0, done - peer.warmup) / (1 - peer.warmup))) / 2
        rising = done / peer.warmup if peer.warmup else 1
        optimizer.param_groups[0]["lr"] = peer.lr * min(rising, falling)
        pair = [view.to(device, non_blocking=True) for view in next(batches)[0]]
        with torch.autocast(device, torch.bfloat16, enabled=peer.bf16 and has_fast_bf16(device)):
            if peer.one_pass:
                embeddings = model(torch.cat(pair).to(memory_format=layout)).chunk(2)
            else:
                embeddings = [model(view.to(memory_format=layout)) for view in pair]
        criterion(*(each.float() for each in embeddings)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return peer.batch

    return step
