"""Contrastive losses: tensors in, a scalar out, in at least fp32 under any autocast."""

from crl_lightning.losses.latent import LossName, latent_class_loss, margin_loss
from crl_lightning.losses.neighbors import neighbor_loss
from crl_lightning.losses.nt_xent import nt_xent

__all__ = ["LossName", "latent_class_loss", "margin_loss", "neighbor_loss", "nt_xent"]
