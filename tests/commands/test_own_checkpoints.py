"""Checkpoints of this package's modules from the user's own Trainer."""

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

import crl_lightning as crl
from crl_lightning.data import SupervisedDataModule, UnlabeledDataModule
from crl_lightning.data.splitting.record import Role
from crl_lightning.methods import FineTune, SimCLR
from crl_lightning.networks import build_encoder
from tests.support import QUICK, TinyNet, plain_trainer, same_weights, tiny_encoder

pytestmark = pytest.mark.usefixtures("brisk")
FP32 = {"trainer": QUICK["trainer"] | {"precision": "32-true"}}


def fitted(module, data, path, steps=2, **options):
    trainer = plain_trainer(max_steps=steps)
    trainer.fit(module, data, **options)
    trainer.save_checkpoint(path)
    return path


def test_a_pretraining_serves_in_probe_embed_and_export(photos, tmp_path):
    encoder = build_encoder("small_cnn", 16)
    first = {name: weight.clone() for name, weight in encoder.state_dict().items()}
    data = UnlabeledDataModule(photos, image_size=16, batch_size=16)
    begun = fitted(SimCLR(encoder, temperature=0.3), data, tmp_path / "a.ckpt")
    method = SimCLR(build_encoder("small_cnn", 16), temperature=0.3)
    path = fitted(method, data, tmp_path / "b.ckpt", 4, ckpt_path=begun)
    trained, untrained = crl.Run(path).source().encoders()
    assert same_weights(trained.state_dict(), method.encoder.state_dict())
    assert same_weights(untrained.state_dict(), first)

    probe = crl.probe(path, data=photos, out=tmp_path / "probe", **QUICK)
    assert "your own Trainer" in probe.summary["certificate/withheld"]
    tested = probe.state.split.hashes[probe.state.split.roles == Role.TEST]
    assert len(tested)
    assert not np.isin(tested, data.corpus.data.hashes[data.corpus.pretrain_rows]).any()
    assert probe.source().method["temperature"] == 0.3

    with np.load(crl.embed(path, data=photos, out=tmp_path / "e.npz", **FP32)) as file:
        image = crl.load(path)[1](str(file["paths"][0]))
        expected = method.eval()(image[None])[0].detach()
        np.testing.assert_allclose(file["embeddings"][0], expected, atol=1e-5)
    assert crl.export(path, out=tmp_path / "e.safetensors").exists()  # which checks itself
    assert SimCLR.load_from_checkpoint(path, encoder=trained, weights_only=True).temperature == 0.3


def test_a_fine_tuning_of_the_users_module_predicts_even_from_weights_alone(photos, tmp_path):
    data = SupervisedDataModule(photos, image_size=8, batch_size=16)
    module, keeper = (
        FineTune(tiny_encoder(width=4), 3),
        ModelCheckpoint(tmp_path, save_weights_only=True),
    )
    plain_trainer(max_epochs=1, enable_checkpointing=True, callbacks=[keeper]).fit(module, data)
    path, out = keeper.best_model_path, tmp_path / "p.csv"
    with pytest.raises(crl.UserError, match="Pass the same kind of module"):
        crl.predict(path, data=photos, out=out, **FP32)
    crl.predict(path, data=photos, out=out, encoder=TinyNet(width=4), **FP32)
    assert len(out.read_text().splitlines()) == 91
    assert torch.equal(crl.Run(path).classifier.head.weight, module.head.weight)
    assert crl.Run(path).state.split.used_labels


def test_arguments_that_are_objects_leave_the_checkpoint_safe_to_load(photos, tmp_path):
    args = {"patch_size": 4, "depth": 1, "act_layer": torch.nn.SiLU}
    encoder = build_encoder("timm:test_vit", 8, args=args)
    data = UnlabeledDataModule(photos, image_size=8, batch_size=16)
    path = fitted(SimCLR(encoder), data, tmp_path / "a.ckpt")
    assert same_weights(crl.Run(path).encoder(encoder.backbone).state_dict(), encoder.state_dict())
