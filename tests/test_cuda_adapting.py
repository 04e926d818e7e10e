"""Adapting a published model on GPUs, real or emulated."""

import pytest
import torch

import crl_lightning as crl
from tests.adapting import published_vit
from tests.gpus import needs_gpus, waits_between
from tests.support import checkpoint_of

pytestmark = [*needs_gpus(1), pytest.mark.usefixtures("brisk")]


def test_an_adaptation_in_chunks_keeps_a_blend_and_the_host_never_waits(photos, tmp_path):
    watcher, waits = waits_between(3, 4)
    run = crl.pretrain(
        data=photos,
        out=tmp_path / "run",
        encoder=published_vit(tmp_path / "model", blind=True),
        image_size=8,
        batch_size=8,
        max_steps=6,
        devices=1,
        callbacks=[watcher],
        trainer={"accelerator": "cuda", "chunk_size": 8, "progress": False},
        wandb={"mode": "disabled"},
    )
    assert waits == [[]] and run.summary["kept"] == "blend"
    kept, name = checkpoint_of(run)["kept"], "backbone.blocks.1.mlp.fc2.weight"
    expected = run.state.encoder.untrained[name].lerp(kept["end"][name], kept["share"])
    assert torch.equal(run.state.encoder_weights[name], expected)
