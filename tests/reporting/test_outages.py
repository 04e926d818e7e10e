"""The real W&B client against a loopback server that fails."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import read_wandb

SCRIPT = """
import logging, os, signal, subprocess, sys, urllib.request
from pathlib import Path
from crl_lightning.reporting import tracking

logging.basicConfig()
folder = Path(sys.argv[1])
def turn(word):
    urllib.request.urlopen(f"{os.environ['WANDB_BASE_URL']}/{word}")

for outage in ("login", "start", "later", "service"):
    turn(outage)
    with tracking.wandb_logger(folder / outage, run_id=outage, on_finish=print) as logger:
        print(outage, "offline" if logger.experiment.offline else "online")
        logger.log_metrics({"a": 1}, 1)
        turn("login")
        if outage == "service":
            children = subprocess.check_output(["pgrep", "-P", str(os.getpid()), "wandb"])
            for child in children.split():
                os.kill(int(child), signal.SIGKILL)
                os.waitpid(int(child), 0)
        logger.log_metrics({"a": 2}, 2)
"""


@pytest.fixture
def server():
    class Account(BaseHTTPRequestHandler):
        outage = ""

        def do_GET(self):
            Account.outage = self.path[1:]
            self.answer(200, {})

        def do_POST(self):
            query = self.rfile.read(int(self.headers["Content-Length"]))
            if self.outage == "login" or (self.outage == "start" and b"viewer" not in query):
                return self.answer(503, {})
            project = {"name": "p", "entity": {"name": "team"}}
            bucket = {"id": "1", "name": "n", "displayName": "n", "project": project}
            data = {"viewer": {"id": "1", "entity": "team"}, "upsertBucket": {"bucket": bucket}}
            return self.answer(200, {"data": data})

        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Account) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_no_outage_stops_the_job_or_loses_its_rows(server, tmp_path):
    account = {"WANDB_BASE_URL": server, "WANDB_API_KEY": "0123456789" * 4}
    account |= {"WANDB_INIT_TIMEOUT": "3", "WANDB_FINISH_TIMEOUT": "1", "WANDB_SERVICE": ""}
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    result = subprocess.run(
        command, env=os.environ | account, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    modes = ["login offline", "2 True", "start offline", "2 True"]
    modes += ["later online", "2 False", "service online", "1 False"]
    assert result.stdout.splitlines() == modes
    assert result.stderr.count("Upload them with: wandb sync --include-online") == 2
    for outage, mode in (("login", "offline-"), ("start", "offline-"), ("later", "")):
        (folder,) = (tmp_path / outage / "wandb").glob(f"{mode}run-*")
        assert [row["a"] for row in read_wandb(folder)] == [1, 2]
