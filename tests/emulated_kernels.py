"""Importing this has the CPU compute 16-bit products and convolutions in float32, and round them.

A GPU also sums in float32. The CPU's own 16-bit kernels, on which the emulator would fall back, are
up to 40 times slower where the processor lacks such instructions.
"""

import warnings

import torch

OPERATIONS = ["mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"]
NARROW = {torch.bfloat16}, {torch.float16}


def widened(kernel):
    def compute(keys, *args, **options):
        dtypes = {each.dtype for each in args if isinstance(each, torch.Tensor)}
        if dtypes not in NARROW:  # mixed types must still be refused
            return kernel.call_boxed(keys, *args, **options)
        (dtype,) = dtypes
        wide = [each.float() if isinstance(each, torch.Tensor) else each for each in args]
        result = kernel.call_boxed(keys, *wide, **options)
        if isinstance(result, torch.Tensor):
            return result.to(dtype)
        return tuple(None if each is None else each.to(dtype) for each in result)

    return torch._disable_dynamo(compute)


library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is overridden
    for name in OPERATIONS:
        plain = torch.library.get_kernel(f"aten::{name}", "CPU")
        library.impl(name, widened(plain), "CPU", with_keyset=True)
