"""The private names in `_compat` still exist, and mean what it takes them to."""

import inspect
import json
import signal
from types import SimpleNamespace
from unittest.mock import create_autospec

import jsonargparse
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader

from crl_lightning import _compat
from tests.support import Recorder, plain_trainer


class Counting(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        self.log("value", batch[0], on_epoch=True)
        return self.weight * batch[0]

    def configure_optimizers(self):
        self.loader = _compat.train_loader(self.trainer)
        return torch.optim.SGD(self.parameters())


def test_only_a_fused_optimiser_unscales_in_its_step():
    for fused in (False, True):
        optimizer = torch.optim.AdamW(Counting().parameters(), fused=fused)
        assert _compat.unscales_in_its_step(optimizer) == fused


def test_the_loops_counters_and_limit(tmp_path):
    module, loader = Counting(), DataLoader(torch.arange(3.0))
    assert _compat.attached_trainer(module) is None

    def start(trainer, *_):
        _compat.set_max_steps(trainer, 4)

    def save(trainer, *_):
        trainer.save_checkpoint(tmp_path / "last.ckpt")

    hooks = pl.callbacks.LambdaCallback(on_train_start=start, on_train_batch_end=save)
    trainer = plain_trainer(max_steps=9, callbacks=hooks)
    trainer.fit(module, loader)
    assert _compat.attached_trainer(module) is trainer and module.loader is loader
    assert _compat.batches_begun(trainer) == trainer.global_step == 4

    checkpoint = torch.load(tmp_path / "last.ckpt")
    loop = checkpoint["loops"]["fit_loop"]
    loop["epoch_progress"]["total"]["started"] = 1
    _compat.mend_epoch_progress(checkpoint)
    assert loop["epoch_progress"]["total"]["started"] == 2

    module.automatic_optimization = False
    _compat.count_manual_step(trainer)
    assert trainer.global_step == 1


def test_logging_can_be_taken_over_and_given_back():
    trainer, steps, epochs = (
        plain_trainer(max_epochs=1, logger=Recorder(), log_every_n_steps=1),
        [],
        [],
    )

    def after_batch():
        steps.append(_compat.step_values(trainer, forget=True))
        assert _compat.step_values(trainer) == {}

    with _compat.taking_over_logging(trainer, after_batch, epochs.append):
        trainer.fit(Counting(), DataLoader(torch.tensor([1.0, 3.0])))
    assert steps == [{"value_step": 1}, {"value_step": 3}] and epochs == [{"value_epoch": 2}]
    assert trainer.logger.rows == []
    trainer.fit_loop.max_epochs = 2
    trainer.fit(Counting(), DataLoader(torch.tensor([5.0])))
    assert [row["value_step"] for row in trainer.logger.rows if "value_step" in row] == [5]


def test_lightning_calls_the_signal_hooks_that_are_disabled():
    source = inspect.getsource(pl.Trainer) + inspect.getsource(pl.loops.training_epoch_loop)
    assert "_signal_connector.register_signal_handlers()" in source
    assert "self._broadcast_sigterm_tensor()" in source
    handlers = []
    note = pl.callbacks.LambdaCallback(
        on_train_start=lambda *_: handlers.append(signal.getsignal(signal.SIGTERM))
    )
    trainer = plain_trainer(max_steps=1, callbacks=note)
    _compat.disable_signal_handling(trainer)
    trainer.fit(Counting(), DataLoader(torch.ones(1)))
    assert handlers == [signal.getsignal(signal.SIGTERM)]


def test_lightning_builds_ddp_plainly_in_the_group_whose_store_is_found():
    strategy, store = pl.strategies.DDPStrategy(static_graph=True), dist.HashStore()
    strategy.model = Counting()
    _compat.build_ddp_plainly(strategy)
    assert "self._setup_model(self.model)" in inspect.getsource(type(strategy).configure_ddp)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert strategy._setup_model(strategy.model).static_graph
        before = store.num_keys()
        _compat.default_store().set("key", "value")
        assert store.num_keys() == before + 1
    finally:
        dist.destroy_process_group()


def test_batch_norm_takes_any_shape_and_gives_its_gradients():
    layer = _compat.AnyShapeBatchNorm(3).eval()
    assert isinstance(torch.nn.BatchNorm2d(3), _compat.BatchNorm)
    x, gradient = torch.randn(2, 3, 2, 2, 2, 2, requires_grad=True), torch.randn(2, 3, 2, 2, 2, 2)
    mean, variance = layer.running_mean.normal_(), layer.running_var.uniform_(1, 2)
    expected = torch.autograd.grad(layer(x), [x, layer.weight, layer.bias], gradient)
    inverse = (variance + layer.eps).rsqrt()
    found = _compat.batch_norm_gradients(
        gradient, x, layer.weight, mean, variance, inverse, layer.eps
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("factor", [1.0, torch.inf])
def test_the_scaler_tells_an_unscaling_optimiser_the_scale_and_any_overflow(factor):
    class Noting(_compat.UnscalingOptimizer):
        def step(self):
            return self.loss_scale.item(), self.overflow.item()

    module, scaler = Counting(), torch.GradScaler("cpu", init_scale=8)
    scaler.scale(module.weight * factor).backward()
    assert scaler.step(Noting(module.parameters(), {})) == (8, factor != 1)


def test_writing_to_the_buffer_dict_replaces_a_buffer():
    layer, mean = torch.nn.BatchNorm1d(2), torch.ones(2)
    _compat.buffer_dict(layer)["running_mean"] = mean
    assert layer.running_mean is mean


def test_resizing_in_place_equals_interpolate():
    images = torch.randint(256, (1, 3, 9, 14), dtype=torch.uint8)
    out = images.new_zeros(1, 3, 4, 5)
    _compat.resize_antialiased(images, out)
    assert torch.equal(out, F.interpolate(images, (4, 5), mode="bilinear", antialias=True))


def test_timm_reads_a_folders_configuration_and_adds_positions(tmp_path):
    from timm.models.vision_transformer import VisionTransformer

    config = {"architecture": "resnet18", "pretrained_cfg": {}, "model_args": {"in_chans": 1}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert _compat.timm_folder_config(str(tmp_path))[1:] == ("resnet18", {"in_chans": 1})
    vit = VisionTransformer(8, 4, embed_dim=4, depth=1, num_heads=1)
    tokens = _compat.add_positions(vit, torch.zeros(1, 4, 4))
    assert torch.equal(tokens[:, 1:], vit.pos_embed[:, 1:])


def test_transformers_names_its_attention_and_tolerates_a_missing_file(tmp_path):
    from transformers import BertConfig, utils

    for kernel in ("sdpa", "eager"):
        config = BertConfig(attn_implementation=kernel)
        assert _compat.uses_fused_attention(SimpleNamespace(config=config)) == (kernel == "sdpa")
    assert all(hasattr(config, key) for key in _compat.PRIVATE_CONFIG_KEYS)
    (tmp_path / "a.json").touch()
    assert _compat.optional_model_file(str(tmp_path), "a.json") == str(tmp_path / "a.json")
    assert _compat.optional_model_file(str(tmp_path), "b.json") is None
    parameters = inspect.signature(utils.hub.cached_files).parameters
    assert "_raise_exceptions_for_connection_errors" in parameters


def test_the_boolean_flags_include_those_that_may_be_null():
    parser = jsonargparse.ArgumentParser()
    parser.add_argument("--plain", type=bool, default=False)
    parser.add_argument("--optional", type=bool | None)
    parser.add_argument("--number", type=int | None)
    assert _compat.boolean_flags(parser) == {"--plain", "--optional"}


def test_an_image_without_pixels_can_be_given_a_size():
    image = Image.Image()
    _compat.set_image_size(image, 3, 2)
    assert image.size == (3, 2)


def test_wandb_has_the_metadata_settings_and_can_forget_a_run():
    import wandb
    from wandb.sdk.lib.service.service_connection import ServiceConnection
    from wandb.sdk.wandb_setup import _WandbSetup

    assert _compat.WANDB_WITHOUT_METADATA.keys() <= wandb.Settings.model_fields.keys()
    session, service = (create_autospec(c, instance=True) for c in (_WandbSetup, ServiceConnection))
    session.assert_service.return_value = service
    _compat.release_wandb_run_id(SimpleNamespace(setup=lambda: session), "run")
    service.inform_finish.assert_called_once_with("run")


def test_a_forward_hook_runs_on_the_twin_alone():
    layer = torch.nn.Linear(2, 2)
    twin = _compat.with_forward_hook(layer, lambda _, __, output: -output)
    assert twin.weight is layer.weight
    assert torch.equal(twin(torch.ones(2)), -layer(torch.ones(2)))
