"""What this package assumes of Python's protocols."""

import pytorch_lightning as pl

from crl_lightning.data import load_corpus
from crl_lightning.evaluation.filling import Filling
from crl_lightning.evaluation.reconstruction import Reconstructing
from crl_lightning.evaluation.representation import Representation
from crl_lightning.evaluation.supervised import Classifying, HasRegularizer
from crl_lightning.methods import Autoencoder, FineTune, MaskedText, Regularized, SimCLR
from crl_lightning.protocols import implements
from tests.support import text_encoder, tiny_encoder


def test_each_module_implements_its_own_protocols_and_no_others(articles):
    text = text_encoder("transformer", load_corpus(articles))
    expected = {
        SimCLR(tiny_encoder()): {Representation},
        Autoencoder(tiny_encoder()): {Representation, Reconstructing},
        MaskedText(text): {Representation, Filling},
        FineTune(tiny_encoder(), 2): {Classifying},
        Regularized(SimCLR(tiny_encoder()), 2): {Classifying, HasRegularizer},
        pl.LightningModule(): set(),
    }
    protocols = Representation, Reconstructing, Filling, Classifying, HasRegularizer
    for module, own in expected.items():
        assert {each for each in protocols if implements(module, each)} == own, type(module)
