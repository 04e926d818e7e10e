import tracemalloc

import numpy as np
import pytest

from crl_lightning.data.sampling.samplers import LatentClassSampler, ShuffledSampler
from crl_lightning.data.sources.listing import Groups
from crl_lightning.errors import UserError

GROUP_OF = np.array([0] * 6 + [1] * 3 + [2])
DISJOINT = Groups(np.arange(10), GROUP_OF, ["big", "middle", "single"])


def sampler(groups=DISJOINT, rows=None, hashes=None, **options):
    count = groups.rows.max() + 1
    rows = np.arange(count) if rows is None else np.array(rows)
    return LatentClassSampler(
        groups, rows, np.arange(count) if hashes is None else hashes, **options
    )


def test_an_epoch_shows_each_image_once_in_a_new_order():
    shuffled = ShuffledSampler(np.arange(100, 112))
    first, second, first_again = (
        np.hstack([shuffled.draw(0, epoch, index, 4) for index in range(3)])[0].tolist()
        for epoch in (0, 1, 0)
    )
    assert sorted(first) == sorted(second) == list(range(100, 112))
    assert first == first_again != second


@pytest.mark.parametrize(
    ("rho", "expected"),
    [
        ("frequencies", [0.6, 0.3, 0.1]),
        ("uniform", [1 / 3] * 3),
        ({"big": 0, "middle": 1, "single": 3}, [0, 0.25, 0.75]),
    ],
)
def test_groups_follow_rho_and_negatives_collide_at_rate_tau(rho, expected):
    groups = GROUP_OF[sampler(rho=rho, negatives=2).draw(0, 0, 0, 40_000)]
    anchors, positives, *negatives = groups
    np.testing.assert_array_equal(anchors, positives)
    for slot in groups:
        assert np.bincount(slot, minlength=3) / len(slot) == pytest.approx(expected, abs=0.01)
    for first, second in [(anchors, negatives[0]), (anchors, negatives[1]), negatives]:
        assert np.mean(first == second) == pytest.approx(np.square(expected).sum(), abs=0.01)


def test_blocks_come_from_one_group_with_replacement_and_avoid_the_anchor():
    rows = sampler(negatives=2, block_size=4).draw(0, 0, 0, 20_000)
    anchors, blocks = rows[0], rows[1:].reshape(3, 4, -1)
    assert (GROUP_OF[blocks] == GROUP_OF[blocks[:, :1]]).all()
    np.testing.assert_array_equal((blocks[0] == anchors).any(axis=0), anchors == 9)
    of_first = blocks[0][:, anchors == 0]
    assert np.bincount(of_first.ravel()) / of_first.size == pytest.approx([0] + [0.2] * 5, abs=0.02)
    assert np.mean(of_first[0] == of_first[1]) == pytest.approx(0.2, abs=0.03)


def test_an_image_may_be_in_several_groups_and_a_copy_is_no_positive():
    groups = Groups(np.array([0, 1, 1, 2, 3, 4]), np.array([0, 0, 1, 1, 1, 1]), ["a", "b"])
    rows = sampler(groups, rows=[0, 1, 2, 3], hashes=np.array([5, 6, 7, 7, 8])).draw(0, 0, 0, 500)
    assert set(zip(*rows.tolist(), strict=True)) == {(0, 1), (1, 0), (1, 2), (2, 1)}


@pytest.mark.slow
def test_a_million_groups_take_memory_in_proportion():
    count = 1_000_000
    groups = Groups(np.arange(2 * count), np.arange(2 * count) // 2, [])
    tracemalloc.start()
    rows = sampler(groups, negatives=3).draw(0, 0, 0, 256)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(rows[0] ^ 1, rows[1])
    assert peak < 400 * count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": [0, 1, 2]}, "two groups"),
        ({"rho": {"big": 1, "middle": 1}}, "no weight for .'single'"),
        ({"rho": {"big": 1, "middle": 1, "singel": 1}}, "lacks: .'singel'"),
        ({"rho": {"big": 1, "middle": 1, "single": -1}}, "0 or more"),
    ],
)
def test_bad_groups_and_weights_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        sampler(**options)
