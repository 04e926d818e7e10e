"""Views a second on one core, at 32 pixels, from uint8 images in memory to normalised floats.

    python benchmarks/views.py CIFAR10_FOLDER

Everyone crops, flips, jitters and drops colour with the same settings, and has the allocator set
as `crl` sets it.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np
from common import per_second, print_table, take_turns
from PIL import Image

BATCH, SIZE, SCALE, JITTER = 256, 32, (0.3, 1.0), (0.4, 0.4, 0.4, 0.1)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PEERS = ("albumentations", "kornia")
CONTESTANTS = ("crl compiled", "crl", *PEERS, "lightly")


def two_views_of_each(name: str, images: np.ndarray) -> Callable[[], object]:
    import torch

    torch.set_num_threads(1)
    batch = torch.from_numpy(images)
    if name.startswith("crl"):
        from crl_lightning.augment import StandardViews, ViewsConfig
        from crl_lightning.data.sampling.samplers import view_keys
        from crl_lightning.networks import Encoder

        config = ViewsConfig(crop_scale=SCALE, jitter_strength=0.5, grayscale=0.2, blur=0.0)
        views = StandardViews(config, SIZE)
        if name == "crl compiled":
            views.compile()
        normalize, steps = Encoder(torch.nn.Flatten(), SIZE), itertools.count()
        return lambda: normalize(
            views(batch, torch.from_numpy(view_keys(0, 0, next(steps), (2, BATCH))))
        )
    if name == "albumentations":
        import albumentations as A
        import cv2

        cv2.setNumThreads(1)
        crop, colour = A.RandomResizedCrop((SIZE, SIZE), SCALE), A.ColorJitter(*JITTER, p=0.8)
        pipeline = A.Compose(
            [crop, A.HorizontalFlip(), colour, A.ToGray(p=0.2), A.Normalize(MEAN, STD)]
        )
        return lambda: np.stack([pipeline(image=image)["image"] for image in (*images, *images)])
    if name == "kornia":
        import kornia.augmentation as K

        # kornia's faster forms: resampling over slicing, and ColorJitter over ColorJiggle.
        pipeline = torch.nn.Sequential(
            K.RandomResizedCrop((SIZE, SIZE), SCALE, cropping_mode="resample"),
            K.RandomHorizontalFlip(),
            K.ColorJitter(*JITTER, p=0.8),
            K.RandomGrayscale(p=0.2),
            K.Normalize(MEAN, STD),
        )
        return lambda: pipeline(batch.permute(0, 3, 1, 2).repeat(2, 1, 1, 1) / 255)
    from lightly.transforms import SimCLRTransform

    transform = SimCLRTransform(SIZE, cj_strength=0.5, min_scale=SCALE[0], gaussian_blur=0.0)
    pictures = [Image.fromarray(image) for image in images]
    return lambda: torch.stack([view for picture in pictures for view in transform(picture)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of 32-pixel JPEG files")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=CONTESTANTS, help="print this contestant's rate alone")
    arguments = parser.parse_args()
    if arguments.only:
        from crl_lightning.engine.process import reusing_memory

        paths = sorted(arguments.data.rglob("*.jpg"))
        images = np.stack([Image.open(path) for path in paths[:: len(paths) // BATCH][:BATCH]])
        make = two_views_of_each(arguments.only, images)
        with reusing_memory():
            print(per_second(lambda: len(make()), warmup=3, seconds=4))
        return

    rates = take_turns(CONTESTANTS, arguments.rounds, __file__, arguments.data, OMP_NUM_THREADS="1")
    medians = {name: statistics.median(values) for name, values in rates.items()}
    best = max(medians[name] for name in PEERS)
    rows = [[name, f"{rate:,.0f}", f"{rate / best:.1f}x"] for name, rate in medians.items()]
    print_table(["", "views/s", "against the best peer"], rows)


if __name__ == "__main__":
    main()
