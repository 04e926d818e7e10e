"""The settings of each command. Each is a flag, a YAML key and a keyword of the Python API."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, dataclass_transform

from crl_lightning.augment import ViewsConfig
from crl_lightning.callbacks.gradient_cache import SMALLEST_CHUNK
from crl_lightning.data.modules.supervised import check_fraction
from crl_lightning.data.sampling.samplers import Rho
from crl_lightning.errors import require
from crl_lightning.evaluation.certificates import CertificateConfig
from crl_lightning.losses import LossName
from crl_lightning.methods import RegularizationConfig
from crl_lightning.networks import Stem
from crl_lightning.networks.backbones import is_pretrained
from crl_lightning.optim import OptimizerConfig, OptimizerName
from crl_lightning.reporting import WandbConfig
from crl_lightning.theory.bounds import MAX_NEGATIVES
from crl_lightning.theory.pools import Mode

Precision = Literal["32-true", "bf16-mixed", "16-mixed"]
MAX_IMAGE_SIZE, _MOST_FOLDS = 2048, 20
SOURCES = ("data", "labeled", "unlabeled", "val", "test")
ENCODER_SETTINGS = (
    "encoder",
    "weights",
    "weights_prefix",
    "encoder_args",
    "stem",
    "image_size",
    "mean",
    "std",
)
VIEW_SECTIONS = ("views", "unlabeled_views")
PLUGINS = ("callbacks", "loggers")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def _config[T](cls: type[T]) -> type[T]:
    """Make a dataclass that is frozen for mypy, and so for this package. Users may assign to it."""
    return dataclass(cls)


def _at_least(config: object, prefix: str = "", **minimums: int) -> None:
    for name, minimum in minimums.items():
        value = getattr(config, name)
        require(
            value is None or value >= minimum, f"{prefix}{name} is {value}; use {minimum} or more."
        )


def _check_pixel_range(span: tuple[float, float] | None) -> None:
    require(
        span is None or (len(span) == 2 and -1e30 < span[0] < span[1] < 1e30),
        f"pixel_range is {span}; give the value of black, and then the greater one of white.",
    )


def _check_seeds(config: PretrainConfig | SupervisedConfig) -> None:
    _at_least(config, seed=0, split_seed=0)
    require(max(config.seed, config.split_seed) < 2**32, "A seed must be below 2**32.")


def _check_encoder(config: PretrainConfig | FromRunConfig) -> None:
    require((config.mean is None) == (config.std is None), "Give both --mean and --std.")
    require(config.mean is None or config.encoder, "--mean and --std go with --encoder.")
    require(
        config.weights_prefix is None or config.weights, "--weights_prefix goes with --weights."
    )
    _at_least(config, image_size=4)
    require(
        (config.image_size or 0) <= MAX_IMAGE_SIZE,
        f"image_size is {config.image_size}; use {MAX_IMAGE_SIZE} or less.",
    )


@_config
class TrainerConfig:
    """The hardware to run on. Settings left at null are chosen from the machine and the job.

    Args:
        accelerator: The kind of device; by default a GPU if there is one. mps is Apple's.
        num_nodes: Machines, each started by torchrun or Slurm.
        precision: By default bf16 where the hardware makes it faster, fp16 on GPUs that have only
            that, and otherwise fp32.
        compile: Whether to compile the encoder and the views; by default only for long runs.
        workers: Data-loading processes for each rank.
        progress: Whether to show progress.
        log_every_n_steps: Steps between rows of train/loss.
        cache: Whether to keep the decoded training images, in memory or in the cache under
            CRL_CACHE_DIR; by default, if that is faster overall.
        chunk_size: The most views that a process encodes at once; by default all that fit.
    """

    accelerator: Literal["cpu", "cuda", "mps"] | None = None
    num_nodes: int | None = None
    precision: Precision | None = None
    compile: bool | None = None
    workers: int | None = None
    progress: bool = True
    log_every_n_steps: int = 10
    cache: bool | None = None
    chunk_size: int | None = None

    def __post_init__(self) -> None:
        _at_least(self, "trainer.", num_nodes=1, workers=0, log_every_n_steps=1)
        _at_least(self, "trainer.", chunk_size=SMALLEST_CHUNK)


@_config
class CheckpointConfig:
    """When to save, and what to keep.

    Args:
        every_seconds: The time between saves; by default after each epoch and every five minutes,
            but no more often than keeps saving under 1% of the time.
        milestones: Spaced checkpoints to keep, besides the last two and the last healthy one.
    """

    every_seconds: float | None = None
    milestones: int = 3

    def __post_init__(self) -> None:
        _at_least(self, "checkpoint.", every_seconds=0, milestones=0)


@_config
class MonitorConfig:
    """Health, scores, bounds and verdicts during training.

    Args:
        enabled: Whether to evaluate during training. The final scores are made either way.
        every_n_steps: Steps between evaluations; by default twenty times the work of one.
        stop_on_plateau: Whether three plateaued evaluations in a row anneal the learning rate and
            end the run.
    """

    enabled: bool = True
    every_n_steps: int | None = None
    stop_on_plateau: bool = False

    def __post_init__(self) -> None:
        _at_least(self, "monitor.", every_n_steps=1)
        require(
            self.enabled or not self.stop_on_plateau,
            "monitor.stop_on_plateau needs the evaluations. Leave monitor.enabled on.",
        )


@_config
class PretrainConfig:
    """Pretrain an encoder, monitor its scores and bounds, and probe it at the end.

    Args:
        data: Images or text: a folder, a .csv, .tsv, .jsonl, .npz or .npy file, tar shards, or
            torchvision:NAME.
            By default scikit-learn's digits.
        labeled: Labelled images to score on; by default the labels of the data, if it has any.
        out: The run's folder; by default a new one under runs/. A run that is there is resumed.
        method: The method's name and its options.
        encoder: small_cnn, whitened_cnn, wide_cnn, linear, a torchvision model, timm:NAME, hf:NAME
            or a class path. A tag adds weights, as in timm:resnet18.a1_in1k. By default one of the
            first three on a CPU and resnet18 on a GPU, or a ViT if the method needs one. For text:
            bag, gru, transformer or hf:NAME.
        encoder_args: Arguments for the encoder's constructor.
        stem: A ResNet's first layers; by default small up to 64 pixels.
        image_size: The side of the views; by default the images' own, up to 64 on a CPU and 224
            on a GPU. A pretrained encoder gets a size between that and its own.
        batch_size: Examples a step over all devices; by default 256 for each GPU, or less for small
            data.
        epochs: Passes over the data; 0 saves the untrained encoder.
        max_steps: Stop after this many steps, if that comes first.
        devices: Processes on each node; by default every GPU, or one on a CPU.
        seed: Decides the initial weights, the order and the views.
        split_seed: Decides the held-out images, where the data does not.
        freeze_batchnorm: Whether the encoder's BatchNorm keeps its statistics; by default, if the
            encoder has published weights or --weights.
        init_from: A run or a checkpoint whose weights, split and settings this run starts from.
        encoding: The encoding of text files and tables; by default UTF-8.
        pixel_range: The values that mean black and white in images of more than 8 bits, as in
            --pixel_range 0 4095; by default a usual range that the data fits.
        val: Labelled data for the validation set, in place of a part of the training set.
        test: Labelled data for the test set, which gives the final scores.
        weights: A state dict or a training script's checkpoint for --encoder, as a .safetensors,
            .pt, .pth or .ckpt file.
        weights_prefix: Which network of that file to load, as in student; by default the only
            one, or the one that its authors evaluate.
        mean: What --encoder subtracts from each channel, as in [0.485,0.456,0.406]; by default
            what a file beside the weights declares, or else what is usual for them.
        std: What --encoder divides each channel by, after subtracting --mean.
        train_layers: How many of the encoder's last layers to train, or all; by default the last
            sixth of a published model, and all of any other.
        keep: The weights to keep: those at the end, or the best on validation data of the start,
            the end and blends of them. By default best for a published model.
    """

    command: ClassVar[str] = "pretrain"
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
    certificate: CertificateConfig = field(default_factory=CertificateConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    freeze_batchnorm: bool | None = None
    init_from: str | None = None
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    encoding: str | None = None
    pixel_range: tuple[float, float] | None = field(default=None, kw_only=True)
    val: str | None = field(default=None, kw_only=True)
    test: str | None = field(default=None, kw_only=True)
    weights: str | None = field(default=None, kw_only=True)
    weights_prefix: str | None = field(default=None, kw_only=True)
    mean: list[float] | None = field(default=None, kw_only=True)
    std: list[float] | None = field(default=None, kw_only=True)
    callbacks: list[Any] = field(default_factory=list, kw_only=True)
    loggers: list[Any] = field(default_factory=list, kw_only=True)
    train_layers: int | Literal["all"] | None = field(default=None, kw_only=True)
    keep: Literal["best", "end"] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _at_least(self, batch_size=2, epochs=0, max_steps=0, devices=1)
        if self.train_layers != "all":
            _at_least(self, train_layers=1)
        _check_pixel_range(self.pixel_range)
        _check_seeds(self)
        _check_encoder(self)
        require(self.weights is None or self.encoder, "Name the --encoder that --weights are for.")

    @property
    def starts_published(self) -> bool:
        """Whether the encoder has weights that were trained outside this package."""
        return is_pretrained(str(self.encoder)) or self.weights is not None


@_config
class FromRunConfig:
    """Settings of the commands that start from a run.

    Args:
        run: A run's folder or checkpoint.
        data: Images or text: a folder, a .csv, .tsv, .jsonl, .npz or .npy file, tar shards, or
            torchvision:NAME.
        out: Where to write.
        batch_size: Images a forward pass on each device.
        devices: Processes on each node; by default every GPU, or one on a CPU.
        encoding: The encoding of text files and tables; by default UTF-8.
        pixel_range: The values that mean black and white in images of more than 8 bits, as in
            --pixel_range 0 4095; by default the run's.
        encoder: In place of a run: a torchvision model, timm:NAME, hf:NAME, small_cnn or a class
            path. A tag adds weights, as in timm:resnet18.a1_in1k.
        encoder_args: Arguments for the encoder's constructor.
        stem: A ResNet's first layers; by default small if it is untrained, up to 64 pixels.
        image_size: The side of the images; by default the run's, or as in pretraining.
        weights: A state dict or a training script's checkpoint for --encoder, as a .safetensors,
            .pt, .pth or .ckpt file.
        weights_prefix: Which network of that file to load, as in student; by default the only
            one, or the one that its authors evaluate.
        mean: What --encoder subtracts from each channel, as in [0.485,0.456,0.406]; by default
            what a file beside the weights declares, or else what is usual for them.
        std: What --encoder divides each channel by, after subtracting --mean.
    """

    run: str | None = None
    data: str | None = None
    out: str | None = None
    batch_size: int | None = None
    devices: int | None = None
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    encoding: str | None = field(default=None, kw_only=True)
    pixel_range: tuple[float, float] | None = field(default=None, kw_only=True)
    encoder: str | None = field(default=None, kw_only=True)
    weights: str | None = field(default=None, kw_only=True)
    encoder_args: dict[str, Any] = field(default_factory=dict, kw_only=True)
    stem: Stem | None = field(default=None, kw_only=True)
    image_size: int | None = field(default=None, kw_only=True)
    weights_prefix: str | None = field(default=None, kw_only=True)
    mean: list[float] | None = field(default=None, kw_only=True)
    std: list[float] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _at_least(self, batch_size=1, devices=1)
        _check_pixel_range(self.pixel_range)
        _check_encoder(self)

    def refuse_encoder(self, reason: str) -> None:
        """Refuse the settings that describe an encoder, where something else brings one."""
        for name in ENCODER_SETTINGS:
            require(not getattr(self, name), f"--{name} {reason}.")


@_config
class SupervisedConfig(FromRunConfig):
    """Settings of the commands that fit a classifier.

    Args:
        data: Labelled images; by default those that the run was scored on.
        batch_size: In training, images a step over all devices; by default 256 for each GPU, or
            less for small data. For a solved probe, images a forward pass on each device.
        epochs: Passes over the labels; by default 30 to fine-tune and 90 for a probe by SGD.
        max_steps: Stop after this many steps, if that comes first.
        check_every_n_steps: Steps between evaluations on the validation set while training.
        seed: Decides the labels that are drawn, the order, the views and any random weights.
        split_seed: Decides the held-out images, where neither the data nor the run does.
        val: Labelled data for the validation set, in place of a part of the training set.
        test: Labelled data for the test set, which gives the final scores.
    """

    # These five are declared again, since here they may also be given by position.
    encoder: str | None = None
    weights: str | None = None
    encoder_args: dict[str, Any] = field(default_factory=dict)
    stem: Stem | None = None
    image_size: int | None = None
    epochs: int | None = None
    max_steps: int | None = None
    check_every_n_steps: int | None = None
    seed: int = 0
    split_seed: int = 0
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    views: ViewsConfig = field(default_factory=ViewsConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    certificate: CertificateConfig = field(default_factory=CertificateConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    val: str | None = field(default=None, kw_only=True)
    test: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        _at_least(self, epochs=1, max_steps=1, check_every_n_steps=1)
        _check_seeds(self)


@dataclass
class ProbeOptimizerConfig(OptimizerConfig):
    """The optimiser of a probe by SGD, and its schedule."""

    name: OptimizerName | None = "sgd"
    weight_decay: float | None = 0.0


@_config
class ProbeConfig(SupervisedConfig):
    """Score the frozen features of a run, of an encoder, or in a file of embeddings.

    Args:
        embeddings: In place of a run, an .npz file with the arrays embeddings and labels.
        penalty: The probe's L2 regularisation; by default chosen on the validation set.
        folds: Chooses it by cross-validation over so many folds instead.
        protocol: solved fits the probe to convergence on features that are extracted once. sgd
            trains it on augmented images, as papers do, with epochs, optimizer and views.
        label_curve: Whether to fit probes on 1, 2, 5, 10... labels a class too.
    """

    command: ClassVar[str] = "probe"
    embeddings: str | None = None
    penalty: float | None = None
    folds: int | None = None
    protocol: Literal["solved", "sgd"] = "solved"
    label_curve: bool = True
    optimizer: ProbeOptimizerConfig = field(default_factory=ProbeOptimizerConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        _at_least(self, folds=2)
        require(
            (self.folds or 0) <= _MOST_FOLDS, f"folds is {self.folds}; use {_MOST_FOLDS} or less."
        )
        require(
            self.penalty is None or 0 < self.penalty < 1e30, "penalty must be a positive number."
        )
        require(not (self.penalty and self.folds), "folds choose the penalty. Give one or neither.")

    def check_parts(self) -> None:
        """Refuse the settings that would have no effect."""
        usual, shape = ProbeConfig(), ("weights", "encoder_args", "stem", "image_size")

        def refuse(reason: str, *names: str) -> None:
            for name in names:
                require(getattr(self, name) == getattr(usual, name), f"--{name} {reason}.")

        require(not str(self.run).endswith(".npz"), f"Give a file as --embeddings {self.run}.")
        if self.embeddings:
            require(not self.run, "Give either a run's folder or --embeddings.")
            refuse("does not go with --embeddings", "data", "encoder", "protocol", *shape)
            refuse("does not go with --embeddings", "val", "test", "pixel_range")
        elif self.run:
            refuse("goes with --encoder. A run brings its own", *shape)
        if self.protocol == "solved":
            refuse("goes with --protocol sgd", "epochs", "max_steps", "optimizer", "views")


@_config
class FinetuneConfig(SupervisedConfig):
    """Train the whole network on labels, and score it beside a linear probe of its start.

    Args:
        label_fraction: The share of each class's labels to train on.
        layer_decay: Each layer's learning rate over that of the next; by default 0.75, and 1 from
            random weights. The optimiser's learning rate is the head's.
        label_smoothing: The share of each target that is spread over all classes.
        freeze_batchnorm: Whether the encoder's BatchNorm keeps its statistics; by default as in
            the run, and if the weights are published ones.
        scratch: Whether to train from random weights too, on the same labels for the same steps.
        reinitialize: Whether to train from random weights only.
        unlabeled: Images on which a method's loss is minimised too.
        method: The method for the unlabelled images, and its options; by default
            the run's, or simclr. With a teacher, there is none by default.
        teacher: A probe or a fine-tuning, whose predictions on the unlabelled images are learnt.
    """

    command: ClassVar[str] = "finetune"
    label_fraction: float = 1.0
    layer_decay: float | None = None
    label_smoothing: float = 0.0
    freeze_batchnorm: bool | None = None
    scratch: bool = False
    reinitialize: bool = False
    unlabeled: str | None = None
    method: dict[str, Any] = field(default_factory=dict)
    unlabeled_views: ViewsConfig = field(default_factory=ViewsConfig)
    regularization: RegularizationConfig = field(default_factory=RegularizationConfig)
    teacher: str | None = field(default=None, kw_only=True)
    callbacks: list[Any] = field(default_factory=list, kw_only=True)
    loggers: list[Any] = field(default_factory=list, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction(self.label_fraction)

    def check_parts(self) -> None:
        """Refuse the settings that would have no effect."""
        usual = FinetuneConfig()
        require(not (self.scratch and self.reinitialize), "Give --scratch or --reinitialize.")
        for name in ("method", "unlabeled_views", "regularization", "teacher"):
            require(
                self.unlabeled or getattr(self, name) == getattr(usual, name),
                f"--{name} goes with --unlabeled, the images that it applies to.",
            )


@_config
class EmbedConfig(FromRunConfig):
    """Write the features, by a run or an encoder, of every readable image to an .npz file."""


@_config
class PredictConfig(FromRunConfig):
    """Write a classifier's likeliest classes for every readable image to a CSV file.

    Args:
        top: How many classes to give for each image.
    """

    top: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        _at_least(self, top=1)


@_config
class DiagnoseConfig(FromRunConfig):
    """Measure the bounds, certificates and health of a run, an encoder or anybody's embeddings.

    Args:
        embeddings: In place of a run, an .npz file with the arrays embeddings and labels.
        temperature: Divides the dot products; by default the run's own, and 1 for a file.
        k: The number of negatives; by default the run's own, and 510 for a file.
        loss: The loss of the margins; by default the run's own, and logistic for a file.
        mode: loo leaves each anchor out of its own class; plugin keeps it, and is optimistic.
        rho: The classes' weights: by size, uniform, or a weight for each name.
        normalize: Whether to scale a file's rows to unit length.
        norm_limit: A length, known in advance, that a file's rows never exceed.
        seed: Decides the few-shot examples.
        split_seed: Decides the held-out examples, where neither the data nor the run does.
        val: Labelled data for the validation set, in place of a part of the training set.
        test: Labelled data for the test set, which gives the final scores.
    """

    embeddings: str | None = None
    temperature: float | None = None
    k: int | None = None
    loss: LossName | None = None
    mode: Mode = "loo"
    rho: Rho = "frequencies"
    normalize: bool = False
    norm_limit: float | None = None
    seed: int = 0
    split_seed: int = 0
    certificate: CertificateConfig = field(default_factory=CertificateConfig)
    val: str | None = field(default=None, kw_only=True)
    test: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not (self.embeddings and (self.val or self.test or self.pixel_range)),
            "--val, --test and --pixel_range do not go with --embeddings.",
        )
        _at_least(self, k=1, seed=0, split_seed=0)
        require((self.k or 1) <= MAX_NEGATIVES, f"k is {self.k}; use {MAX_NEGATIVES:,} or less.")
        for name in ("temperature", "norm_limit"):
            value = getattr(self, name)
            require(
                value is None or 1e-30 <= value <= 1e30,
                f"{name} is {value}; use a positive number.",
            )


@_config
class DoctorConfig:
    """Check that this machine's devices train together as one would.

    Args:
        devices: Processes on each node; by default every GPU, or two on a CPU.
        image_size: The side of the images that the shared memory must suffice for.
        batch_size: Examples a step over all devices.
    """

    devices: int | None = None
    image_size: int = 224
    batch_size: int = 256
    trainer: TrainerConfig = field(default_factory=TrainerConfig)

    def __post_init__(self) -> None:
        _at_least(self, devices=1, image_size=4, batch_size=2)


RunConfig = PretrainConfig | ProbeConfig | FinetuneConfig  # of the commands that save a checkpoint
