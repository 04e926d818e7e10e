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

_HOMES = {
    "UserError": "errors",
    "DiagnoseConfig": "config.schema",
    "DoctorConfig": "config.schema",
    "EmbedConfig": "config.schema",
    "FinetuneConfig": "config.schema",
    "PredictConfig": "config.schema",
    "PretrainConfig": "config.schema",
    "ProbeConfig": "config.schema",
    "diagnose": "commands.diagnose",
    "doctor": "commands.doctor",
    "embed": "commands.embed",
    "export": "commands.export",
    "finetune": "commands.finetune",
    "inspect": "commands.inspect",
    "load": "commands.export",
    "predict": "commands.predict",
    "pretrain": "commands.pretrain",
    "probe": "commands.probe",
    "report": "commands.report",
    "workspace": "commands.workspace",
    "Run": "runs.run",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with importing():
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
