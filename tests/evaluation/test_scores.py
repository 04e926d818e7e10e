import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import binomtest
from sklearn import linear_model, metrics, neighbors, pipeline, preprocessing
from sklearn.datasets import load_digits

from crl_lightning.data import load_corpus
from crl_lightning.data.decoding import on_disk
from crl_lightning.data.splitting.record import Role
from crl_lightning.evaluation import neighbors as search
from crl_lightning.evaluation.accuracy import Answers, classifier_scores, with_interval
from crl_lightning.evaluation.features import Features
from crl_lightning.evaluation.linear import LinearHead, LogisticRegression
from crl_lightning.evaluation.means import ClassMeans
from crl_lightning.evaluation.probing import (
    PENALTIES,
    Trial,
    choose_penalty,
    deal_folds,
    fit_probe,
    label_curve,
)

CPU = torch.device("cpu")


def features(values, labels):
    labels = torch.as_tensor(labels)
    return Features(torch.as_tensor(values).float(), labels, torch.arange(len(labels)))


@pytest.fixture(scope="module")
def digits():
    """Raw pixels, some of them constant, as training and test features."""
    everything = features(*load_digits(return_X_y=True))
    return everything.select(everything.rows < 1000), everything.select(everything.rows >= 1000)


def regression(penalty, count):
    return linear_model.LogisticRegression(C=1 / (penalty * count), solver="newton-cg", tol=1e-9)


@pytest.mark.parametrize("penalty", [1e-1, 1e-3, 1e-5])
@pytest.mark.parametrize("scale", [1.0, 1e-5])
def test_the_probe_converges_to_scikit_learns_solution(digits, penalty, scale):
    train, test = digits
    reference = pipeline.make_pipeline(preprocessing.StandardScaler(), regression(penalty, 1000))
    expected = reference.fit(train.values.double(), train.labels).predict_proba(test.values)
    head = LogisticRegression(train._replace(values=train.values * scale), 10).solve(penalty)
    difference = head.logits(test.values * scale).softmax(1).numpy() - expected
    assert np.abs(difference).sum(axis=1).mean() < 2e-3


def test_collapsed_features_give_the_class_frequencies():
    train = features(torch.full((10, 4), 0.3), [0] * 7 + [1] * 3)
    head = LogisticRegression(train, 2).solve(1e-4)
    assert head.logits(train.values).softmax(1)[0].tolist() == pytest.approx([0.7, 0.3], abs=1e-3)


def test_noisier_labels_get_a_stronger_penalty(digits):
    train, test = digits
    shuffled = train.labels[torch.randperm(1000, generator=torch.Generator().manual_seed(0))]
    noisy = train._replace(labels=train.labels.where(train.rows % 2 == 0, shuffled))
    strong, weak = (
        choose_penalty([Trial(LogisticRegression(x, 10), test)]) for x in (noisy, train)
    )
    assert strong > weak


def test_cross_validation_picks_the_penalty_that_a_plain_loop_does():
    corpus = load_corpus("sklearn:digits")
    rows = corpus.rows(Role.TRAIN, Role.MONITOR)[:400]
    train = features(*load_digits(return_X_y=True)).select(torch.from_numpy(rows))
    x, y = preprocessing.scale(train.values.double()), train.labels.numpy()
    fold = deal_folds(y, corpus.units(rows), 3)

    def loss(penalty, held):
        model = regression(penalty, (~held).sum()).fit(x[~held], y[~held])
        return metrics.log_loss(y[held], model.predict_proba(x[held]), normalize=False)

    expected = min(PENALTIES[3:10], key=lambda p: sum(loss(p, fold == f) for f in range(3)))
    fitted = fit_probe(corpus, train, CPU, folds=3)
    assert (fitted.penalty, len(fitted.train.rows)) == (expected, 400)


def test_folds_keep_units_whole_and_spread_each_class():
    units = np.random.default_rng(0).integers(60, size=300)
    fold = deal_folds(units % 4, units, 5)
    assert all(len(set(fold[units == unit])) == 1 for unit in set(units))
    for label, each in itertools.product(range(4), range(5)):
        assert 2 <= len(set(units[(units % 4 == label) & (fold == each)])) <= 4


def test_the_label_curve_is_that_of_scikit_learn_on_so_many_labels(digits):
    train, test = digits
    curve, scaler = label_curve(train, test, 10, 0, CPU), preprocessing.StandardScaler()
    assert {each: len(hits) for each, hits in curve.items()} == dict.fromkeys(
        (1, 2, 5, 10, 20, 50), 5
    )
    x, y, rng = scaler.fit_transform(train.values), train.labels.numpy(), np.random.default_rng(1)
    for each, slack in ((2, 0.06), (20, 0.015)):
        accuracies = []
        for _ in range(10):
            rows = np.concatenate(
                [rng.permutation(np.flatnonzero(y == c))[:each] for c in range(10)]
            )
            model = linear_model.LogisticRegression(C=50 / 64).fit(x[rows], y[rows])
            accuracies.append(model.score(scaler.transform(test.values), test.labels))
        assert float(curve[each].double().mean()) == pytest.approx(np.mean(accuracies), abs=slack)


def scores_of(logits, labels):
    classes, data = logits.shape[1], features(logits, labels)
    answers = Answers.of(LinearHead(torch.eye(classes), torch.zeros(classes)), data)
    return classifier_scores("p", answers, data.labels, data.rows, classes)


def test_accuracies_are_hand_counts_on_imbalanced_labels_with_an_absent_class():
    # Classes 0 to 6 come in order, by their logits or as ties, so a label k has k rivals.
    for logits in (-torch.arange(7.0).expand(8, 7), torch.zeros(8, 7)):
        scores = scores_of(logits, [0] * 5 + [1, 4, 5])
        found = [scores[f"p/{name}"] for name in ("top1", "top5", "balanced", "avg_2")]
        assert found == pytest.approx([5 / 8, 7 / 8, 1 / 4, (6 + 5 + 2 + 1) / 24])
    assert "p/avg_5" not in scores_of(torch.eye(4), [0, 1, 2, 3])


@pytest.mark.parametrize("ways", [2, 5])
def test_accuracy_among_a_few_classes_is_the_mean_over_every_such_task(ways):
    rng = np.random.default_rng(ways)
    labels = rng.choice(7, 200, p=np.arange(1, 8) / 28)
    logits = rng.normal(size=(200, 7)) + np.eye(7)[labels]
    tasks = [
        np.mean([(logits[labels == c][:, task].argmax(1) == i).mean() for i, c in enumerate(task)])
        for task in map(list, itertools.combinations(range(7), ways))
    ]
    scores = scores_of(logits, labels)
    assert scores[f"p/avg_{ways}"] == pytest.approx(np.mean(tasks))
    assert scores["p/balanced"] == pytest.approx(
        metrics.balanced_accuracy_score(labels, logits.argmax(1))
    )


@pytest.mark.parametrize("right", [0, 3, 700, 1000])
def test_the_interval_of_independent_images_is_wilsons(right):
    scores = with_interval("a", torch.arange(1000) < right, torch.arange(1000))
    expected = binomtest(right, 1000).proportion_ci(method="wilson")
    assert (scores["a_low"], scores["a_high"]) == pytest.approx(expected, abs=1e-4)


def test_intervals_cover_the_truth_when_groups_err_together():
    rng, groups, covered = np.random.default_rng(0), torch.arange(30).repeat_interleave(20), []
    for _ in range(2000):
        hits = torch.from_numpy(rng.random(600) < rng.beta(1.4, 0.6, 30).repeat(20))
        found = [with_interval("a", hits, units) for units in (groups, torch.arange(600))]
        covered.append([each["a_low"] <= 0.7 <= each["a_high"] for each in found])
    by_group, by_image = np.mean(covered, axis=0)
    assert 0.93 <= by_group <= 0.99
    assert by_image < 0.6


def test_an_interval_widens_with_the_scatter_between_draws():
    steady = (torch.arange(4000).view(4, 1000) % 2 == torch.arange(4)[:, None] % 2).double()
    scattered = torch.arange(4)[:, None].expand(4, 1000) % 2
    widths = [
        with_interval("a", hits, torch.arange(1000))["a_high"] for hits in (steady, scattered)
    ]
    assert widths[0] < 0.54 < 0.8 < widths[1]


def test_knn_equals_scikit_learns(digits):
    train, test = digits
    reference = neighbors.KNeighborsClassifier(
        20, metric="cosine", weights=lambda d: np.exp(-d / 0.07)
    )
    expected = reference.fit(train.values, train.labels).score(test.values, test.labels)
    assert float(search.knn_hits(train, test).mean()) == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["spread", "shared offset", "tight clusters", "zeros"])
def test_the_search_in_bf16_finds_the_exact_neighbours(kind, monkeypatch):
    for name, value in {"_FEWEST_PAIRS": 0, "_BLOCK": 290, "_QUERIES": 64}.items():
        monkeypatch.setattr(search, name, value)
    monkeypatch.setattr(search, "has_fast_bf16", lambda _: True)
    noise = torch.randn(800, 24, generator=torch.Generator().manual_seed(0))
    values = {
        "spread": noise,
        "shared offset": noise + 10,
        "tight clusters": 0.01 * noise + noise[torch.arange(800) % 3],
        "zeros": noise * (torch.arange(800) % 5 > 0)[:, None],
    }[kind]
    train, test = (features(part, [0] * len(part)) for part in values.split(600))
    exact = F.normalize(test.values.double()) @ F.normalize(train.values.double()).T
    similarities, places = search.nearest(train, test, 20, CPU)
    for found in (similarities.double(), exact.gather(1, places)):
        torch.testing.assert_close(found, exact.topk(20).values, rtol=0, atol=1e-6)
    assert all(len(set(row)) == 20 for row in places.tolist())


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
    hits = ClassMeans(train, 10).few_shot_hits(test, shots, 200)
    assert float(hits.double().mean()) == pytest.approx(np.mean(accuracies), abs=noise)


def test_the_mean_classifier_takes_dot_products_and_never_a_class_with_no_example(digits):
    train, test = digits
    bank, queries = (preprocessing.normalize(x.values - train.values.mean(0)) for x in digits)
    means = np.array([bank[train.labels == c].mean(axis=0) for c in range(10)])
    answers = Answers.of(ClassMeans(train, 12).head(), test)
    np.testing.assert_array_equal(answers.choices, (queries @ means.T).argmax(axis=1))


def test_features_past_the_limit_live_in_a_nameless_file(digits, monkeypatch, cache_dir):
    def mapped():
        return open("/proc/self/maps").read().count(str(cache_dir))

    expected = LogisticRegression(digits[0], 10).solve(1e-2)
    monkeypatch.setattr(on_disk, "MEMORY_SHARE", 0)
    train = digits[0].select(torch.arange(1000))
    problem = LogisticRegression(train, 10)
    assert (mapped(), list(cache_dir.iterdir())) == (2, [])
    torch.testing.assert_close(problem.solve(1e-2), expected)
    del train, problem
    assert mapped() == 0
