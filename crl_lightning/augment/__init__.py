"""Random views of uint8 image batches."""

from crl_lightning.augment.config import ViewsConfig
from crl_lightning.augment.views import StandardViews

__all__ = ["StandardViews", "ViewsConfig"]
