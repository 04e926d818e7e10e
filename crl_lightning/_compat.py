"""Every use of a library's private names, so that a new release has one file to break."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pytorch_lightning as pl
    from torch import Tensor


def unscales_in_its_step(optimizer: Any) -> bool:
    """Return whether the optimiser undoes fp16's loss scaling itself, as fused ones do."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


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
