import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from crl_lightning.errors import UserError
from crl_lightning.theory import certify_means, certify_top1, kl_upper

DELTA, TRIALS = 0.1, 200
CENTRES = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1]])


def draw(groups, size, generator):
    """Unit embeddings of three classes. Members of a group nearly coincide."""
    labels = torch.arange(groups) % 3
    shared = CENTRES[labels] + 0.8 * torch.randn(groups, 3, generator=generator)
    units = torch.arange(groups).repeat_interleave(size)
    noise = 0.05 * torch.randn(len(units), 3, generator=generator)
    return F.normalize(shared[units] + noise), labels[units], units


def truth(fit, generator):
    """The mean classifier's losses on a sample so large that it stands for the population."""
    embeddings, labels, _ = draw(900_000, 1, generator)
    means = torch.stack([fit[0][fit[1] == label].mean(dim=0) for label in range(3)])
    scores = embeddings @ means.T / 0.5
    margins = (scores.gather(1, labels[:, None]) - scores)[~F.one_hot(labels).bool()]
    return {
        "L_mu": float(F.softplus(-margins).mean()),
        "err_binary": float((margins <= 0).float().mean()),
        "top1": float((embeddings.argmax(dim=1) != labels).float().mean()),
    }


def failure_rates(groups, size, declare_groups):
    generator = torch.Generator().manual_seed(0)
    fit = draw(60, 1, generator)[:2]
    true, failures = truth(fit, generator), []
    for _ in range(TRIALS):
        embeddings, labels, units = draw(groups, size, generator)
        options = {"units": units if declare_groups else None, "delta": DELTA}
        made = certify_means(fit, (embeddings, labels), 0.5, norm_limit=1, **options)
        made["top1"] = certify_top1(embeddings.argmax(dim=1) != labels, labels, **options)
        failures.append([made[name].upper < value for name, value in true.items()])
    return np.mean(failures, axis=0)


@pytest.mark.parametrize(("groups", "size"), [(300, 1), (60, 25)])
def test_certificates_fail_no_more_often_than_delta(groups, size):
    assert (failure_rates(groups, size, declare_groups=True) <= DELTA).all()


def test_the_simulation_catches_counting_examples_for_groups():
    assert (failure_rates(60, 25, declare_groups=False) > 1.5 * DELTA).all()


@pytest.mark.parametrize("count", [1, 10, 200])
def test_the_exact_chance_of_failing_is_below_delta_at_every_error_rate(count):
    one = torch.ones(1, dtype=torch.float64)
    uppers = np.array([kl_upper(one * n / count, one, count, 0.05) for n in range(count + 1)])
    for rate in np.linspace(0.001, 0.999, 300):
        assert binom.pmf(np.flatnonzero(uppers < rate), count, rate).sum() <= 0.05


@given(st.integers(0, 10_000))
def test_ten_thousand_examples_certify_within_a_point_and_a_quarter(errors):
    made = certify_top1(torch.arange(10_000) < errors, torch.arange(10_000) % 10)
    assert made.observed == pytest.approx(errors / 10_000)
    assert made.observed - 1e-12 <= made.upper <= made.observed + 0.0125


def test_weights_follow_declared_rho_and_the_largest_group():
    labels, wrong = torch.tensor([7] * 8 + [9] * 2), torch.tensor([False] * 9 + [True])
    made = certify_top1(wrong, labels, rho=[1, 1])
    assert (made.observed, made.n_eff) == pytest.approx((0.25, 4))
    units = torch.tensor([-5] * 5 + [1, 2, 3, 4, 10**12])
    assert certify_top1(wrong, labels, units=units).n_eff == pytest.approx(2)


def test_the_loss_needs_a_norm_limit_and_longer_embeddings_are_shortened():
    fit, held_out = (draw(90, 1, torch.Generator().manual_seed(seed))[:2] for seed in (0, 1))
    assert certify_means(fit, held_out).keys() == {"err_binary"}
    long_fit, long_held_out = ((5 * rows, labels) for rows, labels in (fit, held_out))
    assert certify_means(long_fit, long_held_out, norm_limit=1)["L_mu"] == pytest.approx(
        certify_means(fit, held_out, norm_limit=1)["L_mu"], abs=1e-6
    )


def test_a_collapsed_encoder_gets_no_better_than_chance():
    constant = torch.ones(1000, 2), torch.arange(1000) % 4
    made = certify_means(constant, constant, norm_limit=2)
    assert made["err_binary"].upper == 1
    assert made["L_mu"].upper > math.log(2)


@pytest.mark.parametrize("delta", [0, 1, math.nan])
def test_delta_must_be_a_probability(delta):
    with pytest.raises(UserError, match="delta"):
        certify_top1(torch.zeros(4), torch.arange(4), delta=delta)
