import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA

from crl_lightning.theory import feature_shape, positive_scores


def entropy_rank(values):
    return np.exp(scipy.stats.entropy(values.clip(min=0)))


@given(st.integers(3, 40), st.integers(1, 20), st.integers(0, 999))
def test_ranks_and_spectrum_match_svd_and_pca(rows, width, seed):
    torch.manual_seed(seed)
    features = 1 + torch.randn(rows, width, dtype=torch.float64) * torch.rand(width)
    scores, spectrum, spreads = feature_shape(features)
    pca = PCA().fit(features.numpy())
    assert scores["rankme"] == pytest.approx(entropy_rank(scipy.linalg.svdvals(features)), rel=1e-5)
    assert scores["centered_rank"] == pytest.approx(entropy_rank(pca.explained_variance_))
    assert spectrum.numpy() == pytest.approx(
        pca.singular_values_[: rows - 1] / float(features.norm()), abs=1e-6
    )
    spread = features.std(dim=0, correction=0) / features.square().mean().sqrt()
    assert spreads.tolist() == pytest.approx(sorted(spread.tolist(), reverse=True))
    assert scores["spread"] == pytest.approx(float(spread.mean()))
    assert scores["spread_min"] == pytest.approx(float(spread.min()))


def test_dead_dimensions_are_counted():
    features = torch.randn(50, 8)
    features[:, :2] = torch.tensor([0.0, 3.0])
    assert feature_shape(features).scores["dead_dimensions"] == 0.25


@given(st.integers(0, 999))
def test_scores_of_positives_match_their_definitions(seed):
    torch.manual_seed(seed)
    views = torch.randn(40, 5).double() + torch.randn(3, 40, 5) * torch.linspace(0.2, 1, 5)
    scores, (first, second, _) = positive_scores(views), F.normalize(views, dim=-1)
    between = np.cov(views.mean(dim=0).T)
    within = np.mean([np.cov(example.T) for example in views.unbind(dim=1)], axis=0)
    within += 1e-4 * np.trace(between + within) / 5 * np.eye(5)
    assert scores["lidar"] == pytest.approx(entropy_rank(scipy.linalg.eigvalsh(between, within)))
    assert scores["alignment"] == pytest.approx((first - second).norm(dim=1).square().mean())
    assert scores["uniformity"] == pytest.approx(
        torch.pdist(first).square().mul(-2).exp().mean().log()
    )
    nearest = torch.cdist(first, second).argmin(dim=1)
    assert scores["retrieval"] == pytest.approx((nearest == torch.arange(40)).double().mean())


def test_a_positive_from_the_same_source_is_a_hit():
    views = torch.eye(3)[[0, 0, 1, 2]].expand(2, 4, 3)
    assert positive_scores(views)["retrieval"] == 0.5
    assert positive_scores(views, torch.tensor([7, 7, 8, 9]))["retrieval"] == 1


@pytest.mark.parametrize("value", [0.0, 2.5])
def test_a_constant_has_no_spread_and_retrieves_nothing(value):
    features = torch.full((30, 4), value)
    scores = feature_shape(features).scores | positive_scores(features.expand(3, 30, 4))
    for name in ("spread", "centered_rank", "retrieval", "lidar", "uniformity", "alignment"):
        assert scores[name] == pytest.approx(0, abs=1e-7)
    assert scores["rankme"] == pytest.approx(min(value, 1), abs=1e-5)
