"""The settings of each command. Each is a flag, a YAML key and a keyword of the Python API."""

from dataclasses import dataclass, field
from typing import Any, Literal

from crl_lightning.augment import ViewsConfig
from crl_lightning.errors import require
from crl_lightning.networks import Stem
from crl_lightning.optim import OptimizerConfig
from crl_lightning.reporting import WandbConfig

Precision = Literal["32-true", "bf16-mixed", "16-mixed"]
MAX_IMAGE_SIZE = 2048


def _at_least(config: object, prefix: str = "", **minimums: int) -> None:
    for name, minimum in minimums.items():
        value = getattr(config, name)
        require(
            value is None or value >= minimum, f"{prefix}{name} is {value}; use {minimum} or more."
        )


@dataclass
class TrainerConfig:
    """The hardware. Settings left at null are chosen from the machine and the job.

    Args:
        accelerator: The kind of device.
        num_nodes: Machines, each started by torchrun or Slurm.
        precision: By default bf16 where the hardware makes it faster, and otherwise fp32.
        compile: Whether to compile the encoder and the views; by default only for long runs.
        workers: Loader processes for each rank.
        progress: Whether to show progress.
        log_every_n_steps: Steps between rows of train/loss.
    """

    accelerator: Literal["cpu", "cuda"] | None = None
    num_nodes: int | None = None
    precision: Precision | None = None
    compile: bool | None = None
    workers: int | None = None
    progress: bool = True
    log_every_n_steps: int = 10

    def __post_init__(self) -> None:
        _at_least(self, "trainer.", num_nodes=1, workers=0, log_every_n_steps=1)


@dataclass
class MonitorConfig:
    """Scores and bounds during training.

    Args:
        enabled: Whether to check at all. The final scores are made either way.
        every_n_steps: Steps between checks; by default twenty times a check's work.
    """

    enabled: bool = True
    every_n_steps: int | None = None

    def __post_init__(self) -> None:
        _at_least(self, "monitor.", every_n_steps=1)


@dataclass
class PretrainConfig:
    """Pretrain an encoder, watch its scores and bounds, and probe it at the end.

    Args:
        data: A folder or CSV file of images; by default scikit-learn's digits.
        labeled: Labelled images to score on; by default the labels of the data, if it has any.
        out: The run's folder; by default a new one under runs/.
        method: The method's name and its options.
        encoder: small_cnn, a torchvision ResNet or a class path; by default small_cnn on a CPU
            and resnet18 on a GPU.
        encoder_args: Arguments for an encoder given by class path.
        stem: A ResNet's first layers; by default small up to 64 pixels.
        image_size: The side of the views; by default the images' own, up to 64 on a CPU and 224
            on a GPU.
        batch_size: Examples a step over all devices; by default 256, or less for small data.
        epochs: Passes over the data; 0 saves the untrained encoder.
        max_steps: Stop after this many steps, if that comes first.
        devices: Processes on each node; by default every GPU, or one on a CPU.
        seed: Decides the initial weights, the order and the views.
        split_seed: Decides the held-out images, where the data does not.
    """

    data: str | None = None
    labeled: str | None = None
    out: str | None = None
    method: dict[str, Any] = field(default_factory=lambda: {"name": "simclr"})
    encoder: str | None = None
    encoder_args: dict[str, Any] = field(default_factory=dict)
    stem: Stem | None = None
    image_size: int | None = None
    batch_size: int | None = None
    epochs: int | None = None
    max_steps: int | None = None
    devices: int | None = None
    seed: int = 0
    split_seed: int = 0
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    views: ViewsConfig = field(default_factory=ViewsConfig)
    monitor: MonitorConfig = field(default_factory=MonitorConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)

    def __post_init__(self) -> None:
        _at_least(
            self, image_size=4, batch_size=2, epochs=0, max_steps=0, devices=1, seed=0, split_seed=0
        )
        require(max(self.seed, self.split_seed) < 2**32, "A seed must be below 2**32.")
        require(
            (self.image_size or 0) <= MAX_IMAGE_SIZE,
            f"image_size is {self.image_size}; use {MAX_IMAGE_SIZE} or less.",
        )


@dataclass
class FromRunConfig:
    """Settings of the commands that start from a run.

    Args:
        run: A run's folder or checkpoint.
        data: A folder or CSV file of images.
        out: Where to write.
        batch_size: Images a forward pass on each device.
        devices: Processes on each node; by default every GPU, or one on a CPU.
    """

    run: str | None = None
    data: str | None = None
    out: str | None = None
    batch_size: int | None = None
    devices: int | None = None
    trainer: TrainerConfig = field(default_factory=TrainerConfig)

    def __post_init__(self) -> None:
        _at_least(self, batch_size=1, devices=1)


@dataclass
class ProbeConfig(FromRunConfig):
    """Score a run's frozen encoder on labelled images, by default the run's own.

    Args:
        penalty: The probe's L2 penalty; by default chosen on the monitoring split.
        seed: Decides the few-shot examples.
        split_seed: Decides the held-out images, where neither the data nor the run does.
    """

    penalty: float | None = None
    seed: int = 0
    split_seed: int = 0
    wandb: WandbConfig = field(default_factory=WandbConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        _at_least(self, seed=0, split_seed=0)
        require(self.penalty is None or self.penalty > 0, "penalty must be a positive number.")


@dataclass
class EmbedConfig(FromRunConfig):
    """Write a run's features of every readable image to an .npz file."""
