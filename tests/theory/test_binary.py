import itertools
import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from crl_lightning.errors import UserError
from crl_lightning.theory import binary_bounds
from tests.support import SHARED

NAMES = ("tau", "ell0", "L_un_1", "L_mu", "lemma_bound", "err_binary")
modes, losses = st.sampled_from(["loo", "plugin"]), st.sampled_from(["logistic", "hinge"])


def sample(sizes, seed):
    torch.manual_seed(seed)
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    labels = labels[torch.randperm(len(labels))]
    centres = torch.randn(len(sizes), 3, dtype=torch.float64)
    return centres[labels] + torch.randn(len(labels), 3, dtype=torch.float64), 10 * labels - 3


def brute_force(embeddings, labels, temperature, loss, mode):
    def ell(v):
        return max(0, 1 - v) if loss == "hinge" else math.log(1 + math.exp(-v))

    scores, labels = (embeddings @ embeddings.T / temperature).tolist(), labels.tolist()
    rho = {c: labels.count(c) / len(labels) for c in labels}
    tau = sum(p * p for p in rho.values())
    l_un = l_mu = error = 0.0
    for (i, own), rival in itertools.product(enumerate(labels), rho):
        positives, negatives = (
            [
                scores[i][j]
                for j, label in enumerate(labels)
                if label == c and (mode == "plugin" or j != i)
            ]
            for c in (own, rival)
        )
        weight = rho[rival] / len(labels)
        pairs = [ell(p - n) for p in positives for n in negatives]
        l_un += weight * sum(pairs) / len(pairs)
        if rival != own:
            margin = sum(positives) / len(positives) - sum(negatives) / len(negatives)
            l_mu += weight * ell(margin) / (1 - tau)
            error += weight * (margin <= 0) / (1 - tau)
    values = (tau, ell(0), l_un, l_mu, (l_un - tau * ell(0)) / (1 - tau), error)
    return dict(zip(NAMES, values, strict=True))


def test_matches_the_reference_cases():
    path = SHARED / "theory_cases.json"
    if not path.exists():
        pytest.skip(f"{path} is absent")
    compared = 0
    for case in json.loads(path.read_text())["cases"]:
        for mode, expected in case["expected"].items():
            result = binary_bounds(
                torch.tensor(case["embeddings"], dtype=torch.float64),
                torch.tensor(case["labels"]),
                case["temperature"],
                loss=case["loss"],
                mode=mode,
                rho=case.get("rho"),
            )
            for name in NAMES:
                assert result[name] == pytest.approx(expected[name], abs=1e-9), (case["name"], name)
                compared += 1
    assert compared >= 100


@given(st.lists(st.integers(2, 4), min_size=2, max_size=4), modes, losses, st.integers(0, 999))
def test_matches_brute_force_and_the_chain_holds(sizes, mode, loss, seed):
    embeddings, labels = sample(sizes, seed)
    result = binary_bounds(embeddings, labels, 0.7, loss=loss, mode=mode)
    expected = brute_force(embeddings, labels, 0.7, loss, mode)
    assert {name: result[name] for name in NAMES} == pytest.approx(expected, abs=1e-10)
    assert result["ell0"] * result["err_binary"] <= result["L_mu"] <= result["lemma_bound"] + 1e-12


@pytest.mark.parametrize("mode", ["loo", "plugin"])
@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_sampling_is_unbiased_and_its_standard_error_is_honest(mode, loss):
    embeddings, labels = sample([3, 20, 6, 2], seed=1)
    options = {"loss": loss, "mode": mode, "rho": [0.4, 0.1, 0.3, 0.2]}
    exact = binary_bounds(embeddings, labels, **options)
    draws = [binary_bounds(embeddings, labels, tuples=4000, seed=s, **options) for s in range(60)]
    errors = torch.tensor([(d["L_un_1"] - exact["L_un_1"]) / d["L_un_1_se"] for d in draws])
    assert exact["L_un_1_se"] == 0
    assert abs(errors.mean()) < 0.45
    assert 0.7 < errors.std() < 1.3


def test_a_collapsed_encoder_is_at_chance_not_below_it():
    # Subtracting tau instead of tau * ln 2 would give 0.386 here, below the loss it should bound.
    result = binary_bounds(torch.zeros(4, 1), torch.tensor([0, 0, 1, 1]))
    assert result["lemma_bound"] == pytest.approx(math.log(2)) == result["L_mu"]
    assert result["err_binary"] == 1


@pytest.mark.parametrize(
    ("embeddings", "labels", "message"),
    [
        (torch.ones(4, 2), [0, 0, 0, 0], "two classes"),
        (torch.ones(3, 2), [0, 0, 1], "two examples"),
        (torch.ones(3, 2), [0, 0, 1, 1], "do not match"),
        (torch.full((4, 2), torch.nan), [0, 0, 1, 1], "NaN"),
    ],
)
def test_bad_input_is_refused(embeddings, labels, message):
    with pytest.raises(UserError, match=message):
        binary_bounds(embeddings, torch.tensor(labels))
