import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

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
    names = {
        "timm:resnet18.a1_in1k": "timm:resnet18.a1_in1k",
        "timm:local-dir:/a.b/c": "timm:local-dir",
    }
    for name, public in (names | {"object:secret.Net": "Net"}).items():
        assert public_settings({"encoder": name}) == {"encoder": public}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "variables", "mode"),
    [(200, {}, "online"), (200, {"WANDB_MODE": "offline"}, "offline"), (401, {}, "offline")],
)
def test_a_user_is_online_if_logged_in_and_not_saying_otherwise(
    monkeypatch, status, variables, mode
):
    class Account(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(
                json.dumps({"data": {"viewer": {"id": "1", "entity": "team"}}}).encode()
            )

    with ThreadingHTTPServer(("127.0.0.1", 0), Account) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        account = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_API_KEY": KEY}
        for name, value in (account | variables).items():
            monkeypatch.setenv(name, value)
        code = "from crl_lightning.reporting.tracking import choose_mode; print(choose_mode(None))"
        result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        server.shutdown()
    assert result.stdout.strip() == mode, result.stderr
