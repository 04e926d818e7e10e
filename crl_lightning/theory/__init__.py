"""The latent-class theory's quantities, certificates and health: tensors in, numbers out."""

from crl_lightning.theory.bounds import all_bounds, best_temperature, binary_bounds, view_bounds
from crl_lightning.theory.certificates import (
    Certificate,
    betting_upper,
    certify_means,
    certify_top1,
    kl_upper,
)
from crl_lightning.theory.collisions import collisions
from crl_lightning.theory.health import feature_shape, positive_scores

__all__ = [
    "Certificate",
    "all_bounds",
    "best_temperature",
    "betting_upper",
    "binary_bounds",
    "certify_means",
    "certify_top1",
    "collisions",
    "feature_shape",
    "kl_upper",
    "positive_scores",
    "view_bounds",
]
