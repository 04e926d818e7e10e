"""Methods and callbacks under a user's own Trainer, on a user's own DataLoaders."""

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from crl_lightning import callbacks
from crl_lightning.data import UnlabeledDataModule, ViewBatch
from crl_lightning.errors import UserError
from crl_lightning.evaluation import loaders
from crl_lightning.methods import BYOL, SimCLR
from crl_lightning.networks import Encoder
from crl_lightning.optim import OptimizerConfig
from tests.support import Recorder, TinyNet, plain_trainer, same_weights, tiny_encoder

FIRST, SECOND = torch.rand(2, 12, 3, 8, 8, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(12) % 3
PLAIN = transforms.Compose([transforms.Resize(8), transforms.ToTensor()])


class Noting(SimCLR):
    def batch_loss(self, batch):
        self.noted = batch
        return super().batch_loss(batch)


@pytest.mark.parametrize(
    ("example", "labeled"),
    [
        (lambda a, b, label: (a, b), False),
        (lambda a, b, label: (a, b, label), True),
        (lambda a, b, label: ([a, b],), False),
        (lambda a, b, label: ((a, b), label), True),
        (lambda a, b, label: ([a, b], label, "name.png"), True),
    ],
)
def test_the_usual_batches_arrive_as_views_and_labels(example, labeled):
    method = Noting(tiny_encoder(), OptimizerConfig("lars", lr=1.0))
    trainer = plain_trainer(max_steps=1, accumulate_grad_batches=2)
    trainer.fit(
        method, DataLoader(list(map(example, FIRST, SECOND, LABELS, strict=True)), batch_size=6)
    )
    assert torch.equal(method.noted.views, torch.stack([FIRST[6:], SECOND[6:]]))
    assert torch.equal(method.noted.labels, LABELS[6:]) if labeled else method.noted.labels is None
    assert trainer.optimizers[0].param_groups[0]["initial_lr"] == 12 / 256


def test_our_batches_say_which_image_each_view_shows(photos):
    method = Noting(tiny_encoder())
    data = UnlabeledDataModule(photos, image_size=8, batch_size=12)
    plain_trainer(max_steps=1).fit(method, data)
    batch = method.noted
    assert isinstance(batch, ViewBatch) and batch.labels is None
    assert batch.rows.tolist() == [data.sampler.draw(0, 0, 0, 12)[0].tolist()] * 2
    assert batch.keys.shape == (2, 12) and len(batch.keys.unique()) == 24


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        (TensorDataset(2 * FIRST - 1, SECOND), "Remove Normalize"),
        (TensorDataset(255 * FIRST, SECOND), "takes \\[0, 1\\]"),
        (TensorDataset((255 * FIRST).byte(), SECOND.byte()), "as ToTensor does"),
        (TensorDataset(FIRST, LABELS), "needs 2 views of each example"),
        (TensorDataset(FIRST, SECOND[..., :4]), "Give them one size"),
        (TensorDataset(torch.stack([FIRST, SECOND], 1), LABELS), "not their stack"),
        ([{"image": image} for image in FIRST], "Cannot find the views"),
    ],
)
def test_batches_that_would_train_wrongly_are_refused(examples, message):
    with pytest.raises(UserError, match=message):
        plain_trainer(max_steps=1).fit(SimCLR(tiny_encoder()), DataLoader(examples, batch_size=6))


def test_normalised_images_suit_an_encoder_that_does_not_normalise():
    def train(first, second, **normalization):
        torch.manual_seed(0)
        method = SimCLR(Encoder(TinyNet(), 8, **normalization), OptimizerConfig("sgd"))
        plain_trainer(max_steps=2).fit(method, DataLoader(TensorDataset(first, second), 6))
        return list(method.parameters())

    expected = train(FIRST, SECOND, mean=[0.5] * 3, std=[0.5] * 3)
    found = train(2 * FIRST - 1, 2 * SECOND - 1, mean=[0] * 3, std=[1] * 3)
    torch.testing.assert_close(found, expected)


def test_lightlys_loader_trains_under_a_default_trainer(photos, tmp_path):
    dataset = pytest.importorskip("lightly.data").LightlyDataset
    transform = pytest.importorskip("lightly.transforms").SimCLRTransform

    def fit(**options):
        loader = DataLoader(dataset(str(photos), transform(input_size=8, **options)), 32)
        trainer = pl.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=tmp_path)
        trainer.fit(BYOL(tiny_encoder()), loader)
        return trainer

    assert -1 < fit(normalize=None).callback_metrics["train/loss"] < 1
    with pytest.raises(UserError, match="normalize=None"):
        fit()


def test_the_callbacks_work_and_the_monitor_leaves_training_as_it_was(
    photos, tmp_path, brisk, monkeypatch
):
    monkeypatch.setattr(loaders, "FIT_IMAGES", 30)  # the folder's first 30 are of one class
    images = ImageFolder(photos, PLAIN)
    train, validation = (torch.utils.data.Subset(images, range(n, 90, 2)) for n in (0, 1))

    def fit(*watching):
        method, last = SimCLR(tiny_encoder()), callbacks.LastCheckpoint(tmp_path / "last.ckpt")
        chosen = [callbacks.TrainingLog(2), callbacks.GradientCache(4), *watching, last]
        chosen += [callbacks.SaveOnSignal(last), callbacks.Progress()]
        trainer = plain_trainer(max_steps=4, logger=Recorder(), callbacks=chosen)
        trainer.fit(method, DataLoader(TensorDataset(FIRST, SECOND), 6, shuffle=True))
        return method, trainer.logger.rows

    monitor = callbacks.Monitor(
        2, train_loader=DataLoader(train, 16), val_loader=DataLoader(validation, 16, shuffle=True)
    )
    method, rows = fit(monitor)
    assert same_weights(method.state_dict(), fit()[0].state_dict())
    assert [row["step"] for row in rows if row.get("train/images_per_s")] == [1, 2, 4]
    assert [row["step"] for row in rows if "monitor/knn/top1" in row] == [0, 2, 4]
    assert rows[-1]["monitor/probe/top1"] > 0.9 and monitor.verdict.step == 4
    scored, labels = next(iter(DataLoader(validation, 45)))
    torch.testing.assert_close(monitor.evaluation.validation.values, method.eval()(scored))
    assert torch.equal(monitor.evaluation.validation.labels, labels)


@pytest.mark.parametrize(
    ("examples", "message"),
    [(TensorDataset(2 * FIRST - 1, LABELS), "Remove Normalize"), (FIRST, "images, labels")],
)
def test_the_monitor_refuses_loaders_that_it_would_misread(examples, message):
    monitor = callbacks.Monitor(train_loader=DataLoader(examples, 6), val_loader=[(FIRST, LABELS)])
    with pytest.raises(UserError, match=message):
        plain_trainer(max_steps=1, callbacks=monitor).fit(
            SimCLR(tiny_encoder()), DataLoader(TensorDataset(FIRST, SECOND), 6)
        )
