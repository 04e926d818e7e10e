"""The choice among a training's start, its end and their blends."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

from crl_lightning.evaluation.choice import SHARES, choose, choose_without_labels
from crl_lightning.evaluation.verdict import Verdict

COUNT = 1000


def scored(hits, probe=None):
    hits = torch.as_tensor(hits).double()
    scores = {"probe/top1": float(hits.mean()) if probe is None else probe}
    return SimpleNamespace(step=9, accuracy=hits, units=torch.arange(COUNT), folds=1, scores=scores)


def right(count, probe=None):
    return scored(np.arange(COUNT) < count, probe)


@pytest.mark.parametrize(
    ("counts", "share", "words"),
    [
        ((750, 780, 800), 1, "keeps the last weights"),
        ((750, 780, 600), 2 / 3, "keeps a blend 67%"),
        ((702, 701, 700), 0, "training showed no gain"),
        ((690, 650, 600), 0, "last weights were worse"),
    ],
)
def test_the_most_accurate_is_kept_if_its_gain_is_shown(counts, share, words):
    choice = choose(right(700), dict(zip(SHARES, map(right, counts), strict=True)))
    assert choice.share == share and words in choice.verdict.sentence
    assert choice.verdict.scores["verdict/accuracy"] == (max(counts) if share else 700) / COUNT


def test_other_gains_do_not_excuse_a_worse_probe():
    start, worse = right(700, probe=0.9), right(800, probe=0.89)
    assert choose(start, {0.5: right(750, probe=0.9), 1.0: worse}).share == 0.5
    choice = choose(start, {1.0: worse})
    assert choice.share == 0 and "probe 1.0 points lower" in choice.verdict.sentence


def test_a_gain_must_pass_a_paired_t_test_that_allows_for_the_three_tries():
    rng, kept = np.random.default_rng(0), []
    for _ in range(200):
        start, *others = rng.random((4, COUNT)) < [[0.7], [0.74], [0.74], [0.74]]
        choice = choose(scored(start), dict(zip(SHARES, map(scored, others), strict=True)))
        tests = [stats.ttest_rel(o * 1.0, start * 1.0, alternative="greater") for o in others]
        ratio = 3 * min(test.pvalue for test in tests) / stats.norm.sf(2.5)
        assert (choice.share > 0) == (ratio < 1) or ratio == pytest.approx(1, rel=0.05)
        kept.append(choice.share > 0)
    assert 20 < sum(kept) < 180


def test_without_labels_only_a_collapse_brings_the_start_back():
    last = Verdict(9, "collapsed", "the features are constant", "lower the rate", bad=True)
    assert choose_without_labels(last).share == 0
    assert (
        choose_without_labels(last._replace(state="plateaued"))
        == choose_without_labels(None)
        == (1, None)
    )
