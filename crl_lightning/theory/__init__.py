"""The latent-class theory's quantities: tensors in, numbers out."""

from crl_lightning.theory.binary import binary_bounds

__all__ = ["binary_bounds"]
