"""Distilling features and classifiers through the commands."""

import shutil
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import crl_lightning as crl
from crl_lightning.cli import main
from crl_lightning.data import load_corpus
from crl_lightning.data.splitting.record import Role
from crl_lightning.evaluation import extraction
from crl_lightning.methods import Distill
from crl_lightning.methods.soft_labels import SoftLabels
from tests.adapting import published_vit
from tests.stopping import outcome
from tests.support import QUICK, TinyNet, briskly, read_metrics, write_classes

pytestmark = pytest.mark.usefixtures("brisk")
FP32 = QUICK | {"trainer": QUICK["trainer"] | {"precision": "32-true"}}
TINY = FP32 | {"encoder": "tests.support.TinyNet", "image_size": 8, "batch_size": 16}
OWN = FP32 | {"encoder": "small_cnn", "image_size": 16, "batch_size": 16, "max_steps": 2}


class Counted(TinyNet):
    """A teacher that counts the images that it is shown, test patterns apart."""

    seen = 0

    def __init__(self):
        torch.manual_seed(1)
        super().__init__(width=3)

    def forward(self, images):
        Counted.seen += len(images) * (len(images) != 2)
        return super().forward(images)


COUNTED = f"{__name__}.Counted"


def distil(teacher, data, out, steps=4, **settings):
    method = {"name": "distill", "teacher": teacher} | settings.pop("method", {})
    return crl.pretrain(data=data, out=out, method=method, **TINY | {"max_steps": steps} | settings)


def heading(capsys):
    return next(line for line in capsys.readouterr().out.splitlines() if "interval" in line).split()


def held_for_test(run):
    return set(run.state.split.hashes[run.state.split.roles == Role.TEST])


@pytest.fixture(scope="module")
def teacher(photos, tmp_path_factory):
    """A probe of a run whose split is not the default one."""
    folder = tmp_path_factory.mktemp("teacher")
    with briskly():
        run = crl.pretrain(data=photos, out=folder / "run", split_seed=5, **OWN)
        return crl.probe(run, out=folder / "probe", label_curve=False, **FP32)


def stop_in(monkeypatch, kind, call):
    original, calls = kind.batch_loss, []

    def batch_loss(self, batch):
        calls.extend([None] * self.training)
        if len(calls) == call and self.training:
            signal.raise_signal(signal.SIGTERM)
        return original(self, batch)

    monkeypatch.setattr(kind, "batch_loss", batch_loss)


def test_the_first_loss_is_one_minus_the_cosine_to_the_centred_teacher(teacher, photos, tmp_path):
    still = {"views.enabled": False, "optimizer.lr": 0.0, "encoder_args.norm": False}
    run = distil(teacher, photos, tmp_path, 1, **still | {"batch_size": 72})
    corpus = load_corpus(photos, inherited=teacher.state.split)
    paths = [corpus.data.inputs.path(row) for row in corpus.pretrain_rows]
    big, small = (
        encoder(torch.stack([transform(path) for path in paths]))
        for encoder, transform in map(crl.load, (teacher, run))
    )
    predicted = F.linear(small, run.state.weights["head.weight"], run.state.weights["head.bias"])
    expected = 1 - F.cosine_similarity(predicted, big - big.mean(dim=0)).mean()
    assert run.summary["train/loss"] == pytest.approx(expected.item(), abs=1e-4)


def test_a_student_inherits_its_teachers_split_and_is_scored_beside_it(
    teacher, photos, tmp_path, capsys
):
    run = distil(teacher, photos, tmp_path / "a", **OWN)
    assert held_for_test(run) == held_for_test(teacher)
    usual = load_corpus(photos).split
    assert held_for_test(run) != set(usual.hashes[usual.roles == Role.TEST])
    for name in ("probe/top1", "knn/top1", "fewshot/5"):
        assert run.summary[f"teacher/{name}"] == teacher.summary[name]
    assert "certificate/top1_error" in run.summary
    assert heading(capsys)[-3:] == ["untrained", "change", "teacher"]
    assert "<th>Teacher</th>" in (run.path / "report.html").read_text("utf-8")
    assert crl.diagnose(run, out=tmp_path / "b").summary["knn/top1"] == run.summary["knn/top1"]


@pytest.mark.slow
def test_a_teachers_labels_and_unknown_history_pass_to_its_students(teacher, photos, tmp_path):
    tuned = crl.finetune(teacher, max_steps=1, out=tmp_path / "tuned", **FP32)
    student = distil(tuned, photos, tmp_path / "a", **OWN)
    assert student.summary["used_labels"]
    assert student.summary["data/reported_seen"] == 0
    foreign = distil(COUNTED, photos, tmp_path / "b", **OWN)
    later = distil(foreign, photos, tmp_path / "c", **OWN)
    for run in (foreign, later):
        assert "what the teacher was trained" in run.summary["certificate/withheld"]


@pytest.mark.slow
def test_what_a_start_or_a_teacher_trained_on_is_never_tested_on(teacher, photos, tmp_path):
    start = crl.pretrain(data=photos, out=tmp_path / "start", **OWN)
    method = {"name": "distill", "teacher": teacher}
    run = crl.pretrain(init_from=start, method=method, out=tmp_path / "a", **FP32)
    assert held_for_test(run) == held_for_test(start) & held_for_test(teacher) != set()
    assert run.summary["data/reported_seen"] == 0


@pytest.mark.slow
def test_the_teacher_sees_each_image_once_across_a_kill_a_move_and_students(
    photos, tmp_path, monkeypatch, cache_dir
):
    monkeypatch.setattr(Counted, "seen", 0)
    monkeypatch.setattr(extraction, "SECONDS_PER_SAVE", 0)
    monkeypatch.setattr("crl_lightning.data.modules.labeled.scoring_batch_size", lambda _: 25)
    add = extraction.Extraction.add

    def add_until_killed(self, features):
        if self.filled == 50:
            raise KeyError("killed")
        add(self, features)

    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setattr(extraction.Extraction, "add", add_until_killed)
        distil(COUNTED, photos, tmp_path / "a")
    lost = Counted.seen - 50
    first = distil(COUNTED, photos, tmp_path / "a")
    assert Counted.seen == 90 + lost == 112
    moved = shutil.copytree(photos, tmp_path / "moved")
    second = distil(COUNTED, moved, tmp_path / "b")
    assert Counted.seen == 112
    assert outcome(second) == outcome(first)
    distil(COUNTED, moved, tmp_path / "c", method={"teacher_size": 12})
    assert Counted.seen == 202


@pytest.mark.slow
@pytest.mark.parametrize("live", [False, True])
def test_a_resume_and_two_processes_give_one_straight_run(
    teacher, photos, tmp_path, monkeypatch, cache_dir, live
):
    source, options = shutil.copytree(teacher.path, tmp_path / "teacher"), {"method.live": live}
    two = distil(source, photos, tmp_path / "two", devices=2, **options)
    straight = distil(source, photos, tmp_path / "a", **options)
    torch.testing.assert_close(two.state.weights, straight.state.weights, rtol=1e-3, atol=1e-3)
    assert two.summary["teacher/knn/top1"] == straight.summary["teacher/knn/top1"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        stop_in(patch, Distill, 2)
        distil(source, photos, tmp_path / "b", **options)
    with pytest.raises(crl.UserError, match="have since changed"):
        crl.pretrain(out=tmp_path / "b", **{"method.teacher": teacher.state.config.run}, **FP32)
    source = source.rename(tmp_path / "moved")
    flags = "--out", tmp_path / "b", "--method.teacher", source, "--trainer.accelerator", "cpu"
    assert main(list(map(str, flags))) == 0
    assert outcome(tmp_path / "b") == outcome(straight)
    shutil.rmtree(source)
    assert crl.pretrain(out=tmp_path / "b").summary["step"] == 4


@pytest.mark.slow
def test_a_file_of_embeddings_teaches_as_its_run_does(teacher, photos, tmp_path):
    file = crl.embed(teacher, data=photos, out=tmp_path / "e.npz", trainer=FP32["trainer"])
    expected, found = (distil(each, photos, tmp_path / each.stem) for each in (teacher.path, file))
    assert held_for_test(found) == held_for_test(teacher)
    assert "the teacher" in found.summary["certificate/withheld"]
    assert found.summary["teacher/knn/top1"] == teacher.summary["knn/top1"]
    with np.load(file) as arrays:
        paths, values = arrays["paths"], arrays["embeddings"]
    relative = np.array([path.removeprefix(f"{photos}/") for path in paths.tolist()])
    np.savez(
        own := tmp_path / "own.npz", embeddings=values[::-1], paths=relative[::-1].astype(bytes)
    )
    again = distil(own, photos, tmp_path / "again", split_seed=5)
    torch.testing.assert_close(again.state.weights, expected.state.weights, rtol=1e-3, atol=1e-3)
    for arrays, message in (
        ({"embeddings": values}, "no array `paths`"),
        ({"embeddings": values, "paths": np.arange(90)}, "no array `paths` of text"),
        ({"embeddings": values[:40], "paths": paths[:40]}, r"no embedding for \d+ of the training"),
        ({"embeddings": values, "paths": np.repeat(paths[:45], 2)}, "several embeddings"),
    ):
        np.savez(own, **arrays)
        with pytest.raises(crl.UserError, match=message):
            distil(own, photos, tmp_path / "bad")
    assert not (tmp_path / "bad").exists()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"teacher": None}, "needs a --method.teacher"),
        ({"teacher": "resnet18"}, "neither a run nor an encoder with weights"),
        ({"teacher": "runs/absent"}, "runs/absent, does not exist"),
        ({"teacher": "absent.npz"}, "absent.npz, does not exist"),
        ({"teacher": COUNTED, "teacher_size": 0}, "teacher_size is 0"),
    ],
)
def test_a_teacher_that_cannot_serve_is_refused(photos, tmp_path, method, message):
    with pytest.raises(crl.UserError, match=message):
        distil(None, photos, tmp_path / "a", method=method)


@pytest.mark.slow
@pytest.mark.parametrize("live", [False, True])
def test_text_is_distilled_into_another_tokenizer(teacher, articles, tmp_path, live):
    small = {"encoder_args": {"width": 16, "window": 24, "vocabulary": 300}, "data": articles}
    big = crl.pretrain(method="quick_thoughts", data=articles, out=tmp_path / "big", **FP32)
    method = {"name": "distill", "teacher": big, "live": live}
    run = crl.pretrain(method=method, out=tmp_path / "a", **small, **FP32)
    texts = [path.read_text("utf-8") for path in sorted(articles.rglob("*.txt"))]
    theirs, ours = (
        torch.cat([encoder(transform(text)[None]) for text in texts])
        for encoder, transform in map(crl.load, (big, run))
    )
    predicted = F.linear(ours, run.state.weights["head.weight"], run.state.weights["head.bias"])
    cosines = F.normalize(predicted) @ F.normalize(theirs - theirs.mean(dim=0)).T
    assert cosines.diagonal().mean() > cosines.mean() + 0.2
    assert run.summary["teacher/knn/top1"] == big.summary["knn/top1"]
    with pytest.raises(crl.UserError, match="encodes images, and the data is text"):
        crl.pretrain(method=method | {"teacher": teacher}, out=tmp_path / "b", **small, **FP32)


@pytest.fixture
def taught(teacher, photos, tmp_path):
    more = write_classes(tmp_path / "more", {"x": 30, "y": 30, "z": 30}, seed=3)
    return TINY | {"data": photos, "unlabeled": more, "teacher": teacher, "max_steps": 6}


def test_a_classifier_learns_its_teachers_predictions_and_no_other_loss(
    teacher, taught, tmp_path, capsys
):
    run = crl.finetune(out=tmp_path / "a", **taught | {"max_steps": 40, "optimizer.lr": 0.2})
    assert run.state.config.method == {}
    assert not [name for name in run.state.weights if name.startswith("method.head")]
    assert held_for_test(run) == held_for_test(teacher)
    assert run.summary["teacher/top1"] == teacher.summary["probe/top1"]
    assert heading(capsys)[-3:] == ["linear", "probe", "teacher"]
    # The student's head begins at zero, so it predicts each class with a chance of a third.
    crl.predict(teacher, data=taught["unlabeled"], out=tmp_path / "p.csv", top=3)
    chances = np.loadtxt(tmp_path / "p.csv", delimiter=",", skiprows=1, usecols=(2, 4, 6))
    each = (chances * np.log(3 * chances)).sum(axis=1)
    held_out = [row[k] for row in read_metrics(run) if (k := "regularization/held_out") in row]
    assert each.min() - 1e-3 <= held_out[0] <= each.max() + 1e-3
    assert held_out[-1] < held_out[0] / 2
    assert crl.probe(run, out=tmp_path / "b", label_curve=False, **FP32).summary["used_labels"]


@pytest.mark.slow
@pytest.mark.parametrize("method", [{}, {"name": "byol", "hidden_dim": 8}])
def test_a_taught_classifier_resumes_and_scales_out(taught, tmp_path, monkeypatch, method):
    settings = taught | {"method": method, "optimizer": {"name": "sgd", "lr": 0.01}}
    straight = crl.finetune(out=tmp_path / "a", **settings)
    assert bool(straight.source().head) == bool(method)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        stop_in(patch, SoftLabels, 3)
        crl.finetune(out=tmp_path / "b", **settings)
    assert outcome(crl.finetune(out=tmp_path / "b", **QUICK)) == outcome(straight)
    two = crl.finetune(out=tmp_path / "two", devices=2, **settings)
    torch.testing.assert_close(two.state.weights, straight.state.weights, rtol=1e-3, atol=1e-4)


def test_a_teacher_of_other_classes_or_of_none_is_refused(teacher, taught, tmp_path):
    for change, message in (
        ({"teacher": teacher.state.config.run}, "has no classifier"),
        ({"data": taught["unlabeled"]}, "differ in the classes ant, bee"),
        ({"unlabeled": None}, "--teacher goes with --unlabeled"),
    ):
        with pytest.raises(crl.UserError, match=message):
            crl.finetune(out=tmp_path / "a", **taught | change)


@pytest.mark.parametrize(
    ("side", "asked", "expected"),
    [(64, {}, (48, 32)), (20, {}, (20, None)), (64, {"image_size": 56}, (56, None))],
)
def test_the_default_student_trains_on_small_views_of_its_own_size(tmp_path, side, asked, expected):
    images = np.random.default_rng(0).integers(256, size=(40, side, side, 3), dtype=np.uint8)
    np.save(data := tmp_path / "images.npy", images)
    method = {"name": "distill", "teacher": COUNTED, "teacher_size": 8}
    run = crl.pretrain(data=data, method=method, max_steps=1, out=tmp_path / "a", **asked, **FP32)
    config = run.state.config
    assert (config.encoder, config.optimizer.name) == ("wide_cnn", "muon")
    assert (config.image_size, config.views.size) == expected


def test_a_published_student_trains_whole_and_may_keep_its_start(teacher, photos, tmp_path):
    run = distil(teacher, photos, tmp_path / "a", encoder=published_vit(tmp_path / "model"))
    config = run.state.config
    assert (config.train_layers, config.freeze_batchnorm, config.keep) == ("all", False, "best")
    assert (config.optimizer.name, config.optimizer.lr) == ("muon", 0.0125)
