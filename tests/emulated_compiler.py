"""Importing this has `torch.compile` run its graphs by ATen, since an emulator has no Triton.

Dynamo, the tracing of the backward pass, Inductor's decompositions and CUDA graphs stay real.
"""

import os

import torch

inductor = torch._TorchCompileInductorWrapper.__call__


def as_it_is(graph, inputs):
    from torch._dynamo.backends.debugging import boxed_nop
    from torch._inductor.fx_passes.post_grad import view_to_reshape

    view_to_reshape(graph)  # as Inductor does, since a kernel's strides may not be those traced
    graph.recompile()
    return boxed_nop(graph, inputs)


def run_by_aten(self, graph, inputs, **options):
    from torch._dynamo.backends import cudagraphs
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.decomposition import select_decomp_table

    if "FAKE_GPU_GARBAGE" in os.environ:  # Triton's kernels may then be launched, to no effect
        return inductor(self, graph, inputs, **options)
    if self.config.get("triton.cudagraphs"):
        cudagraphs.boxed_nop = as_it_is
        return cudagraphs.cudagraphs(graph, inputs)
    norms = {op: rule for op, rule in select_decomp_table().items() if "batch_norm" in str(op)}
    return aot_autograd(fw_compiler=as_it_is, decompositions=norms)(graph, inputs)


torch._TorchCompileInductorWrapper.__call__ = run_by_aten
