import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from crl_lightning.losses import latent_class_loss


def by_hand(anchors, positives, negatives_of, temperature, loss):
    total = 0.0
    for i, anchor in enumerate(anchors):
        own = sum(float(anchor @ row) for row in positives[:, i]) / len(positives)
        rivals = [
            sum(float(anchor @ row) for row in block) / len(block) for block in negatives_of(i)
        ]
        margins = [(own - rival) / temperature for rival in rivals]
        if loss == "hinge":
            total += max(0, 1 - min(margins))
        else:
            total += math.log(1 + sum(math.exp(-margin) for margin in margins))
    return total / len(anchors)


@given(
    count=st.integers(2, 5),
    block=st.integers(1, 3),
    k=st.sampled_from([None, 1, 3]),
    loss=st.sampled_from(["logistic", "hinge"]),
    normalize=st.booleans(),
    seed=st.integers(0, 999),
)
def test_equals_the_definition(count, block, k, loss, normalize, seed):
    torch.manual_seed(seed)
    raw = [
        torch.randn(*shape, count, 4, dtype=torch.float64)
        for shape in ([], [block], [k or 1, block])
    ]
    anchors, positives, negatives = (F.normalize(x, dim=-1) if normalize else x for x in raw)

    def negatives_of(i):
        return negatives[:, :, i] if k else [positives[:, j] for j in range(count) if j != i]

    result = latent_class_loss(
        *raw[:2], raw[2] if k else None, temperature=0.3, loss=loss, normalize=normalize
    )
    assert float(result) == pytest.approx(
        by_hand(anchors, positives, negatives_of, 0.3, loss), abs=1e-10
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("loss", ["logistic", "hinge"])
@pytest.mark.parametrize("normalize", [True, False])
def test_a_low_temperature_is_safe_under_autocast(dtype, loss, normalize):
    torch.manual_seed(0)
    rows = torch.randn(2, 16, 8).to(dtype).requires_grad_()
    options = {"temperature": 0.01, "loss": loss, "normalize": normalize}
    with torch.autocast("cpu", torch.bfloat16):
        result = latent_class_loss(rows[0], rows[1:], **options)
    result.backward()
    expected = latent_class_loss(rows[0].double(), rows[1:].double(), **options)
    assert result.item() == pytest.approx(expected.item(), rel=1e-5)
    assert rows.grad.isfinite().all()


@pytest.mark.parametrize("value", [0.0, 7.0])
@pytest.mark.parametrize(("loss", "expected"), [("logistic", math.log(5)), ("hinge", 1.0)])
def test_zero_vectors_and_a_batch_of_one_class_are_at_chance(value, loss, expected):
    rows = torch.full((2, 5, 3), value, requires_grad=True)
    result = latent_class_loss(rows[0], rows[1:], temperature=0.2, loss=loss)
    result.backward()
    assert result.item() == pytest.approx(expected, abs=1e-5)
    assert rows.grad.isfinite().all()
