import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from crl_lightning.errors import UserError
from crl_lightning.losses import nt_xent
from crl_lightning.theory import all_bounds, best_temperature, binary_bounds, view_bounds
from tests.theory.reference import BruteForce, sample

modes, losses = st.sampled_from(["loo", "plugin"]), st.sampled_from(["logistic", "hinge"])
sizes, seeds = st.lists(st.integers(2, 3), min_size=2, max_size=3), st.integers(0, 999)
SLACK = 1e-10


def rising(*values):
    return all(low <= high + SLACK for low, high in itertools.pairwise(values))


@given(sizes, modes, losses, st.integers(1, 2), st.booleans(), st.sampled_from([1, 5]), seeds)
def test_same_class_pairs_match_brute_force(sizes, mode, loss, k, declared, width, seed):
    embeddings, labels = sample(sizes, seed, width)
    options = {"loss": loss, "mode": mode, "rho": [5, 1, 2][: len(sizes)] if declared else None}
    result = all_bounds(embeddings, labels, 0.7, k=k, blocks=[2], **options)
    expected = BruteForce(embeddings, labels, 0.7, **options).latent(k)
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=SLACK)
    assert not any(value for name, value in result.items() if name.endswith("_se"))


@given(sizes, modes, losses, st.integers(1, 2), st.booleans(), seeds)
def test_views_match_brute_force_and_their_bounds_hold(sizes, mode, loss, k, both_views, seed):
    first, labels = sample(sizes, seed)
    second = first + seed % 3 * torch.randn_like(first)
    result = view_bounds(
        first, second, labels, 0.7, k=k, both_views=both_views, loss=loss, mode=mode
    )
    expected = BruteForce(first, labels, 0.7, loss, mode).views(second, k, both_views)
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=SLACK)
    assert rising(result["L_mu_aug"], result["lemma_bound_aug"])
    assert loss == "hinge" or rising(result["CE_aug"], result["CE_bound_aug"])


@given(sizes, modes, losses, st.integers(1, 3), st.sampled_from([0.1, 1, 10]), seeds)
def test_every_inequality_holds(sizes, mode, loss, k, temperature, seed):
    embeddings, labels = sample(sizes, seed, noise=seed % 4 / 2)
    r = all_bounds(embeddings, labels, temperature, k=k, loss=loss, mode=mode, blocks=[2])
    assert rising(r["ell0"] * r["err_binary"], r["L_mu"], r["L_neq_block2"], r["L_neq"])
    assert rising(r["L_neq"], r["lemma_bound"])
    assert rising(r["L_neq_block2"], r["lemma_bound_block2"], r["lemma_bound"])
    assert rising(0, r["jensen_gap"], r["jensen_gap_limit"] + 1e-7)
    assert rising(0, r["collision_gap"], r["collision_gap_limit"])
    assert r["collision_part"] + r["non_collision_part"] == pytest.approx(r["L_un_1"])
    assert rising(r["J_k"], r["L_un_k"])
    if loss == "logistic":
        assert rising(r["CE_no_prior"], r["CE_bound_bao"])
        for name in ("", "_least", "_arora", "_nozawa", "_ash"):
            assert rising(r["CE"], r.get(f"CE_bound{name}", math.inf))
        assert ("CE_bound_ash" in r) == (len(set(sizes)) == 1)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["loo", "plugin"])
@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_sampling_is_unbiased_and_its_standard_error_is_honest(mode, loss):
    first, labels = sample([2, 6, 3, 2], seed=1)
    second = first + torch.randn_like(first)
    options = {"k": 2, "loss": loss, "mode": mode, "rho": [0.4, 0.1, 0.3, 0.2]}

    def measure(**sampling):
        views = view_bounds(first, second, labels, both_views=True, **options, **sampling)
        return all_bounds(first, labels, blocks=[2], **options, **sampling) | views

    exact, draws = measure(tuples=150_000), [measure(tuples=300, seed=2 * s) for s in range(100)]
    for name in ("L_un_1", "L_eq", "L_neq_block2", "L_un_k", "J_k", "L_aug_k", "lemma_bound_aug"):
        values, errors = (torch.tensor([d[key] for d in draws]) for key in (name, f"{name}_se"))
        assert exact[f"{name}_se"] == 0
        assert abs(values.mean() - exact[name]) < 0.35 * values.std(), name
        assert 0.75 < errors.square().mean().sqrt() / values.std() < 1.3, name


def test_sampled_tasks_follow_uneven_class_weights():
    embeddings, labels = sample([40, 2, 3, 2, 4, 2, 2, 3, 2], seed=2, noise=0.6)
    rho = [1, 30, 2, 9, 1, 20, 3, 1, 5]
    result = all_bounds(embeddings, labels, rho=rho, blocks=[], tuples=20_000)
    expected = BruteForce(embeddings, labels, 1, "logistic", "loo", rho).task(5)
    for name, value in zip(("L_mu_5_way", "avg_5"), expected, strict=True):
        assert 0 < result[f"{name}_se"] < 0.01
        assert abs(result[name] - value) < 3.5 * result[f"{name}_se"]


def test_views_follow_nt_xent_and_would_break_the_bound_uncorrected():
    # The views agree and the classes are noise, as for an encoder that has learned a shortcut.
    torch.manual_seed(0)
    first, labels = F.normalize(torch.randn(4000, 16)), torch.arange(4000) % 10
    second = F.normalize(first + 0.05 * torch.randn_like(first))
    result = view_bounds(first, second, labels, 0.2, k=99, both_views=True)
    batches = torch.stack([first, second]).split(100, dim=1)
    trained = np.mean([nt_xent(batch, 0.2) for batch in batches])
    assert result["L_aug_k"] == pytest.approx(trained, abs=0.02)
    assert result["L_aug_k"] - math.log(198 / 10) < result["CE_aug"] <= result["CE_bound_aug"]
    assert result["CE_bound_aug_vacuous"] == result["CE_bound_van_elst_vacuous"] == 1


def test_the_published_bounds_follow_their_formulas():
    embeddings = F.normalize(sample([4, 4, 4], seed=3, noise=0.3)[0])
    labels = sample([4, 4, 4], seed=3)[1]
    r = all_bounds(embeddings, labels, 0.5, k=3, blocks=[])
    covered = np.mean([len(set(draws)) == 3 for draws in itertools.product(range(3), repeat=4)])
    excess, clear, norm_term = r["L_un_k"] - r["Col"], (2 / 3) ** 3, 2 * math.log(math.cosh(2))
    assert r["CE_bound_arora"] == pytest.approx(excess / (clear * covered))
    assert r["CE_bound_nozawa"] == pytest.approx((r["L_un_k"] + excess) / covered)
    assert r["CE_bound_ash"] == pytest.approx(2 * 2 * excess / clear)
    assert r["CE_bound_bao"] == pytest.approx(r["L_un_k"] + norm_term)
    assert all_bounds(embeddings, labels, k=1, blocks=[])["CE_bound_arora"] == math.inf

    v = view_bounds(embeddings, embeddings, labels, 0.5, k=3, mode="plugin")
    means = torch.stack([embeddings[labels == label].mean(dim=0) for label in labels])
    sigma = 2 * float((embeddings - means).norm(dim=1).mean())
    assert v["CE_bound_van_elst"] == pytest.approx(v["L_aug_k"] + sigma + norm_term)


@pytest.mark.parametrize(("loss", "scale"), [("logistic", 1), ("hinge", 1), ("logistic", 300)])
def test_no_temperature_on_a_grid_beats_the_best(loss, scale):
    embeddings, labels = sample([8, 9, 7], seed=4)
    embeddings *= scale
    best = best_temperature(embeddings, labels, loss=loss)
    bounds = [
        binary_bounds(embeddings, labels, temperature, loss=loss, blocks=[])["lemma_bound"]
        for temperature in (best, *np.geomspace(0.05, 100, 30) * scale**2)
    ]
    assert bounds[0] <= min(bounds) + 1e-4


def test_a_collapsed_encoder_is_at_chance_not_below_it():
    # Subtracting tau instead of tau * ln 2 would give 0.386 here, below the loss it should bound.
    embeddings, labels = torch.ones(400, 2), torch.arange(400) % 2
    result = all_bounds(embeddings, labels, best_temperature(embeddings, labels), k=64)
    assert result["lemma_bound"] == pytest.approx(math.log(2)) == result["L_mu"]
    assert result["err_binary"] == pytest.approx(1) == result["err_top1"]
    assert all(value for name, value in result.items() if name.endswith("_vacuous"))


def test_huge_scores_stay_finite():
    embeddings, labels = sample([30, 30, 30], seed=5)
    result = all_bounds(embeddings * 1e4, labels, 0.01, k=8, tuples=1000)
    assert all(map(math.isfinite, result.values()))
    assert rising(result["CE"], result["CE_bound"])


@pytest.mark.parametrize(
    ("embeddings", "labels", "options", "message"),
    [
        (torch.ones(4, 2), [0, 0, 0, 0], {}, "two classes"),
        (torch.ones(3, 2), [0, 0, 1], {}, "two examples"),
        (torch.ones(3, 2), [0, 0, 1, 1], {}, "do not match"),
        (torch.full((4, 2), torch.nan), [0, 0, 1, 1], {}, "NaN"),
        (torch.ones(4, 2), [0, 0, 1, 1], {"rho": [1, 2, 3]}, "each of the 2 classes"),
        (torch.ones(4, 2), [0, 0, 1, 1], {"k": 0}, "0 negatives"),
        (torch.ones(4, 2), [0, 0, 1, 1], {"temperature": math.inf}, "positive number"),
    ],
)
def test_bad_input_is_refused(embeddings, labels, options, message):
    with pytest.raises(UserError, match=message):
        all_bounds(embeddings, torch.tensor(labels), **options)


@pytest.mark.parametrize("noise", [0, 0.02, 0.2])
def test_sampling_never_takes_a_tight_bound_below_what_it_bounds(noise):
    labels = torch.arange(400) % 8
    for seed in range(6):
        torch.manual_seed(seed)
        first, second = F.normalize(torch.eye(8)[labels] + noise * torch.randn(2, 400, 8), dim=-1)
        options = {"k": 510, "tuples": 1000, "seed": seed}
        r = all_bounds(first, labels, 0.05, blocks=[], **options)
        r |= view_bounds(first, second, labels, 0.05, **options)
        assert rising(r["Col"], r["J_k"], r["L_un_k"])
        assert rising(r["CE"], r["CE_bound_least"], r["CE_bound"], r["CE_bound_arora"])
        assert rising(r["CE_aug"], r["CE_bound_aug"])
        assert rising(r["L_mu_aug"], r["lemma_bound_aug"])
        assert noise or r["CE_bound"] < 1e-6


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_errors_do_not_depend_on_the_scale(scale):
    embeddings, labels = sample([20, 20, 20, 20, 20], seed=6)
    for rows in (embeddings, torch.full_like(embeddings, 0.1)):
        plain, scaled = (all_bounds(rows * s, labels, tuples=500) for s in (1, scale))
        for name in ("err_binary", "err_top1", "avg_5"):
            assert scaled[name] == pytest.approx(plain[name])
