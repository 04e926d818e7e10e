"""The only module that uses libraries' private names, which any release may change."""

import copy
from argparse import ArgumentParser
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

if TYPE_CHECKING:
    import pytorch_lightning as pl
    from PIL.Image import Image

# Lightning


def attached_trainer(module: pl.LightningModule) -> pl.Trainer | None:
    """Return the module's Trainer, or None where `module.trainer` would raise an error."""
    return module._trainer


def train_loader(trainer: pl.Trainer) -> Any:
    """Return the training loader, which Lightning may not have asked for yet."""
    if trainer.train_dataloader is None:
        trainer.fit_loop.setup_data()
    return trainer.train_dataloader


def batches_begun(trainer: pl.Trainer) -> int:
    """Return the number of training batches that have been begun, over all epochs and resumes."""
    return trainer.fit_loop.total_batch_idx + 1


def set_max_steps(trainer: pl.Trainer, steps: int) -> None:
    """Change the step at which a running Trainer stops."""
    trainer.fit_loop.epoch_loop.max_steps = steps


def count_manual_step(trainer: pl.Trainer) -> None:
    """Add one to `global_step` under manual optimisation, without an optimiser."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()


def mend_epoch_progress(checkpoint: dict[str, Any]) -> None:
    """Count the epoch as begun in a checkpoint that was saved at the end of a batch.

    Resumed from an epoch's last batch, Lightning does not count the next epoch as begun. A later
    checkpoint then looks like an epoch's end, and a batch would be trained on twice.
    """
    loop = checkpoint.get("loops", {}).get("fit_loop")
    batches = loop and loop["epoch_loop.batch_progress"]["total"]
    if batches and batches["completed"] < batches["processed"]:
        for epochs in loop["epoch_progress"].values():
            epochs["ready"] = epochs["started"] = epochs["processed"] + 1


def step_values(trainer: pl.Trainer, forget: bool = False) -> dict[str, Tensor]:
    """Return what `self.log` has been given for training steps, without waiting for the device.

    With `forget`, a value is not returned again unless it is logged again.
    """
    results = trainer._results
    assert results is not None
    values = dict(results.metrics(on_step=True)["log"])
    for result in results.values() if forget else ():
        result._forward_cache = None
    return values


@contextmanager
def taking_over_logging(
    trainer: pl.Trainer,
    after_batch: Callable[[], None],
    log_epoch: Callable[[Mapping[str, Tensor]], None],
) -> Iterator[None]:
    """Keep Lightning from writing the values of `self.log` for training steps and for epochs.

    It calls `after_batch` in place of writing a step's values, and gives an epoch's to `log_epoch`.
    """
    connector = trainer._logger_connector
    original = connector.log_metrics

    def log_metrics(metrics: dict[str, Tensor], step: int | None = None) -> None:
        if step is not None:  # validation batches have a count of their own
            original(metrics, step)
        elif metrics:
            log_epoch(metrics)

    vars(connector).update(log_metrics=log_metrics, update_train_step_metrics=after_batch)
    try:
        yield
    finally:
        del connector.log_metrics, connector.update_train_step_metrics


def disable_signal_handling(trainer: Any) -> None:
    """Turn off Lightning's handler of SIGTERM, which exits with 0 and deadlocks several ranks."""
    trainer._signal_connector.register_signal_handlers = lambda: None
    # Without the handler, this would only make every rank wait for its GPU at every step.
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def build_ddp_plainly(strategy: Any) -> None:
    """Have Lightning's `DDPStrategy` build DDP on the current stream and without `device_ids`.

    On Lightning's side stream, every rank warns. With `device_ids`, DDP would copy the parts of a
    batch that belong on the host to the GPU, and wait for the copy.
    """
    strategy._setup_model = partial(DistributedDataParallel, **strategy._ddp_kwargs)


# torch

BatchNorm = _BatchNorm


class AnyShapeBatchNorm(_BatchNorm):
    """BatchNorm of [N, C, ...] with any number of further dimensions."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass


def batch_norm_gradients(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    mean: Tensor,
    variance: Tensor,
    inverse_std: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of BatchNorm's input, weight and bias, with its statistics fixed."""
    return torch.ops.aten.native_batch_norm_backward(
        gradient, x, weight, mean, variance, mean, inverse_std, False, eps, [True, True, True]
    )


class UnscalingOptimizer(torch.optim.Optimizer):
    """An optimiser that undoes fp16's loss scaling itself, so the scaler never waits for a GPU."""

    _step_supports_amp_scaling = True

    @property
    def overflow(self) -> Tensor | None:
        """In fp16, a tensor that is 1 if this step's gradients are not finite, and otherwise 0."""
        return getattr(self, "found_inf", None)

    @property
    def loss_scale(self) -> Tensor | None:
        """The factor that this step's gradients must still be divided by, if any."""
        return getattr(self, "grad_scale", None)


def unscales_in_its_step(optimizer: Any) -> bool:
    """Return whether the optimiser undoes fp16's loss scaling itself, as fused ones do."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def buffer_dict(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the dictionary that holds the module's own buffers. It is faster than `setattr`."""
    return module._buffers


def with_forward_hook(module: nn.Module, hook: Callable[..., Any]) -> nn.Module:
    """Return a module that shares the weights and layers of `module`, and alone runs `hook`."""
    twin = copy.copy(module)
    twin._forward_hooks = module._forward_hooks.copy()
    twin.register_forward_hook(hook)
    return twin


def default_store() -> dist.Store:
    """Return the key-value store through which the process group was set up."""
    return dist.distributed_c10d._get_default_store()


def resize_antialiased(images: Tensor, out: Tensor) -> None:
    """Resize [N, C, H, W] into `out` with the kernel of a bilinear, antialiased `interpolate`."""
    torch.ops.aten._upsample_bilinear2d_aa.out(images, out.shape[2:], False, out=out)


# timm and transformers

PRIVATE_CONFIG_KEYS = ("_name_or_path", "_attn_implementation")  # of a transformers configuration


def timm_folder_config(folder: str) -> tuple[dict[str, Any], str, dict[str, Any]]:
    """Return the pretrained configuration, architecture and arguments of a saved timm model."""
    from timm.models._hub import load_model_config_from_path

    return load_model_config_from_path(folder)


def add_positions(vit: Any, patches: Tensor) -> Tensor:
    """Add a timm ViT's position embeddings and prefix tokens to its embedded patches."""
    return vit._pos_embed(patches)


def uses_fused_attention(model: Any) -> bool:
    """Return whether a transformers model computes attention with torch's fused kernel."""
    return model.config._attn_implementation == "sdpa"


def optional_model_file(model: str, name: str) -> str | None:
    """Return the path of a file of a transformers model, or None if it is absent or unreachable."""
    from transformers.utils import cached_file

    return cached_file(
        model,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


# jsonargparse, Pillow and W&B

# Metadata is the command line, the working directory and the program's path.
WANDB_WITHOUT_METADATA = {"x_disable_meta": True, "x_save_requirements": False}


def boolean_flags(parser: ArgumentParser) -> set[str]:
    """Return the flags of a jsonargparse parser that take true or false."""
    return {
        flag
        for action in parser._actions
        if isinstance(action.default, bool) or getattr(action, "_typehint", None) == bool | None
        for flag in action.option_strings
    }


def set_image_size(image: Image, width: int, height: int) -> None:
    """Set the size of a Pillow image whose pixels Pillow does not hold."""
    image._size = width, height


def release_wandb_run_id(wandb: Any, run_id: str | None) -> None:
    """Have W&B's service forget a run that failed to start, so that its id can be used again."""
    wandb.setup().assert_service().inform_finish(run_id)
