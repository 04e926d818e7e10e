"""An estimate of SimCLR's rate on 8 to 256 GPUs, from one GPU's rate and the bytes exchanged.

python benchmarks/scaling.py IMAGES_A_SECOND --encoder resnet50 --image_size 224 --batch 256

The collectives of a step are counted from the model. The links' speeds are assumptions. The result
is an upper bound: synchronised BatchNorm also has slower kernels, and makes the host wait.
"""

import argparse
import math

from common import print_table

GPUS, GPUS_A_NODE, OUTPUT = (8, 16, 32, 64, 128, 256), 8, 128


def exchanged(encoder: str, size: int) -> tuple[int, int]:
    """The bytes of the gradient, and the number of BatchNorm layers."""
    from crl_lightning.methods import SimCLR
    from crl_lightning.networks import build_encoder
    from crl_lightning.networks.batchnorm import batch_norms

    method = SimCLR(build_encoder(encoder, size))
    return sum(weight.nbytes for weight in method.parameters()), len(batch_norms(method))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rate", type=float, help="one GPU's train/images_per_s")
    parser.add_argument("--encoder", default="resnet50")
    parser.add_argument("--image_size", type=int, default=224)
    parser.add_argument("--batch", type=int, default=256, help="images a step on each GPU")
    parser.add_argument("--within", type=float, default=200, help="GB/s of a ring within a node")
    parser.add_argument("--between", type=float, default=25, help="GB/s of a ring between nodes")
    parser.add_argument("--latency", type=float, default=15, help="microseconds a doubling")
    parser.add_argument("--tflops", type=float, default=30, help="of fp32 products, for the loss")
    given = parser.parse_args()
    gradient, norms = exchanged(given.encoder, given.image_size)
    step, views, rows = given.batch / given.rate, 2 * given.batch, []
    for gpus in GPUS:
        speed = 1e9 * (given.within if gpus <= GPUS_A_NODE else given.between)
        ring, latency = (gpus - 1) / gpus / speed, 1e-6 * given.latency * math.log2(gpus)
        embeddings = 4 * OUTPUT * views * gpus  # gathered once, and their gradient summed once
        costs = [
            2 * gradient * ring,  # not hidden: BatchNorm's collectives queue behind it
            3 * embeddings * ring + 2 * latency,
            (2 * norms + 3) * latency,  # with DDP's buffers, and the flags to save and to stop
            6 * OUTPUT * views**2 * (gpus - 1) / (1e12 * given.tflops),
        ]
        total = step + sum(costs)
        rows.append([gpus, f"{embeddings / 1e6:.0f} MB", *(f"{1e3 * cost:.1f}" for cost in costs)])
        rows[-1] += [f"{gpus * given.batch / total:,.0f}", f"{step / total:.0%}"]
    print(f"A step takes {1e3 * step:.1f} ms, with {gradient / 1e6:.0f} MB of gradient", end=" ")
    print(f"and {norms} BatchNorm layers. Added milliseconds, as an estimate:\n")
    parts = ["gradient", "negatives", "small collectives", "loss"]
    print_table(["GPUs", "embeddings", *parts, "images/s", "efficiency"], rows)


if __name__ == "__main__":
    main()
