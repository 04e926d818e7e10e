"""Checks on few labels, which cross-validate."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from crl_lightning.data import load_corpus
from crl_lightning.data.indexing.embeddings import read_embeddings
from crl_lightning.data.sampling.samplers import place_in_class
from crl_lightning.data.splitting.record import Role
from crl_lightning.evaluation.evaluator import VERDICT_SCORES, Evaluation, monitored_rows
from crl_lightning.evaluation.features import Features
from crl_lightning.evaluation.folds import ENOUGH_SCORED, Fold, fold_hits, monitoring_folds
from crl_lightning.evaluation.verdict_rules import VerdictRules

CPU = torch.device("cpu")


@pytest.fixture
def corpus_of(tmp_path):
    def build(labels, **columns):
        values = np.random.default_rng(0).normal(size=(len(labels), 2))
        np.savez(tmp_path / "a.npz", embeddings=values, labels=labels, **columns)
        return load_corpus(read_embeddings(tmp_path / "a.npz").data_index)

    return build


def rows_by_fold(corpus):
    rows = monitored_rows(corpus)
    return [(rows[fit], rows[scored]) for fit, scored in monitoring_folds(corpus, rows)]


def checked(corpus, values, step=0):
    rows = torch.from_numpy(monitored_rows(corpus))
    check = Evaluation(step, {"health/rankme": 1}, None, None, None)
    labels = torch.from_numpy(corpus.labeled.labels)
    check.add_labeled(corpus, Features(values[rows], labels[rows], rows), CPU)
    return check


def test_each_training_image_is_scored_once_by_classifiers_that_never_saw_its_group(corpus_of):
    corpus = corpus_of(np.arange(200) // 50, groups=np.arange(200) // 5)
    folds, usable = rows_by_fold(corpus), corpus.rows(Role.TRAIN, Role.MONITOR).tolist()
    assert sorted(row for _, scored in folds for row in scored) == usable
    for fit, scored in folds:
        assert sorted([*fit, *scored]) == usable
        assert not set(fit // 5) & set(scored // 5)


def test_features_that_tell_only_the_group_score_no_better_than_chance(corpus_of):
    groups = np.arange(300) // 3
    corpus = corpus_of(groups % 2, groups=groups)
    check = checked(
        corpus, torch.randn(100, 64, generator=torch.Generator().manual_seed(0))[groups]
    )
    assert (len(check.accuracy), len(check.units.unique()), check.folds) == (240, 80, 5)
    assert check.accuracy.mean() == pytest.approx(0.5, abs=0.12)
    # A group's members get one answer, so this shows that each result has its own unit beside it.
    assert all(len(check.accuracy[check.units == unit].unique()) == 1 for unit in check.units)
    assert check.validation.rows.tolist() == corpus.rows(Role.MONITOR).tolist()


def test_a_declared_val_split_is_scored_and_never_fitted_on(corpus_of):
    split = np.repeat(["train", "val", "test"], [60, 20, 20])
    folds = rows_by_fold(corpus_of(np.arange(100) % 2, split=split))
    assert sorted(row for _, scored in folds for row in scored) == list(range(80))
    assert {row for fit, _ in folds for row in fit} == set(range(60))


def test_an_encoder_that_used_labels_is_scored_on_the_monitoring_split_alone(corpus_of):
    corpus = corpus_of(np.arange(100) % 2)
    ((fit, scored),) = rows_by_fold(replace(corpus, split=replace(corpus.split, used_labels=True)))
    assert fit.tolist() == corpus.rows(Role.TRAIN).tolist()
    assert scored.tolist() == corpus.rows(Role.MONITOR).tolist()


@pytest.mark.parametrize(("images", "folds"), [(500, 5), (1800, 2), (3200, 1), (20_000, 1)])
def test_folds_are_added_only_until_enough_images_are_scored(corpus_of, images, folds):
    sizes = [len(scored) for _, scored in rows_by_fold(corpus_of(np.arange(images) % 10))]
    assert len(sizes) == folds and sum(sizes[:-1]) < ENOUGH_SCORED


def test_a_class_with_one_training_image_is_not_scored_without_it(corpus_of):
    labels, split = np.repeat([0, 1, 2, 0, 1, 2], [20, 20, 1, 4, 4, 4]), ["train"] * 41
    corpus = corpus_of(labels, split=split + ["test"] * 12)
    assert checked(corpus, torch.eye(3)[labels]).accuracy.tolist() == [1] * 40


@pytest.mark.slow
def test_twenty_labels_a_class_show_a_change_of_fifteen_points(corpus_of):
    pixels, labels = load_digits(return_X_y=True)
    pixels, generator = torch.tensor(pixels).float() - 5, torch.Generator().manual_seed(0)
    better, worse, as_bad = (
        pixels + spread * torch.randn(pixels.shape, generator=generator) for spread in (4, 6.1, 6.2)
    )

    def drawn(each, seed):
        return place_in_class(labels, np.random.default_rng(seed).random(len(labels))) < each

    def truth(values):
        features = Features(values, torch.from_numpy(labels), torch.arange(len(labels)))
        fits = (torch.from_numpy(drawn(16, seed)) for seed in range(5))
        hits = [fold_hits(features, [Fold(fit, ~fit)], CPU) for fit in fits]
        return np.mean([each[name].mean() for each in hits for name in VERDICT_SCORES])

    high, low, as_low = map(truth, (better, worse, as_bad))
    assert (high - low, as_low - low) == pytest.approx((0.15, 0), abs=0.01)
    gains, losses, unchanged = Counter(), Counter(), Counter()
    for seed in range(20):
        corpus = corpus_of(labels[chosen := drawn(20, seed)])
        good, bad, other = (checked(corpus, each[chosen]) for each in (better, worse, as_bad))
        courses = (gains, bad, good), (losses, good, bad), (unchanged, bad, other)
        for states, start, end in courses:
            judge = VerdictRules(warm=True)
            judge.remember(start)
            states[judge.verdict(replace(end, step=100), finished=True).state] += 1
    assert gains["learning"] >= 18 and losses["diverged"] >= 18
    assert unchanged["learning"] + unchanged["diverged"] <= 1
