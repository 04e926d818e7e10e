"""Heads that sit on an encoder during pretraining."""

from torch import nn

from crl_lightning.errors import require


def projection_head(width: int, hidden_dim: int | None, output_dim: int | None) -> nn.Module:
    """Return SimCLR's two-layer head, or the identity if `output_dim` is None."""
    for name, value in (("hidden_dim", hidden_dim), ("output_dim", output_dim)):
        require(value is None or value > 0, f"method.{name} is {value}; use a positive number.")
    if output_dim is None:
        return nn.Identity()
    hidden = hidden_dim or width
    return nn.Sequential(
        nn.Linear(width, hidden, bias=False),
        nn.BatchNorm1d(hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, output_dim),
    )
