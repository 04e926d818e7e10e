"""The final scoring on several ranks, and after an interruption."""

import signal
from unittest import mock

import pytest
import torch

import crl_lightning as crl
from crl_lightning.data.processes import progress
from crl_lightning.engine import scoring
from crl_lightning.evaluation import extraction, folds, linear, neighbors, probing, suite
from crl_lightning.evaluation.features import Features
from crl_lightning.evaluation.saved import SCORING, SavedScoring
from tests.support import QUICK, TinyNet, briskly, on_ranks

TRAINER = {"accelerator": "cpu", "progress": False, "precision": "32-true"}
FP32 = QUICK | {"trainer": TRAINER}
JOB = {
    "data": "sklearn:digits",
    "encoder": "tests.support.TinyNet",
    "image_size": 8,
    "max_steps": 2,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return crl.pretrain(out=tmp_path_factory.mktemp("run"), **JOB, **FP32)


class Pooled(TinyNet):
    """Its weights suit any size."""

    def forward(self, images):
        return super().forward(images).view(len(images), 8, -1).amax(dim=2)


def scores(run):
    return {k: v for k, v in run.summary.items() if not k.startswith(("time/", "train/"))}


@pytest.mark.slow
def test_each_of_four_ranks_holds_a_quarter_and_the_scores_are_those_of_one(run, tmp_path):
    def score(name):
        held, finish, start = [], extraction.Extraction.finish, linear.LogisticRegression.__init__

        def finishing(self):
            held.append(self._room[0].shape[0] / len((features := finish(self)).rows))
            return features

        def starting(self, train, *args):
            start(self, train, *args)
            if len(train.rows) > 1400:  # not the small sample of a check
                held.append(len(self._rotated) / len(train.rows))

        with (
            mock.patch.object(extraction.Extraction, "finish", finishing),
            mock.patch.object(linear.LogisticRegression, "__init__", starting),
            mock.patch.object(linear, "_SMALL_PROBLEM", 0),
            mock.patch.object(neighbors, "_FETCHED", 100),
            mock.patch.object(folds, "ENOUGH_SCORED", 0),  # which keeps a check's sample small
            mock.patch.multiple(probing, _MOST_DRAWS=1, PENALTIES=(1.0, 0.1, 0.03)),
            briskly(),
        ):
            shared = {"batch_size": 16, "trainer": TRAINER}
            crl.probe(run, out=tmp_path / name / "a", folds=2, wandb={"mode": "disabled"}, **shared)
            crl.diagnose(run, out=tmp_path / name / "b", certificate={"unseen": True}, **shared)
        return held

    assert set(score("one")) == {1}
    for held in on_ranks(lambda: score("four"), 4):
        assert len(held) == 14
        assert min(held) > 0.2 < max(held) < 0.3
    for part in "ab":
        one, four = (scores(crl.Run(tmp_path / name / part)) for name in ("one", "four"))
        assert four.keys() == one.keys()
        for name, value in one.items():  # a probe on few labels is solved only roughly
            assert four[name] == pytest.approx(value, abs=5e-3 if "labels/" in name else 1e-5), name
    assert "certificate/L_mu" in one
    for name in ("per_class.csv", "confusion.csv"):
        assert len({(tmp_path / each / "a" / name).read_text() for each in ("one", "four")}) == 1


@pytest.mark.slow
def test_an_interrupted_scoring_goes_on_without_encoding_or_solving_twice(
    run, tmp_path, monkeypatch
):
    encode, fit, encoded, fits = extraction.encode, suite.fit_probe, [], []

    def encoding(encoder, batch):
        if len(encoded) in stops:
            stops.remove(len(encoded))
            signal.raise_signal(signal.SIGTERM)
        encoded.append(len(batch.rows))
        return encode(encoder, batch)

    monkeypatch.setattr(extraction, "SECONDS_PER_SAVE", 0)
    monkeypatch.setattr(extraction, "encode", encoding)
    monkeypatch.setattr(suite, "fit_probe", lambda *args: fits.append(1) or fit(*args))
    stops = [3, 7, 10]  # of 6 training and 2 test batches, for each of the two encoders
    for _ in range(3):
        with pytest.raises(SystemExit, match="143"):
            crl.pretrain(out=tmp_path, **JOB, **FP32)
        assert list((tmp_path / SCORING).glob("*/*.pt"))
    resumed = crl.pretrain(out=tmp_path, **FP32)
    assert (sum(encoded), len(fits)) == (2 * 1797, 2)
    assert scores(resumed) == scores(run)
    assert (tmp_path / "confusion.csv").read_text() == (run.path / "confusion.csv").read_text()
    assert not (tmp_path / SCORING).exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "other", [{"penalty": 0.5}, {"image_size": 12}, {"encoder_args": {"activation": "tanh"}}]
)
def test_what_was_saved_for_other_settings_is_not_used(tmp_path, monkeypatch, brisk, other):
    settings = {
        "data": JOB["data"],
        "encoder": "tests.commands.test_scoring.Pooled",
        "image_size": 8,
    }
    settings |= {"penalty": 1.0, "label_curve": False, **FP32}
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(
            scoring.FinalEvaluator, "_evaluate", lambda *_: signal.raise_signal(signal.SIGTERM)
        )
        crl.probe(out=tmp_path, **settings)
    assert list((tmp_path / SCORING).glob("*/probe-trained.pt"))
    resumed, fresh = (
        crl.probe(out=out, **settings | other) for out in (tmp_path, tmp_path / "fresh")
    )
    assert scores(resumed) == scores(fresh)


@pytest.mark.slow
@pytest.mark.parametrize("wanted", [True, False])
def test_a_long_scoring_shows_its_progress(run, tmp_path, monkeypatch, capsys, brisk, wanted):
    monkeypatch.setattr(progress, "_SECONDS_PER_LINE", 0)
    crl.probe(run, out=tmp_path, **FP32 | {"trainer": TRAINER | {"progress": wanted}})
    errors = capsys.readouterr().err
    for title in ("Encoding 1,438 images", "Choosing the L2 regularisation", "Probing with fewer"):
        assert (title in errors) == wanted


def test_a_block_that_was_saved_twice_counts_once(tmp_path):
    saved = SavedScoring(tmp_path, "0" * 16)
    for rows in ([0, 1], [0, 1], [2]):
        saved.add_features("a", Features(torch.ones(len(rows), 3), *torch.tensor([rows, rows])))
    assert sorted(row for block in saved.features("a") for row in block.rows.tolist()) == [0, 1, 2]
