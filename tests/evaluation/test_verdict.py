from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

from crl_lightning.evaluation.advice import advise
from crl_lightning.evaluation.evaluator import Evaluation
from crl_lightning.evaluation.verdict import NO_LABELS, NOISE, paired_gain
from crl_lightning.evaluation.verdict_rules import VerdictRules

HEALTHY = {"rankme": 80, "spread": 0.5, "retrieval": 0.5, "alignment": 0.3}


def check(step, accuracy=None, images=2000, moved=1.0, **health):
    """Images are solved in order of their number, so a higher accuracy loses none of them."""
    made = Evaluation(step, {}, None, None, None, weights=torch.ones(4) + moved * step)
    made.add_health(HEALTHY | health)
    if accuracy is not None:
        made.units = torch.arange(images)
        made.accuracy = (made.units < accuracy * images).double()
    return made


def last_verdict(checks, warmup=0, finished=False, warm=False):
    judge = VerdictRules(warm)
    return [judge.verdict(each, warmup, finished) for each in checks][-1]


def curve(*accuracies, **options):
    return [check(100 * place, accuracy, **options) for place, accuracy in enumerate(accuracies)]


@pytest.mark.parametrize(
    ("checks", "state", "bad"),
    [
        (curve(0.3), "too early to tell", False),
        (curve(0.3, 0.4), "learning", False),
        (curve(0.3, 0.4, 0.45, 0.5), "learning", False),
        (curve(0.3, 0.4, 0.4, 0.4), "plateaued", False),
        (curve(0.8, 0.99), "learning", False),
        (curve(0.3, 0.3, 0.3, 0.3), "plateaued", True),
        ([check(0, 0.3), check(1000, 0.3)], "plateaued", True),
        (curve(0.3, 0.4, explained=0.7), "learning", False),
        (curve(0.3, 0.3, 0.3, 0.3, explained=0.7), "shortcut", True),
        (curve(0.3, 0.5, 0.4, explained=0.7), "shortcut", True),
        ([check(0), check(100, explained=0.7), check(200, explained=0.5)], "diverged", True),
        ([check(0), check(100, explained=0)], NO_LABELS, False),
        ([check(0), check(600, explained=0)], "plateaued", True),
        ([check(0, explained=-1), check(100, rankme=8, explained=0.5)], NO_LABELS, False),
        ([check(100, rankme=1.2, centered_rank=1)], "collapsed", True),
        ([check(10, rankme=1.2, centered_rank=1)], "too early to tell", False),
        ([check(100, rankme=1.2, centered_rank=30)], NO_LABELS, False),
        # Healthy runs can dip at first.
        (curve(0.3, 0.25), "too early to tell", False),
        (curve(0.3, 0.22, 0.23, 0.24, 0.25, 0.26, 0.27), "too early to tell", False),
        (curve(0.3, 0.4, moved=0), "plateaued", True),
        (curve(0.3, 0.3, retrieval=0.96), "shortcut", True),
        (curve(0.3, 0.2, retrieval=0.96), "shortcut", True),
        (curve(0.3, 0.4, retrieval=0.99), "learning", False),
        (curve(0.3, 0.4, images=30, retrieval=1, alignment=0), "shortcut", True),
        (curve(0.5, 0.6, images=200, retrieval=1, alignment=0), "learning", False),
        (curve(1, 1, retrieval=1), "too early to tell", False),
        (
            [check(0, 0.3, 30), check(100, 0.3, 30, rankme=8, retrieval=0.9)],
            "too early to tell",
            False,
        ),
        ([check(0, 0.3, 30), check(100, 0.36, 30, rankme=8)], "collapsed", True),
        (curve(0.3, 0.32, retrieval=0.96), "learning", False),
        (curve(0.3, 0.15), "diverged", True),
        (curve(0.3, 0.25, 0.25, 0.25), "diverged", True),
        (curve(0.3, 0.6, 0.45), "diverged", True),
        (curve(0.3, 0.4, spread=1e-5), "collapsed", True),
        (curve(0.3, 0.4, embedding_spread=0), "collapsed", True),
        (curve(0.3, spread=1e-5), "too early to tell", False),
        ([check(0, 0.3), check(100, 0.3, rankme=8)], "collapsed", True),
        ([check(0, 0.3), check(100, 0.9, rankme=2)], "learning", False),
        ([check(0, 1), check(100, 1, rankme=2)], "too early to tell", False),
        ([check(0), check(100)], NO_LABELS, False),
        ([check(0), check(4, rankme=8)], NO_LABELS, False),
        ([check(0), check(100, rankme=8)], "collapsed", True),
        ([check(0), check(100, rankme=8, retrieval=0.9)], NO_LABELS, False),
        ([check(100, 0.3), check(200, 0.9)], "too early to tell", False),
        # Thirty images can show neither a gain of ten points nor that there is none.
        (curve(0.3, 0.4, images=30), "too early to tell", False),
        (curve(0.3, 0.3, images=30, retrieval=0.96), "too early to tell", False),
        (curve(1, 1, 1, 1, retrieval=0.96), "too early to tell", False),
    ],
)
def test_each_course_gets_its_verdict(checks, state, bad):
    verdict = last_verdict(checks)
    assert (verdict.state, verdict.bad) == (state, bad)
    assert verdict.sentence.startswith(state.capitalize())
    assert ". " not in verdict.sentence


@given(
    st.lists(st.sampled_from([0.1, 0.3, 0.5, 0.99]), min_size=1, max_size=6),
    st.sampled_from([0, 1]),
    st.sampled_from([0.1, 1]),
)
def test_nothing_has_plateaued_during_the_warm_up(accuracies, moved, retrieval):
    checks = curve(*accuracies, moved=moved, retrieval=retrieval)
    assert last_verdict(checks, warmup=500).state in ("too early to tell", "learning")


def test_a_run_that_recovers_is_reminded_of_its_collapse():
    verdict = last_verdict([check(0, 0.3), check(100, 0.3, rankme=3), check(200, 0.4)])
    assert verdict.state == "learning"
    assert verdict.next_step.startswith("it had collapsed at step 100")


@pytest.mark.parametrize("retrieval", [0.5, 0.99])
def test_a_pretrained_encoder_is_allowed_no_early_dip(retrieval):
    verdict = last_verdict(curve(0.7, 0.64, retrieval=retrieval), warm=True)
    assert (verdict.state, verdict.bad) == ("diverged", True)
    assert "has got worse, since validation accuracy is 64.0% against 70.0%" in verdict.evidence
    assert verdict.next_step.startswith("keep the starting weights")


def test_a_pretrained_encoder_that_may_have_got_worse_is_not_told_to_train_for_longer():
    verdict = last_verdict(curve(0.7, 0.6, images=30), finished=True, warm=True)
    assert verdict.state == "too early to tell"
    assert verdict.next_step == "validate on more labelled examples"


@pytest.mark.parametrize(
    ("images", "probe", "knn", "added"),
    [
        (30, 0.2, 0.01, ", while the test set shows probe +20.0 points, kNN +1.0 points"),
        (30, 0, -0.1, ", while the test set shows probe +0.0 points, kNN -10.0 points"),
        (30, 0.02, -0.02, ""),
        (2000, 0.2, 0.05, ""),
        (2000, 0.2, -0.02, ", while the test set shows probe +20.0 points, kNN -2.0 points"),
    ],
)
def test_a_test_result_that_tells_another_story_is_stated_and_decides_nothing(
    images, probe, knn, added
):
    verdict = last_verdict(curve(0.3, 0.4, images=images), finished=True)
    stated = verdict.with_test_result({"probe": probe, "kNN": knn})
    assert stated == verdict._replace(evidence=verdict.evidence + added)


def test_the_margin_is_that_of_a_paired_t_test():
    rng = np.random.default_rng(0)
    before = rng.random(5000)
    after = before + rng.normal(0.01, 0.3, 5000)
    gain = paired_gain(torch.tensor(before), torch.tensor(after), torch.arange(5000))
    level = 1 - 2 * scipy.stats.norm.sf(NOISE)
    interval = scipy.stats.ttest_rel(after, before).confidence_interval(level)
    assert (gain.change - gain.margin, gain.change + gain.margin) == pytest.approx(
        interval, abs=3e-5
    )


def test_cross_validation_widens_the_noise_by_a_tenth():
    start, end = curve(0.3, 0.4)
    one, five = (last_verdict([start, replace(end, folds=folds)]).scores for folds in (1, 5))
    assert five["verdict/noise"] == pytest.approx(1.1 * one["verdict/noise"])


@pytest.mark.parametrize(("groups", "size"), [(8, 1), (200, 1), (20, 30)])
def test_noise_alone_is_seldom_called_a_gain(groups, size):
    generator, units = torch.Generator().manual_seed(0), torch.arange(groups).repeat(size)
    draws = (torch.rand(1000, 2, groups, generator=generator) < 0.5).double()[..., units]
    assert np.mean([paired_gain(*pair, units).rose for pair in draws]) <= 0.015


def test_a_long_run_keeps_few_checks_and_a_restored_judge_agrees():
    judge, restored = VerdictRules(), VerdictRules()
    for step in range(0, 100_000, 100):
        judge.remember(check(step, min(0.5, 0.1 + step / 10_000), images=1000))
    restored.load_state_dict(judge.state_dict())
    assert len(judge.state_dict()["history"]) < 80
    final = check(100_000, 0.5, images=1000)
    assert restored.verdict(final) == judge.verdict(final)
    assert judge.verdict(final).state == "plateaued"


def test_advice_counts_collisions_and_the_negatives_that_a_rare_class_needs():
    bound = {"k": 100, "tau": 0.25, "a": 1 - 0.99**100, "lemma_bound_vacuous": 0}
    collisions, rare = advise({f"bound/{name}": value for name, value in bound.items()})
    assert "25.0% of negatives" in collisions
    assert "25.0 of its 100" in collisions
    assert "37% of the time" in rare
    assert "299 negatives" in rare  # 0.99 ** 299 is just under 5%
    assert advise({"probe/top1": 0.5}) == []
