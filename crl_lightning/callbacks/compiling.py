"""Compiling the views and the networks, with CUDA graphs where those are safe."""

from typing import Any

import pytorch_lightning as pl
import torch

from crl_lightning.callbacks.common import pretraining_data


class Compile(pl.Callback):
    """Compiles the views and, with `networks`, the module's. List it after any `GradientCache`."""

    def __init__(self, networks: bool) -> None:
        self.networks, self._graphs = networks, False

    def on_train_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        data = pretraining_data(trainer, self)
        data.compile()
        # A graph has one shape and one set of buffers, so it serves one pass a step.
        one_pass = data.passes_per_step == 1 and data.views_at_once is None
        alone = pl_module.device.type == "cuda" and not torch.distributed.is_initialized()
        self._graphs = self.networks and alone and one_pass and pl_module.suits_cuda_graphs
        if self._graphs:
            pl_module.encoder.compile(mode="reduce-overhead")
        elif self.networks:
            pl_module.compile_networks()

    def on_train_batch_start(self, *_: Any) -> None:
        if self._graphs:
            torch.compiler.cudagraph_mark_step_begin()

    def teardown(self, *_: Any, **__: Any) -> None:
        if self._graphs:  # torch keeps them for the whole process, and the next run would crash
            self._graphs = False
            torch.compiler.reset()

    on_exception = teardown
