"""Reporting metrics to W&B, `metrics.csv`, the HTML report and the terminal."""

from crl_lightning.reporting.metrics_csv import MetricsCSV
from crl_lightning.reporting.tracking import WandbConfig, wandb_logger

__all__ = ["MetricsCSV", "WandbConfig", "wandb_logger"]
