"""Contrastive pretraining on PyTorch Lightning. Names load on first use, to keep --help quick."""

from importlib import import_module
from typing import TYPE_CHECKING

from crl_lightning.startup import importing

if TYPE_CHECKING:
    from crl_lightning.errors import UserError as UserError
    from crl_lightning.workflows.config import DiagnoseConfig as DiagnoseConfig
    from crl_lightning.workflows.config import DoctorConfig as DoctorConfig
    from crl_lightning.workflows.config import EmbedConfig as EmbedConfig
    from crl_lightning.workflows.config import FinetuneConfig as FinetuneConfig
    from crl_lightning.workflows.config import PredictConfig as PredictConfig
    from crl_lightning.workflows.config import PretrainConfig as PretrainConfig
    from crl_lightning.workflows.config import ProbeConfig as ProbeConfig
    from crl_lightning.workflows.diagnose import diagnose as diagnose
    from crl_lightning.workflows.doctor import doctor as doctor
    from crl_lightning.workflows.embed import embed as embed
    from crl_lightning.workflows.export import export as export
    from crl_lightning.workflows.export import load as load
    from crl_lightning.workflows.finetune import finetune as finetune
    from crl_lightning.workflows.inspect import inspect as inspect
    from crl_lightning.workflows.predict import predict as predict
    from crl_lightning.workflows.pretrain import pretrain as pretrain
    from crl_lightning.workflows.probe import probe as probe
    from crl_lightning.workflows.report import report as report
    from crl_lightning.workflows.run import Run as Run
    from crl_lightning.workflows.workspace import workspace as workspace

__version__ = "0.6.0"

_HOMES = {
    "UserError": "errors",
    "DiagnoseConfig": "workflows.config",
    "DoctorConfig": "workflows.config",
    "EmbedConfig": "workflows.config",
    "FinetuneConfig": "workflows.config",
    "PredictConfig": "workflows.config",
    "PretrainConfig": "workflows.config",
    "ProbeConfig": "workflows.config",
    "diagnose": "workflows.diagnose",
    "doctor": "workflows.doctor",
    "embed": "workflows.embed",
    "export": "workflows.export",
    "finetune": "workflows.finetune",
    "inspect": "workflows.inspect",
    "load": "workflows.export",
    "predict": "workflows.predict",
    "pretrain": "workflows.pretrain",
    "probe": "workflows.probe",
    "report": "workflows.report",
    "workspace": "workflows.workspace",
    "Run": "workflows.run",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with importing():
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
