"""Adapting a published model on GPUs, real or emulated."""

import pytest
import pytorch_lightning as pl
import torch

import crl_lightning as crl
from tests.adapting import published_vit
from tests.gpus import host_waits, needs_gpus
from tests.support import checkpoint_of

pytestmark = [*needs_gpus(1), pytest.mark.usefixtures("brisk")]


def test_an_adaptation_in_chunks_keeps_a_blend_and_the_host_never_waits(photos, tmp_path):
    watching, waits = host_waits(), []

    def watch(trainer, *_):
        if trainer.global_step == 3:
            waits.append(watching.__enter__())
        elif trainer.global_step == 4:
            watching.__exit__(None, None, None)

    run = crl.pretrain(
        data=photos,
        out=tmp_path / "run",
        encoder=published_vit(tmp_path / "model", blind=True),
        image_size=8,
        batch_size=8,
        max_steps=6,
        devices=1,
        callbacks=[pl.callbacks.LambdaCallback(on_train_batch_end=watch)],
        trainer={"accelerator": "cuda", "chunk_size": 8, "progress": False},
        wandb={"mode": "disabled"},
    )
    assert waits == [[]] and run.summary["kept"] == "blend"
    kept, name = checkpoint_of(run)["kept"], "backbone.blocks.1.mlp.fc2.weight"
    expected = run.state.encoder.untrained[name].lerp(kept["end"][name], kept["share"])
    assert torch.equal(run.state.encoder_weights[name], expected)
