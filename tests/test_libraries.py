"""What this package assumes of Python and of its libraries' private parts."""

import inspect

import pytorch_lightning as pl
import torch

from crl_lightning.data import load_corpus
from crl_lightning.evaluation.filling import Filling
from crl_lightning.evaluation.reconstruction import Reconstructing
from crl_lightning.evaluation.representation import Representation
from crl_lightning.evaluation.supervised import Classifying, Restricted
from crl_lightning.methods import Autoencoder, FineTune, MaskedText, Regularized, SimCLR
from crl_lightning.protocols import implements
from tests.support import plain_trainer, text_encoder, tiny_encoder


def test_each_module_implements_its_own_protocols_and_no_others(articles):
    text = text_encoder("transformer", load_corpus(articles))
    expected = {
        SimCLR(tiny_encoder()): {Representation},
        Autoencoder(tiny_encoder()): {Representation, Reconstructing},
        MaskedText(text): {Representation, Filling},
        FineTune(tiny_encoder(), 2): {Classifying},
        Regularized(SimCLR(tiny_encoder()), 2): {Classifying, Restricted},
        pl.LightningModule(): set(),
    }
    protocols = Representation, Reconstructing, Filling, Classifying, Restricted
    for module, own in expected.items():
        assert {each for each in protocols if implements(module, each)} == own, type(module)


def test_the_other_private_names_that_are_used_still_exist():
    strategy = pl.strategies.DDPStrategy(static_graph=True)
    assert strategy._ddp_kwargs == {"static_graph": True}
    assert "self._setup_model(self.model)" in inspect.getsource(type(strategy).configure_ddp)
    assert "_step_supports_amp_scaling" in inspect.getsource(torch.GradScaler.step)


def test_lightning_still_calls_the_signal_hooks_that_are_replaced():
    trainer = plain_trainer()
    loop = trainer.fit_loop.epoch_loop
    assert callable(trainer._signal_connector.register_signal_handlers)
    assert callable(loop._broadcast_sigterm_tensor)
    assert "_signal_connector.register_signal_handlers()" in inspect.getsource(pl.Trainer)
    assert "self._broadcast_sigterm_tensor()" in inspect.getsource(type(loop))
