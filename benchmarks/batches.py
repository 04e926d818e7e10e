"""Large batches: the loss beside lightly's, its memory, and the cost of gradient caching.

python benchmarks/batches.py [--part loss|memory|caching]
"""

import argparse
import resource
import statistics

from common import per_second, print_table, run, take_turns

WIDTH, CHUNKS = 128, 8
MODELS = {  # encoder, image size, views
    "cpu": [("small_cnn", 32, 8192), ("resnet18", 32, 512)],
    "cuda": [("resnet18", 32, 16384), ("resnet50", 224, 1024)],
}


def device_name() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def peak_bytes(device: str) -> int:
    """On a CPU, the whole process's, Python and torch included."""
    import torch

    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def loss_step(name: str, views: int, device: str):
    import torch

    embeddings = torch.randn(2, views // 2, WIDTH, device=device, requires_grad=True)
    if name == "lightly":
        from lightly.loss import NTXentLoss

        criterion = NTXentLoss(0.2)
    else:
        from crl_lightning.losses import nt_xent

    def step() -> int:
        loss = criterion(*embeddings) if name == "lightly" else nt_xent(embeddings, 0.2)
        torch.autograd.grad(loss, embeddings)[0].sum().item()
        return 1

    return step


def caching(encoder_name: str, size: int, views: int, chunks: int, device: str) -> str:
    """A step's seconds, and the memory that it adds to that of a step on eight views."""
    import torch

    from crl_lightning.engine.process import reusing_memory
    from crl_lightning.losses.precision import has_fast_bf16
    from crl_lightning.methods import SimCLR
    from crl_lightning.networks import build_encoder

    torch.backends.cudnn.benchmark = True
    method = SimCLR(build_encoder(encoder_name, size)).to(device)
    method.encoder.chunk_size = views // chunks
    optimizer = torch.optim.AdamW(method.parameters(), fused=True)
    batch = torch.rand(2, views // 2, 3, size, size, device=device)

    def step(images: int = views) -> int:
        with torch.autocast(device, torch.bfloat16, enabled=has_fast_bf16(device)):
            loss = method.compute_loss(batch[:, :images])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        return 1

    step(4)
    if device == "cuda":
        step()  # cuDNN's search tries algorithms with huge workspaces
        torch.cuda.reset_peak_memory_stats()
        step(4)
    before = peak_bytes(device)
    step()
    added = peak_bytes(device) - before
    with reusing_memory():
        return f"{1 / per_second(step, 1, 2 if device == 'cuda' else 10)} {added}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["loss", "memory", "caching"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    part, device = arguments.part, device_name()
    if arguments.only:
        words = arguments.only.split()
        if part == "loss":
            print(per_second(loss_step(words[0], 8192, device), 2, 3))
        elif part == "memory":
            print(1 / per_second(loss_step("crl", int(words[0]), device), 0, 1), peak_bytes(device))
        else:
            print(caching(words[0], *map(int, words[1:]), device))
        return

    def measure(part: str, *words: object) -> list[float]:
        # glibc then returns what is freed, so that the resident size is what tensors hold.
        variables = {"MALLOC_MMAP_THRESHOLD_": "65536"} if part == "caching" else {}
        only = " ".join(map(str, words))
        output = run(__file__, "--part", part, "--only", only, **variables).output
        return list(map(float, output.split()))

    if part in (None, "loss"):
        rates = take_turns(["crl", "lightly"], arguments.rounds, __file__, "--part", "loss")
        ours, theirs = map(statistics.median, rates.values())
        row = [f"{1e3 / ours:.1f} ms", f"{1e3 / theirs:.1f} ms", f"{ours / theirs:.2f}x"]
        print_table([f"8,192 views on {device}: crl", "lightly", "ratio"], [row])
    if part in (None, "memory"):
        results = {views: measure("memory", views) for views in (8192, 65536)}
        rows = [[f"{n:,}", f"{s:.2f} s", f"{b / 1e9:.2f} GB"] for n, (s, b) in results.items()]
        print_table(["Views", "Loss and gradient", "Peak"], rows)
    if part in (None, "caching"):
        rows = []
        for model in MODELS[device]:
            turns = [measure("caching", *model, n) for n in [1, CHUNKS] * arguments.rounds]
            whole, cached = (
                [statistics.median(values) for values in zip(*turns[first::2], strict=True)]
                for first in (0, 1)
            )
            cells = [f"{s:.3f} s, {b / 1e9:.2f} GB" for s, b in (whole, cached)]
            ratios = [f"{b / a:.2f}x" for a, b in zip(whole, cached, strict=True)]
            rows.append(["{}, {} px, {:,} views".format(*model), *cells, *ratios])
        print_table(["A step", "At once", f"In {CHUNKS} chunks", "Time", "Memory"], rows)


if __name__ == "__main__":
    main()
