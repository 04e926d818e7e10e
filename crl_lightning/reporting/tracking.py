"""Logging to W&B without prompts, and without revealing anything about the user's files."""

import logging
import os
import shlex
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from PIL import Image
from pytorch_lightning.loggers import WandbLogger

from crl_lightning import _compat
from crl_lightning.errors import UserError, brief
from crl_lightning.evaluation.evaluator import Evaluation
from crl_lightning.networks.backbones import is_class_path
from crl_lightning.networks.encoder import to_uint8
from crl_lightning.networks.text.models import PREFIX as HUGGING_FACE
from crl_lightning.signals import Stopped

log = logging.getLogger(__name__)

STEP, PROJECT = "trainer/global_step", "crl_lightning"
_ONLINE = ("online", "shared")
_LIMITS = {"init_timeout": 30, "finish_timeout": 30}  # seconds; W&B's own finish waits for ever
_SECTIONS: tuple[str, ...] = ("method", "optimizer", "views", "trainer", "monitor")
_SECTIONS += ("regularization", "unlabeled_views")
_SAFE_TEXT = {"name", "encoder", "stem", "loss", "rho", "preset"}
_SAFE_TEXT |= {"lr_scaling", "precision", "accelerator", "protocol", "decoder"}
_SAFE_TEXT |= {"train_layers", "keep"}
_PRIVATE: dict[str, Any] = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "save_code": False,
    **_compat.WANDB_WITHOUT_METADATA,
    "host": "anonymous",
    "program": "crl",
    "program_abspath": "crl",
    "program_relpath": "crl",
}


@dataclass
class WandbConfig:
    """Weights & Biases. Settings left at null follow W&B's own environment variables.

    Args:
        project: The project; crl_lightning if W&B names none.
        entity: The team.
        name: The run's display name.
        mode: By default online when logged in, and otherwise offline.
        images: Whether to upload reconstructions, which show your images.
        texts: Whether to upload filled-in examples, which quote your text.
    """

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    mode: Literal["online", "offline", "disabled"] | None = None
    images: bool = False
    texts: bool = False


def public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that are safe to upload. Free text may hold a path, and is dropped."""
    public: dict[str, Any] = {}
    for name, value in settings.items():
        items = value if isinstance(value, list) else [value]
        if name in _SECTIONS and isinstance(value, Mapping):
            public[name] = public_settings(value)
        elif name in _SAFE_TEXT and isinstance(value, str):
            public[name] = _without_places(value)
        elif all(isinstance(item, int | float) for item in items):
            public[name] = value
    return public


def _without_places(name: str) -> str:
    """Return a model's name without any folder, repository or module of the user's."""
    if is_class_path(name):
        return name.rpartition(".")[2]
    if name.startswith(HUGGING_FACE):  # a folder, or a repository that may be private
        return HUGGING_FACE
    return ":".join(name.split(":")[:2])  # what follows a second colon is a folder or a repository


def import_wandb() -> Any:
    """Import W&B with its error reports off by default, since they can quote paths."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb


def choose_mode(requested: str | None) -> Any:
    """Return the requested mode or W&B's own setting, but offline if logging in fails."""
    wandb = import_wandb()
    mode = requested or wandb.setup().settings.mode
    if mode not in _ONLINE:
        return mode
    try:
        return mode if wandb.login(prompt=False, verify=True) else "offline"
    except wandb.Error as error:
        log.warning("Logging to W&B offline. %s", str(error).splitlines()[0])
        return "offline"


class _Logger(WandbLogger):
    """A logger that lets training go on if W&B fails. `step` is the last step that it logged."""

    step: int | None = None
    broken = False

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.broken:
            return
        try:
            super().log_metrics(metrics, step)
        except Exception as error:
            self.broken = True
            log.warning("W&B has failed (%s). Going on without it.", brief(error))
        else:
            self.step = step


@contextmanager
def wandb_logger(
    folder: Path,
    config: WandbConfig | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    run_id: str | None = None,
    job_type: str | None = None,
    tags: Sequence[str] = (),
    on_finish: Callable[[int, bool], None] | None = None,
) -> Iterator[WandbLogger]:
    """Yield a logger for a W&B run in `folder`, and finish the run afterwards. Use on rank 0 only.

    `on_finish` is called with the last step that was logged, and whether W&B has every row.
    """
    wandb, config = import_wandb(), config or WandbConfig()
    folder = folder.absolute()
    (folder / "wandb").mkdir(parents=True, exist_ok=True)
    defaults = wandb.setup().settings
    limits = {k: v for k, v in _LIMITS.items() if f"WANDB_{k.upper()}" not in os.environ}

    def start(mode: Any) -> Any:
        try:
            return wandb.init(
                dir=folder,
                id=run_id,
                resume="allow" if run_id and mode != "disabled" else None,
                project=config.project or defaults.project or PROJECT,
                entity=config.entity,
                name=config.name,
                job_type=job_type,
                tags=[*(defaults.run_tags or ()), *tags],
                config=public_settings(settings or {}),
                mode=mode,
                reinit="create_new",
                settings=wandb.Settings(
                    silent=True, finish_timeout_raises=True, **limits, **_PRIVATE
                ),
            )
        except Exception as error:  # not all of the client's failures are of its own class
            if mode == "disabled" or (mode == "offline" and isinstance(error, wandb.Error)):
                raise UserError(
                    f"W&B did not start the run: {brief(error)}.\n"
                    "Check --wandb.project and --wandb.entity, or use --wandb.mode disabled."
                ) from error
            fallback = "offline" if mode in _ONLINE else "disabled"
            log.warning("W&B did not start the run (%s), so it is %s.", brief(error), fallback)
            with suppress(Exception):
                _compat.release_wandb_run_id(wandb, run_id)
            return start(fallback)

    mode = choose_mode(config.mode)
    with chdir(folder / "wandb"):  # W&B sends any config-defaults.yaml in the working directory
        run = start(mode)
    run.define_metric(STEP)
    run.define_metric("*", step_metric=STEP)
    logger, status = _Logger(experiment=run, save_dir=folder), 1
    try:
        yield logger
        status = 0
    except Stopped as stop:
        status = 128 + stop.number
        if stop.number != signal.SIGINT:
            with suppress(Exception):  # finishing will say if W&B has failed
                run.mark_preempting()  # so that a sweep queues the run again
        raise
    finally:
        try:
            run.finish(exit_code=status)
        except Exception as error:
            upload = _upload_command(folder)
            log.warning("W&B may lack rows (%s). Upload them with: %s", brief(error), upload)
            logger.broken = True
        if on_finish and logger.step is not None:
            with suppress(OSError):  # a full disk, which is reported already
                on_finish(logger.step, not logger.broken)


def log_examples(loggers: Sequence[object], config: WandbConfig, evaluation: Evaluation) -> None:
    """Log an evaluation's reconstructions and filled-in texts, if the user has opted in."""
    wandb, row = import_wandb(), {}
    if config.images and (pictures := evaluation.reconstructions):
        grid = to_uint8(pictures.images).transpose(1, 2).flatten(2, 3).flatten(0, 1)
        picture = wandb.Image(Image.fromarray(grid.numpy()), caption=pictures.caption)
        row["monitor/reconstructions"] = picture
    if config.texts and evaluation.filled:
        lines = [
            ["".join(text if guess is None else f"{text}[{guess}]" for text, guess in passage)]
            for passage in evaluation.filled
        ]
        row["monitor/filled"] = wandb.Table(["each masked token, and then [its guess]"], lines)
    for logger in loggers:
        if row and isinstance(logger, _Logger):
            logger.log_metrics(row, evaluation.step)


def describe(logger: WandbLogger) -> str:
    """Return the run's URL, or the command that uploads it if it is offline."""
    run = logger.experiment
    if run.disabled:
        return "off"
    upload = _upload_command(Path(str(logger.save_dir)))
    return f"offline; upload with: {upload}" if run.offline else str(run.url)


def _upload_command(folder: Path) -> str:
    """Return the command that uploads a run, which has one segment for each time it started."""
    return f"wandb sync --include-online {shlex.quote(str(folder / 'wandb'))}/*run-*"
