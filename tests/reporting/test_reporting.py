import subprocess
import sys

import pytest

from crl_lightning.reporting import MetricsCSV
from crl_lightning.reporting.tracking import public_settings
from tests.support import read_metrics

KEY = "0123456789" * 4


def test_the_csv_grows_columns_and_a_resume_drops_what_was_lost(tmp_path):
    path = tmp_path / "metrics.csv"
    first = MetricsCSV(path)
    for step, row in enumerate([{"a": 1}, {"b": 2}, {"a": 3}, {"a": 4}]):
        first.log_metrics(row, step)
    with path.open("a") as file:
        file.write("1")  # a row cut short by a kill
    MetricsCSV(path, resume_step=2).log_metrics({"c": 5}, 3)
    expected = [{"a": 1}, {"b": 2}, {"a": 3}, {"c": 5}]
    assert read_metrics(tmp_path) == [{"step": step, **row} for step, row in enumerate(expected)]


def test_only_numbers_and_known_words_are_public():
    settings = {
        "data": "/secret",
        "encoder": "secret_file.Net",
        "encoder_args": {"name": "secret"},
        "method": {"name": "latent_class", "rho": {"secret": 1.0}, "vocabulary": "secret", "k": 2},
        "views": {"zoom": [1.0, 2.0], "albumentations": {"name": "secret"}},
        "files": ["secret"],
    }
    assert public_settings(settings) == {
        "encoder": "Net",
        "method": {"name": "latent_class", "k": 2},
        "views": {"zoom": [1.0, 2.0]},
    }


@pytest.mark.parametrize(
    ("variables", "mode"), [({}, "online"), ({"WANDB_MODE": "offline"}, "offline")]
)
def test_a_logged_in_user_is_online_unless_they_say_otherwise(
    tmp_path, monkeypatch, variables, mode
):
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1:9\nlogin user\npassword {KEY}\n")
    for name, value in (variables | {"NETRC": str(tmp_path / "netrc")}).items():
        monkeypatch.setenv(name, value)
    code = "from crl_lightning.reporting.tracking import choose_mode; print(choose_mode(None))"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stdout.strip() == mode
