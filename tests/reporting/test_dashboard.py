"""The workspace and the example sweep, with the real W&B client and a server on loopback."""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from subprocess import DEVNULL, run

import pytest
import yaml

import crl_lightning
from tests.support import QUICK, ROOT, briskly, crl, read_metrics, wandb_folders


@pytest.fixture
def server(monkeypatch):
    """Accepts any login, and keeps the views that are saved to any project but `absent`."""
    saved = []

    class Backend(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            answer = {"data": {"viewer": {"id": "1", "entity": "team"}}}
            if "upsertView" in request["query"]:
                view = request["variables"]
                answer = {"errors": [{"message": "project not found"}]}
                if view["projectName"] != "absent":
                    saved.append(view)
                    answer = {"data": {"upsertView": {"view": {"id": "1", "name": view["name"]}}}}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Backend) as backend:
        threading.Thread(target=backend.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{backend.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0123456789" * 4)
        yield saved
        backend.shutdown()


@pytest.fixture(scope="module")
@briskly()
def logged(photos, articles, tmp_path_factory):
    """Made before any server's account is in the environment, where the client would keep it."""
    settings = {"encoder": "small_cnn", "image_size": 8, "max_steps": 2, **QUICK}
    folder = crl_lightning.pretrain(data=photos, out=tmp_path_factory.mktemp("run"), **settings)
    settings |= {"data": photos, "method": {"name": "autoencoder", "sparsity": 0.1}}
    sparse = crl_lightning.pretrain(out=folder.path / "sparse", **settings)
    settings |= {"unlabeled": photos, "regularization.threshold": 1.0}
    tuned = crl_lightning.finetune(out=folder.path / "tuned", **settings)
    settings = {"data": articles, "method": "masked", "max_steps": 2, **QUICK}
    text = crl_lightning.pretrain(out=folder.path / "text", **settings)
    return {
        name for run in (folder, sparse, tuned, text) for row in read_metrics(run) for name in row
    }


@pytest.mark.slow
def test_the_published_workspace_shows_only_metrics_that_a_run_logs(logged, server):
    result = crl("workspace", "--project", "mine")
    assert result.returncode == 0, result.stderr
    assert "/team/mine?nw=" in result.stdout
    (view,) = server
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    assert [section["name"] for section in sections][:3] == ["Scores", "Bounds", "Health"]
    panels = [panel for section in sections for panel in section["panels"]]
    plots = [panel["config"] for panel in panels if panel["viewType"] == "Run History Line Plot"]
    assert {plot["xAxis"] for plot in plots} == {"trainer/global_step"}
    shown = {
        name.removeprefix("summary:") for panel in panels for name in panel["config"]["metrics"]
    }
    assert len(shown) > 25
    assert shown <= logged


@pytest.mark.slow
def test_a_refused_workspace_is_a_short_message(server):
    result = crl("workspace", "--project", "absent")
    assert (result.returncode, server) == (2, [])
    assert "project not found" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_publishing_without_an_account_says_how_to_log_in():
    result = crl("workspace", stdin=DEVNULL)
    assert result.returncode == 2
    assert "wandb login" in result.stderr


@pytest.mark.slow
def test_the_example_sweeps_command_runs_and_logs_its_metric(photos, tmp_path):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args

    sweep = yaml.safe_load((ROOT / "examples" / "sweep.yaml").read_text())
    trial = {
        name: {"value": choices.get("min") or choices.get("value") or choices["values"][0]}
        for name, choices in sweep["parameters"].items()
    }
    *program, last = create_sweep_command(sweep["command"])
    assert last == "${args}"
    variables = {"DATA": str(photos), "WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "trial"}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [*program, *create_sweep_command_args({"args": trial})["args"]]
    run(command, cwd=tmp_path, env=os.environ | variables, check=True)
    folder = tmp_path / "runs" / "trial"
    assert wandb_folders(folder)[0].name.endswith("-trial")
    assert sweep["metric"]["name"] in read_metrics(folder)[-1]
    assert yaml.safe_load((folder / "config.yaml").read_text())["method"]["temperature"] == 0.1
