"""The defaults of a pretraining that starts from a published model, which wait for its encoder."""

from dataclasses import replace

from torch.utils.flop_counter import FlopCounterMode

from crl_lightning.config.hardware import Hardware
from crl_lightning.config.schema import PretrainConfig
from crl_lightning.data import Corpus, PretrainDataModule
from crl_lightning.data.sampling.batch_size import default_batch_size
from crl_lightning.evaluation.evaluator import monitored_rows
from crl_lightning.methods import method_class
from crl_lightning.networks import Encoder, evaluating
from crl_lightning.networks.depth import layers_of

_LAYERS_PER_TRAINED = 6
_SLOWER, _SLOWEST = 2, 40
_LARGEST_BATCH = {"cpu": 32, "cuda": 64, "mps": 64}
_FEWEST_STEPS, _MOST_EPOCHS = 50, 20
_MOST_STEPS = {"cpu": 400, "cuda": 2000, "mps": 400}
# The operations of all forward passes. On a CPU, that is 200 steps of a ViT-S on 17 tokens.
_OPERATIONS = {"cpu": 9.5e12, "cuda": 1e16, "mps": 2e14}


def with_layers(config: PretrainConfig, encoder: Encoder) -> PretrainConfig:
    """Return the config with the number of layers to train: by default, the last sixth."""
    if config.train_layers is not None:
        return config
    count = round(len(layers_of(encoder.backbone)) / _LAYERS_PER_TRAINED)
    return replace(config, train_layers=max(1, count))


def published_slower(config: PretrainConfig, encoder: Encoder, corpus: Corpus) -> float:
    """Return what to divide the usual learning rate by. It is gentlest where nothing checks it."""
    if slower := method_class(config.method["name"]).published.slower:
        return slower
    checked = config.keep == "best" and len(monitored_rows(corpus))
    whole = all(weight.requires_grad for weight in encoder.parameters())
    return _SLOWER if checked and not whole else _SLOWEST


def with_batch_and_length(
    config: PretrainConfig, encoder: Encoder, data: PretrainDataModule, hardware: Hardware
) -> PretrainConfig:
    """Return the config with its batch size, which `data` gets too, and its length.

    An adaptation's length follows the model's cost and not the clock, so that it is repeatable.
    """
    device = hardware.accelerator
    if config.batch_size is None and is_brief(config):
        largest = min(_LARGEST_BATCH[device], data.view_loader.largest_batch)
        data.batch_size = default_batch_size(
            len(data.sampler.rows), hardware.ranks, largest, device
        )
    config = replace(config, batch_size=data.batch_size)
    if config.epochs is not None or config.max_steps is not None:
        return config
    affordable = _OPERATIONS[device] / max(1, _operations(encoder) * data.volume_per_step)
    steps = max(_FEWEST_STEPS, round(affordable))
    most = min(_MOST_STEPS[device], _MOST_EPOCHS * data.steps_per_epoch)
    return replace(config, max_steps=min(steps, most))


def is_brief(config: PretrainConfig) -> bool:
    """Return whether the run's defaults are those of a brief adaptation of a published model."""
    return config.starts_published and method_class(config.method["name"]).published.brief


def _operations(encoder: Encoder) -> float:
    """Count the floating-point operations of a forward pass, for each pixel or token."""
    example = encoder.largest_input()
    with evaluating(encoder), FlopCounterMode(display=False) as counter:
        encoder(example[None])
    return float(counter.get_total_flops()) / example.shape[-2:].numel()
