"""Sources, splits, samplers and DataModules."""

from crl_lightning.data.modules.labeled import LabeledDataModule
from crl_lightning.data.modules.neighbors import NeighborDataModule
from crl_lightning.data.modules.pretraining import (
    LatentClassDataModule,
    PretrainDataModule,
    UnlabeledDataModule,
)
from crl_lightning.data.modules.regularized import RegularizedDataModule
from crl_lightning.data.modules.supervised import SupervisedDataModule
from crl_lightning.data.sampling.view_batch import ViewBatch
from crl_lightning.data.splitting.corpus import Corpus, load_corpus

__all__ = [
    "Corpus",
    "LabeledDataModule",
    "LatentClassDataModule",
    "NeighborDataModule",
    "PretrainDataModule",
    "RegularizedDataModule",
    "SupervisedDataModule",
    "UnlabeledDataModule",
    "ViewBatch",
    "load_corpus",
]
