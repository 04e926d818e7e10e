import copy
import os
import signal

import pytest
import pytorch_lightning as pl
import torch

import crl_lightning as crl
from crl_lightning import callbacks
from crl_lightning.data import RegularizedDataModule, UnlabeledDataModule, load_corpus
from crl_lightning.methods import BYOL, Regularized
from crl_lightning.optim import OptimizerConfig
from tests.support import QUICK, plain_trainer, same_weights, tiny_encoder

SGD = OptimizerConfig("sgd", lr=0.5, lr_scaling="none", warmup=0)


def byol(**encoder):
    return BYOL(tiny_encoder(**encoder), SGD, momentum=0.5, hidden_dim=16, output_dim=8)


def parted(method):
    """Return `method` with a teacher that differs from its student, as it does in training."""
    for weight in method.teacher.parameters():
        weight.add_(0.1 * torch.randn_like(weight))
    return method.double()


def gradients(*modules):
    return [weight.grad for module in modules for weight in module.parameters()]


def test_the_loss_and_its_gradient_are_lightlys():
    criterion = pytest.importorskip("lightly.loss").NegativeCosineSimilarity()
    heads = pytest.importorskip("lightly.models.modules")
    method, views = parted(byol()), torch.rand(2, 6, 3, 8, 8).double()

    def like(ours, kind, width):
        theirs = kind(width, 16, 8).double()
        theirs.layers.load_state_dict(ours.state_dict())
        return theirs

    width, teacher = method.encoder.width, method.teacher
    student = torch.nn.Sequential(
        copy.deepcopy(method.encoder),
        like(method.head, heads.BYOLProjectionHead, width),
        like(method.predictor, heads.BYOLPredictionHead, 8),
    )
    target_head = like(teacher.head, heads.BYOLProjectionHead, width)
    p0, p1 = student(views.flatten(0, 1)).chunk(2)
    z0, z1 = target_head(teacher.encoder(views.flatten(0, 1))).detach().chunk(2)
    expected, loss = (criterion(p0, z1) + criterion(p1, z0)) / 2, method.compute_loss(views)
    (expected + loss).backward()
    torch.testing.assert_close(loss, expected)
    found = gradients(method.encoder, method.head, method.predictor)
    torch.testing.assert_close(found, gradients(student))
    assert all(gradient is None for gradient in gradients(teacher))


@pytest.mark.parametrize(("joint", "accumulated"), [(False, 1), (False, 4), (True, 1)])
def test_the_teacher_moves_as_lightlys_once_a_step(photos, joint, accumulated):
    update = pytest.importorskip("lightly.models.utils").update_momentum
    schedule = pytest.importorskip("lightly.utils.scheduler").cosine_schedule
    module = method = byol()
    data = UnlabeledDataModule(photos, image_size=8, batch_size=12)
    if joint:
        sizes = {"image_size": 8, "batch_size": 12, "unlabeled_batch_size": 12}
        module = Regularized(method, 3, SGD)
        data = RegularizedDataModule(load_corpus(photos), method.datamodule, **sizes)
    student = torch.nn.Sequential(method.encoder, method.head)
    expected, steps = copy.deepcopy(student), [0]

    def follow(trainer, *_):
        if trainer.global_step not in steps:
            update(student, expected, schedule(steps[-1], 5, 0.5, 1))
            steps.append(trainer.global_step)

    follower = pl.callbacks.LambdaCallback(on_train_batch_end=follow)
    trainer = plain_trainer(max_steps=5, accumulate_grad_batches=accumulated, callbacks=follower)
    trainer.fit(module, data)
    torch.testing.assert_close(list(method.teacher.parameters()), list(expected.parameters()))


def test_chunks_bound_the_teachers_batch_too_and_keep_the_gradient():
    whole, views = parted(byol(norm=False)), torch.rand(2, 7, 3, 8, 8).double()
    chunked, seen = copy.deepcopy(whole), []
    chunked.encoder.chunk_size = 4
    chunked.teacher.encoder.register_forward_pre_hook(lambda _, x: seen.append(len(x[0])))
    for method in (whole, chunked):
        method.compute_loss(views).backward()
    assert seen == [4, 4, 3, 3]
    torch.testing.assert_close(gradients(chunked), gradients(whole))


def test_lightnings_own_checkpoint_holds_the_steps_update(photos, tmp_path):
    method, data = byol(), UnlabeledDataModule(photos, image_size=8, batch_size=12)
    saving = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    weights = {}

    def note(trainer, *_):
        weights[trainer.global_step] = copy.deepcopy(method.state_dict())

    noting = pl.callbacks.LambdaCallback(on_train_batch_start=note)
    plain_trainer(max_steps=4, callbacks=[saving, noting], enable_checkpointing=True).fit(
        method, data
    )
    assert same_weights(torch.load(tmp_path / "step=2.ckpt")["state_dict"], weights[2])


def test_the_same_module_can_be_fitted_again_after_a_stop(photos, tmp_path):
    def fit(method, path, stop=None):
        def interrupt(trainer, *_):
            if trainer.global_step + 1 == stop:
                os.kill(os.getpid(), signal.SIGTERM)

        last = callbacks.LastCheckpoint(path)
        stopping = pl.callbacks.LambdaCallback(on_before_backward=interrupt)
        trainer = plain_trainer(
            max_steps=5, callbacks=[stopping, last, callbacks.SaveOnSignal(last)]
        )
        data = UnlabeledDataModule(photos, image_size=8, batch_size=12)
        trainer.fit(method, data, ckpt_path=path if path.exists() else None)
        return method.state_dict()

    with pytest.raises(SystemExit):
        fit(method := byol(), tmp_path / "a", stop=2)
    assert same_weights(fit(method, tmp_path / "a"), fit(byol(), tmp_path / "b"))


@pytest.mark.slow
def test_the_recipe_trains_regularises_and_exports(photos, tmp_path, brisk):
    small = {"max_steps": 3, "batch_size": 16, **QUICK}
    run = crl.pretrain("cifar10_byol", data=photos, out=tmp_path / "a", **small)
    assert -1 < run.summary["train/loss"] < 1
    joint = {"unlabeled": photos, "regularization.batch_size": 8}
    tuned = crl.finetune(run, out=tmp_path / "b", **joint, **small)
    assert -1 < tuned.summary["regularization/held_out"] < 1
    crl.export(run, out=tmp_path / "encoder.safetensors")
    exported = pytest.importorskip("safetensors.torch").load_file(tmp_path / "encoder.safetensors")
    assert same_weights(exported, run.encoder().backbone.state_dict())
