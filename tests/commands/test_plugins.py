"""The user's own Lightning callbacks and loggers under the commands."""

from dataclasses import dataclass

import pytest
import pytorch_lightning as pl
import yaml
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import MLFlowLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import crl_lightning as crl
from crl_lightning.cli import main
from tests.support import QUICK, checkpoint_of, read_metrics

pytestmark = pytest.mark.usefixtures("brisk")
SHORT = QUICK | {"max_steps": 4, "batch_size": 16, "trainer.log_every_n_steps": 2}


@dataclass(eq=False)
class Counter(pl.Callback):
    steps: int = 0
    stop_at: int | None = None

    def on_train_batch_end(self, trainer, *_):
        self.steps += 1

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.stop_at:
            raise KeyError("stopped")

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def curve(folder, name):
    return {int(row["step"]): row[name] for row in read_metrics(folder) if name in row}


def tensorboard_curve(folder, name):
    events = EventAccumulator(str(folder)).Reload()
    return {event.step: event.value for event in events.Scalars(name)}


def test_tensorboard_and_mlflow_get_the_rows_of_the_csv_file(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    board, flow = TensorBoardLogger(tmp_path), MLFlowLogger(save_dir=str(tmp_path / "mlruns"))
    callbacks = [counter := Counter(), LearningRateMonitor("step")]
    options = {"callbacks": callbacks, "loggers": [board, flow], **SHORT}
    run = crl.pretrain(data=photos, out=tmp_path / "run", **options)
    assert counter.steps == 4
    for name in ("train/loss", "monitor/knn/top1", "probe/top1"):
        expected = pytest.approx(curve(run.path, name))
        history = flow.experiment.get_metric_history(flow.run_id, name)
        assert {point.step: point.value for point in history} == expected
        assert tensorboard_curve(board.log_dir, name) == expected
    tracked = flow.experiment.get_run(flow.run_id)
    assert (tracked.info.status, tracked.data.params["method.name"]) == ("FINISHED", "simclr")
    assert str(photos) not in str(tracked.data.params)
    assert any(name.startswith("lr-") for row in read_metrics(run.path) for name in row)


@pytest.mark.slow
def test_a_file_names_them_by_class_path_on_two_processes(photos, tmp_path):
    board = {"save_dir": str(tmp_path), "name": "secret-token", "version": 0}
    settings = {
        "callbacks": ["pytorch_lightning.callbacks.LearningRateMonitor"],
        "loggers": [
            {"class_path": "pytorch_lightning.loggers.TensorBoardLogger", "init_args": board}
        ],
    }
    (file := tmp_path / "job.yaml").write_text(yaml.safe_dump(settings | SHORT))
    flags = (
        "--encoder small_cnn --devices 2 --config",
        file,
        "--data",
        photos,
        "--out",
        tmp_path / "a",
    )
    assert main(["finetune", *" ".join(map(str, flags)).split()]) == 0
    found = tensorboard_curve(tmp_path / "secret-token" / "version_0", "finetune/top1")
    assert found == pytest.approx({4: crl.Run(tmp_path / "a").summary["finetune/top1"]})
    for path in filter(lambda path: path.is_file(), (tmp_path / "a").rglob("*")):
        assert b"secret-token" not in path.read_bytes(), "a logger's arguments may be credentials"


def test_a_resume_keeps_a_callbacks_state_and_never_drops_it_silently(photos, tmp_path):
    settings = SHORT | {"data": photos, "out": tmp_path, "checkpoint.every_seconds": 0}
    with pytest.raises(KeyError):
        crl.pretrain(callbacks=[Counter(stop_at=2)], **settings)
    with pytest.raises(crl.UserError, match=r"Python object among its callbacks, .*Counter"):
        crl.pretrain(**settings)
    run = crl.pretrain(callbacks=[counter := Counter()], **settings)
    assert counter.steps == checkpoint_of(run)["callbacks"]["Counter"]["steps"] == 4
    assert crl.pretrain(**settings).summary == run.summary  # a finished run needs none


def test_lightnings_checkpoints_are_runs_and_its_early_stop_is_scored(photos, tmp_path):
    stop = EarlyStopping("train/loss", stopping_threshold=1e9, check_on_train_epoch_end=True)
    callbacks = [keeper := ModelCheckpoint(every_n_train_steps=2, save_top_k=-1), stop]
    run = crl.pretrain(data=photos, out=tmp_path, callbacks=callbacks, **SHORT | {"max_steps": 40})
    assert run.summary["step"] == 4
    assert "probe/top1" in run.summary
    assert keeper.dirpath == str(tmp_path / "model_checkpoints")
    assert sorted(crl.Run(path).state.step for path in tmp_path.glob("model_*/*")) == [2, 4]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"callbacks": ["os.getcwd"]}, "not a subclass of .*Callback"),
        ({"loggers": [Counter()]}, "must be a Lightning Logger"),
        ({"callbacks": [{"class_path": "a.B", "args": {}}]}, "class_path with init_args"),
        ({"loggers": ["pytorch_lightning.loggers.CSVLogger"]}, "Cannot build .*save_dir"),
    ],
)
def test_a_bad_entry_is_refused_before_the_data_is_read(tmp_path, settings, message):
    with pytest.raises(crl.UserError, match=message):
        crl.pretrain(data=tmp_path / "absent", out=tmp_path / "run", **settings)
