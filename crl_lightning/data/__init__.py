"""Sources, splits, samplers and DataModules."""

from crl_lightning.data.corpus import Corpus, load_corpus
from crl_lightning.data.labeled import LabeledDataModule
from crl_lightning.data.neighbors import NeighborDataModule
from crl_lightning.data.pretraining import (
    LatentClassDataModule,
    PretrainDataModule,
    UnlabeledDataModule,
)
from crl_lightning.data.regularized import RegularizedDataModule
from crl_lightning.data.supervised import SupervisedDataModule
from crl_lightning.data.view_batch import ViewBatch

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
