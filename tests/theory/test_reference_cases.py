import json

import pytest
import torch

from crl_lightning.theory import all_bounds, betting_upper, collisions, kl_upper, view_bounds
from tests.support import SHARED


@pytest.fixture(scope="module")
def reference():
    path = SHARED / "theory_cases.json"
    if not path.exists():
        pytest.skip(f"{path} is absent")
    return json.loads(path.read_text())


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("mode", ["loo", "plugin"])
def test_every_value_of_every_case(reference, mode):
    assert len(reference["cases"]) >= 9
    for case in reference["cases"]:
        embeddings, rest = (
            tensor(case["embeddings"]),
            (torch.tensor(case["labels"]), case["temperature"]),
        )
        options = {"k": case["k"], "loss": case["loss"], "mode": mode, "rho": case.get("rho")}
        result = all_bounds(embeddings, *rest, **options)
        if "positives" in case:
            result |= view_bounds(embeddings, tensor(case["positives"]), *rest, **options)
        expected = case["expected"][mode]
        found = {name: result[name] for name in expected}
        assert found == pytest.approx(expected, abs=1e-9), case["name"]


def test_the_constants(reference):
    assert reference["constants"]
    for case in reference["constants"]:
        result = collisions(case["rho"], case["k"], case["v"])._asdict()
        assert result == pytest.approx({name: case[name] for name in result}, abs=1e-9)


def test_the_certificates_arithmetic(reference):
    assert reference["certificates"]
    for case in reference["certificates"]:
        arguments = tensor(case["x"]), tensor(case["w"]), case["n_eff"], case["delta"]
        assert kl_upper(*arguments) == pytest.approx(case["kl_upper"], abs=1e-9)
        assert betting_upper(*arguments) == pytest.approx(case["betting_upper"], abs=1e-9)
