"""Contrastive pretraining on PyTorch Lightning. Names load on first use, to keep --help quick."""

from importlib import import_module
from typing import TYPE_CHECKING

from crl_lightning.startup import importing

if TYPE_CHECKING:
    from crl_lightning.commands.diagnose import diagnose as diagnose
    from crl_lightning.commands.doctor import doctor as doctor
    from crl_lightning.commands.embed import embed as embed
    from crl_lightning.commands.export import export as export
    from crl_lightning.commands.export import load as load
    from crl_lightning.commands.finetune import finetune as finetune
    from crl_lightning.commands.inspect import inspect as inspect
    from crl_lightning.commands.predict import predict as predict
    from crl_lightning.commands.pretrain import pretrain as pretrain
    from crl_lightning.commands.probe import probe as probe
    from crl_lightning.commands.report import report as report
    from crl_lightning.commands.workspace import workspace as workspace
    from crl_lightning.config.schema import DiagnoseConfig as DiagnoseConfig
    from crl_lightning.config.schema import DoctorConfig as DoctorConfig
    from crl_lightning.config.schema import EmbedConfig as EmbedConfig
    from crl_lightning.config.schema import FinetuneConfig as FinetuneConfig
    from crl_lightning.config.schema import PredictConfig as PredictConfig
    from crl_lightning.config.schema import PretrainConfig as PretrainConfig
    from crl_lightning.config.schema import ProbeConfig as ProbeConfig
    from crl_lightning.errors import UserError as UserError
    from crl_lightning.runs.run import Run as Run

__version__ = "0.6.0"

_CONFIGURED = ("diagnose", "doctor", "embed", "finetune", "predict", "pretrain", "probe")
_COMMANDS = (*_CONFIGURED, "export", "inspect", "report", "workspace")
_MODULES = {
    **{name: f"commands.{name}" for name in _COMMANDS},
    **{f"{name.title()}Config": "config.schema" for name in _CONFIGURED},
    "load": "commands.export",
    "Run": "runs.run",
    "UserError": "errors",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with importing():
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
