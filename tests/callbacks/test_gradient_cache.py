import pytest
import pytorch_lightning as pl
import torch

from crl_lightning.augment import ViewsConfig
from crl_lightning.callbacks import GradientCache, gradient_cache
from crl_lightning.data import UnlabeledDataModule
from crl_lightning.methods import LatentClass, SimCLR
from crl_lightning.optim import OptimizerConfig
from tests.support import plain_trainer, tiny_encoder, write_classes


def train(source, callbacks, method_class=SimCLR, views=None, **options):
    optimizer = OptimizerConfig("sgd", lr=0.1, lr_scaling="none")
    method = method_class(tiny_encoder(norm=False), optimizer, **options)
    data = method.datamodule(source, image_size=8, batch_size=14, views=views, workers=0)
    sizes = []
    method.encoder.backbone.register_forward_hook(lambda _, __, out: sizes.append(len(out)))
    plain_trainer(max_steps=3, callbacks=callbacks).fit(method, data)
    return method, max(sizes)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((16, 16), {}),
        ((150, 140), {}),  # cropped on the host
        ((16, 16), {"views": ViewsConfig(enabled=False)}),
        ((150, 140), {"method_class": LatentClass, "negatives": 1, "block_size": 2}),
    ],
)
def test_chunks_train_the_same_model_as_the_whole_batch(tmp_path, size, options):
    source = write_classes(tmp_path, {"a": 12, "b": 12}, size=size)
    whole, _ = train(source, [], **options)
    chunked, largest = train(source, [GradientCache(6)], **options)
    assert largest == 6
    torch.testing.assert_close(chunked.state_dict(), whole.state_dict(), rtol=1e-3, atol=1e-5)
    assert chunked.encoder.chunk_size is None


def test_the_chunk_size_follows_the_memory_and_a_resume_keeps_it(photos, tmp_path, monkeypatch):
    largest = {}
    for room in (1e9, 130_000, 70_000, 0):
        monkeypatch.setattr(gradient_cache, "_room", lambda _, room=room: room)
        method, largest[room] = train(photos, [GradientCache()])
    assert list(largest.values()) == [28, 14, 7, 4]

    method.trainer.save_checkpoint(tmp_path / "a.ckpt")
    monkeypatch.undo()
    seen = pl.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, module, *__: largest.update(resumed=module.encoder.chunk_size)
    )
    data = UnlabeledDataModule(photos, image_size=8, batch_size=14)
    trainer = plain_trainer(max_steps=4, callbacks=[GradientCache(), seen])
    trainer.fit(method, data, ckpt_path=tmp_path / "a.ckpt")
    assert largest["resumed"] == 4
