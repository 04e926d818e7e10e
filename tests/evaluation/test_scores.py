import numpy as np
import pytest
import torch
from sklearn import linear_model, neighbors, pipeline, preprocessing
from sklearn.datasets import load_digits

from crl_lightning.evaluation.accuracy import probe_scores
from crl_lightning.evaluation.features import Features
from crl_lightning.evaluation.linear import LinearHead, LogisticRegression, choose_penalty
from crl_lightning.evaluation.neighbors import few_shot_hits, knn_hits


def features(values, labels):
    labels = torch.as_tensor(labels)
    return Features(torch.as_tensor(values).float(), labels, torch.arange(len(labels)))


@pytest.fixture(scope="module")
def digits():
    """Raw pixels, some of them constant, as training and test features."""
    everything = features(*load_digits(return_X_y=True))
    return everything.select(everything.rows < 1000), everything.select(everything.rows >= 1000)


@pytest.mark.parametrize("penalty", [1e-1, 1e-3, 1e-5])
@pytest.mark.parametrize("scale", [1.0, 1e-5])
def test_the_probe_converges_to_scikit_learns_solution(digits, penalty, scale):
    train, test = digits
    reference = pipeline.make_pipeline(
        preprocessing.StandardScaler(),
        linear_model.LogisticRegression(C=1 / (penalty * 1000), solver="newton-cg", tol=1e-9),
    ).fit(train.values.double(), train.labels)
    head = LogisticRegression(train._replace(values=train.values * scale), 10).solve(penalty)
    difference = head.logits(test.values * scale).softmax(1).numpy() - reference.predict_proba(
        test.values
    )
    assert np.abs(difference).sum(axis=1).mean() < 2e-3


def test_collapsed_features_give_the_class_frequencies():
    train = features(torch.full((10, 4), 0.3), [0] * 7 + [1] * 3)
    head = LogisticRegression(train, 2).solve(1e-4)
    assert head.logits(train.values).softmax(1)[0].tolist() == pytest.approx([0.7, 0.3], abs=1e-3)


def test_noisier_labels_get_a_stronger_penalty(digits):
    train, test = digits
    shuffled = train.labels[torch.randperm(1000, generator=torch.Generator().manual_seed(0))]
    noisy = train._replace(labels=train.labels.where(train.rows % 2 == 0, shuffled))
    assert choose_penalty(noisy, test, 10) > choose_penalty(train, test, 10)


def test_accuracies_are_hand_counts_on_imbalanced_labels_with_an_absent_class():
    # The logits rank classes 0 to 6 in order, so a label is within the top k if it is below k.
    logits = -torch.arange(7.0).expand(8, 7)
    scores = probe_scores(
        LinearHead(torch.eye(7), torch.zeros(7)), features(logits, [0] * 5 + [1, 4, 5])
    )
    assert scores == pytest.approx({"probe/top1": 5 / 8, "probe/top5": 7 / 8})


def test_knn_equals_scikit_learns(digits):
    train, test = digits
    reference = neighbors.KNeighborsClassifier(
        20, metric="cosine", weights=lambda d: np.exp(-d / 0.07)
    )
    expected = reference.fit(train.values, train.labels).score(test.values, test.labels)
    assert float(knn_hits(train, test).mean()) == pytest.approx(expected)


@pytest.mark.parametrize("shots", [1, 5, 1000])
def test_few_shot_equals_a_plain_loop(digits, shots):
    train, test = digits
    bank, queries = (preprocessing.normalize(x.values - train.values.mean(0)) for x in digits)
    rng, accuracies = np.random.default_rng(0), []
    for _ in range(200):
        means = [rng.permutation(bank[train.labels == c])[:shots].mean(axis=0) for c in range(10)]
        predicted = (queries @ preprocessing.normalize(means).T).argmax(axis=1)
        accuracies.append(np.mean(predicted == test.labels.numpy()))
    noise = 4 * np.std(accuracies) * (2 / 200) ** 0.5 + 1e-9
    assert float(few_shot_hits(train, test, shots, 200).mean()) == pytest.approx(
        np.mean(accuracies), abs=noise
    )
