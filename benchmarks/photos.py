"""Views a second on one core at 224 pixels, from JPEG files to a batch.

    python benchmarks/photos.py FLOWERS_FOLDER

The peers do all their work on the host: decode once, and for each of two views crop, flip, jitter,
grey, blur and normalise, by SimCLR's settings. `crl`'s host only decodes and crops, so its device's
share is timed too. Everyone has the allocator set as `crl` sets it.
"""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import per_second, print_table, take_turns

BATCH, SIZE = 32, 224
CONTESTANTS = (
    "crl host, cached",
    "crl host, uncached",
    "crl device",
    "crl device, compiled",
    "albumentations",
    "lightly",
)


def ours(name: str, data: Path) -> Callable[[], int]:
    import torch
    from pytorch_lightning.utilities import move_data_to_device

    from crl_lightning.data import UnlabeledDataModule
    from crl_lightning.data.indexing.data_index import open_index
    from crl_lightning.networks import Encoder

    data_index = open_index(data)  # without its labels every image trains, as with the peers
    data_index = replace(data_index, labels=np.full(len(data_index), -1), classes=[])
    module = UnlabeledDataModule(
        data_index, image_size=SIZE, batch_size=BATCH, workers=0, preload=False
    )
    view_loader = module.view_loader
    if name == "crl host, cached":
        assert view_loader.store.keep_on_disk(data_index.name, data_index.contents)
    loader = module.train_dataloader()

    def epochs():
        for epoch in itertools.count():
            loader.sampler.set_epoch(epoch)
            yield from loader

    batches = epochs()
    if "host" in name:
        return lambda: len(next(batches).inputs)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    normalize = Encoder(torch.nn.Flatten(), SIZE).to(device)
    ready = itertools.cycle([move_data_to_device(next(batches), device) for _ in range(4)])
    if "compiled" in name:
        module.compile()
    return lambda: len(normalize(view_loader.on_device(next(ready)))[:, 0].tolist())


def peer(name: str, data: Path) -> Callable[[], int]:
    import torch

    paths = itertools.cycle(map(str, sorted(data.rglob("*.jpg"))))
    if name == "lightly":
        from lightly.transforms import SimCLRTransform
        from torchvision.datasets.folder import pil_loader

        transform = SimCLRTransform(SIZE)
        return lambda: len(
            torch.stack([view for _ in range(BATCH) for view in transform(pil_loader(next(paths)))])
        )
    import albumentations as A
    import cv2

    cv2.setNumThreads(1)
    pipeline = A.Compose(
        [
            A.RandomResizedCrop((SIZE, SIZE), (0.08, 1.0)),
            A.HorizontalFlip(),
            A.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8),
            A.ToGray(p=0.2),
            A.GaussianBlur((23, 23), (0.1, 2.0), p=0.5),
            A.Normalize(),
        ]
    )

    def step() -> int:
        images = (cv2.imread(next(paths), cv2.IMREAD_COLOR_RGB) for _ in range(BATCH))
        return len(np.stack([pipeline(image=image)["image"] for image in images for _ in range(2)]))

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of JPEG photos")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=CONTESTANTS, help="print this contestant's rate alone")
    arguments = parser.parse_args()
    if name := arguments.only:
        from crl_lightning.engine.process import reusing_memory

        step = (ours if name.startswith("crl") else peer)(name, arguments.data)
        epoch = len(list(arguments.data.rglob("*.jpg"))) // BATCH
        with reusing_memory():
            print(per_second(step, warmup=epoch, seconds=5))
        return

    with tempfile.TemporaryDirectory() as cache:
        variables = {"OMP_NUM_THREADS": "1", "CRL_CACHE_DIR": cache}
        rates = take_turns(CONTESTANTS, arguments.rounds, __file__, arguments.data, **variables)
    best = statistics.median(rates["albumentations"])
    rows = [
        [name, f"{rate:,.0f}", f"{min(values):,.0f} to {max(values):,.0f}", f"{rate / best:.2f}x"]
        for name, values in rates.items()
        for rate in [statistics.median(values)]
    ]
    print_table(["", "views/s", "range", "against albumentations"], rows)


if __name__ == "__main__":
    main()
