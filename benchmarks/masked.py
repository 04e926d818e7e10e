"""The masked autoencoder's images a second: by the command line, bare, and with lightly.

python benchmarks/masked.py CIFAR10_FOLDER
"""

import argparse
import itertools
from pathlib import Path

from common import bare_rate, logged_rate, per_second, print_rates, take_turns

SIZE, BATCH, WARMUP, SECONDS, CPU_STEPS = 32, 256, 3, 15, 80
CONTESTANTS = ("crl", "bare model", "lightly plain", "lightly tuned", "lightly tuned, unfused")


def our_method(device: str):
    from crl_lightning.methods import Masked
    from crl_lightning.networks import build_encoder

    network = Masked.default_network(SIZE, device)
    return Masked(build_encoder(network["encoder"], SIZE, args=network["encoder_args"])), network


def bare_model(device: str) -> float:
    import torch

    method, views = our_method(device)[0], torch.rand(1, BATCH, 3, SIZE, SIZE, device=device)
    return bare_rate(method, lambda: method.compute_loss(views), BATCH, device, WARMUP, SECONDS)


def lightly(data: Path, device: str, tuned: bool, unfused: bool) -> float:
    """lightly's parts in a plain PyTorch loop, with our encoder, decoder sizes and crops."""
    import timm
    import torch
    from lightly.data import LightlyDataset
    from lightly.models import modules, utils
    from lightly.transforms import MAETransform

    from crl_lightning.data.processes.parallel import cores_per_rank

    ours, network = our_method(device)
    timm.layers.set_fused_attn(not unfused)
    name, args = network["encoder"].removeprefix("timm:"), network["encoder_args"]
    vit = timm.create_model(name, img_size=SIZE, num_classes=0, **args)
    patches, blocks = vit.patch_embed.num_patches, ours.decoder.blocks
    width, heads = ours.decoder.embed.out_features, blocks[0].attn.num_heads
    encoder, embed, decoder, predict = model = torch.nn.ModuleList(
        [
            modules.MaskedVisionTransformerTIMM(vit=vit),
            torch.nn.Linear(vit.embed_dim, width),
            modules.MaskedVisionTransformerDecoderTIMM(patches, width, len(blocks), heads),
            torch.nn.Linear(width, 3 * ours.patch**2),
        ]
    ).to(device)
    loader = torch.utils.data.DataLoader(
        LightlyDataset(str(data / "train"), transform=MAETransform(SIZE, min_scale=0.3)),
        batch_size=BATCH,
        shuffle=True,
        drop_last=True,
        num_workers=max(1, cores_per_rank() - 1),
        persistent_workers=True,
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.5e-4, fused=tuned or None)

    def step() -> int:
        images = next(batches)[0][0].to(device)
        kept, hidden = utils.random_token_mask((BATCH, patches + 1), 0.75, device=device)
        with torch.autocast(device, torch.bfloat16, enabled=tuned):
            seen = embed(encoder.encode(images=images, idx_keep=kept))
            tokens = utils.set_at_index(seen.new_zeros(BATCH, patches + 1, width), kept, seen)
            guesses = predict(utils.get_at_index(decoder(tokens, idx_mask=hidden), hidden))
            targets = utils.get_at_index(utils.patchify(images, ours.patch), hidden - 1)
            loss = torch.nn.functional.mse_loss(guesses, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return BATCH

    return per_second(step, WARMUP, SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="class folders under train/ and test/")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=CONTESTANTS, help="print this contestant's rate alone")
    arguments = parser.parse_args()
    if name := arguments.only:
        import torch

        device = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "crl":
            flags = ["--method", "masked", "--image_size", SIZE, "--batch_size", BATCH]
            steps = CPU_STEPS if device == "cpu" else 2000
            print(logged_rate(WARMUP, "--data", arguments.data, "--max_steps", steps, *flags))
        elif name == "bare model":
            print(bare_model(device))
        else:
            print(lightly(arguments.data, device, "tuned" in name, "unfused" in name))
        return
    print_rates("masked", take_turns(CONTESTANTS, arguments.rounds, __file__, arguments.data))


if __name__ == "__main__":
    main()
