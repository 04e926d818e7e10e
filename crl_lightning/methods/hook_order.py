"""Running a module's `on_train_batch_end` before those of the callbacks."""

from typing import Any

import pytorch_lightning as pl

_HOOK = "on_train_batch_end"


class ModuleHookFirst(pl.Callback):
    """Calls the module's `on_train_batch_end` before any other callback's, and not again after.

    In Lightning's order, a checkpoint that a callback saves lacks what the module does in that
    hook, such as updating a teacher, and a resumed run would never do it.
    """

    def __init__(self) -> None:
        self._hook: Any = None

    @classmethod
    def install(cls, module: pl.LightningModule) -> None:
        """Put one at the front of the Trainer's callbacks, if `module` defines the hook."""
        if getattr(type(module), _HOOK) is not getattr(pl.LightningModule, _HOOK):
            trainer: Any = module.trainer
            trainer.callbacks = [cls(), *(c for c in trainer.callbacks if not isinstance(c, cls))]

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._hook = getattr(pl_module, _HOOK)
        setattr(pl_module, _HOOK, None)  # Lightning skips a hook that it cannot call

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *arguments: Any
    ) -> None:
        self._hook(*arguments)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._hook is not None:
            self._hook = None
            delattr(pl_module, _HOOK)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        self.on_train_end(trainer, pl_module)
