"""DataModules for pretraining, which give the training step a `ViewBatch`."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar, cast

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from crl_lightning import _compat, distributed
from crl_lightning.augment import ViewsConfig
from crl_lightning.data.processes.parallel import (
    MEMORY_BUDGET,
    BatchLoader,
    decoding_workers,
    local_ranks,
    possible_workers,
)
from crl_lightning.data.sampling.batch_size import check_batch_size, default_batch_size
from crl_lightning.data.sampling.image_loaders import ImageLoader
from crl_lightning.data.sampling.input_specs import given_spec, training_view_loader
from crl_lightning.data.sampling.positives import EXAMPLES, POSITIVES, Positives, distinct_rows
from crl_lightning.data.sampling.samplers import (
    LatentClassSampler,
    Rho,
    Sampler,
    ShuffledSampler,
    view_keys,
)
from crl_lightning.data.sampling.view_batch import ViewBatch, loader_batch_size
from crl_lightning.data.sampling.view_loader import Examples, HostBatch, ViewLoader
from crl_lightning.data.sources import Source
from crl_lightning.data.splitting.corpus import Corpus, load_corpus
from crl_lightning.data.text.view_loader import Unit
from crl_lightning.devices import Stopwatch, to_device
from crl_lightning.errors import require
from crl_lightning.networks import InputSpec

_PASSES_WORTH_CACHING = 3  # building a cache costs one pass, and the writing
_QUICKLY_DECODED_PIXELS = 2**30


class PretrainDataModule(pl.LightningDataModule):
    """Batches that depend only on the seed, the epoch and the position.

    Args:
        data: A source, or a `Corpus` that is already split.
        labeled: Labelled images, whose held-out part is kept out of training.
        image_size: The side of the views.
        form: The encoder's input spec, `encoder.form`, in place of `image_size`. Text needs it.
        batch_size: Examples a step over all ranks; by default chosen from the data.
        views: The augmentations.
        transform: A torchvision transform or an albumentations pipeline that makes one view, in
            place of the standard augmentations.
        seed: Decides the order and the views.
        workers: Loader processes for each rank; by default none if the images are in memory.
        preload: Whether to decode the images once and keep them, in memory or in the node's cache;
            by default, if training is long enough for that to be faster overall.
        ranks: The number of processes, which the batch must suit.
        accelerator: The kind of device. Several GPUs get a larger default batch.
    """

    uses_groups: ClassVar[bool] = False
    unit: ClassVar[Unit] = "documents"  # what a row is, for text
    views_per_image: int = 1
    views_at_once: int | None = None  # `GradientCache` sets this and `views_on_host`
    views_on_host = False
    passes_per_step = 1  # the encoder passes whose activations are held together

    def __init__(
        self,
        data: Source | Corpus,
        labeled: Source | None = None,
        *,
        image_size: int | None = None,
        form: InputSpec | None = None,
        batch_size: int | None = None,
        views: ViewsConfig | None = None,
        transform: Any = None,
        seed: int = 0,
        workers: int | None = None,
        preload: bool | None = None,
        ranks: int = 1,
        accelerator: str = "cpu",
    ) -> None:
        super().__init__()
        if isinstance(data, Corpus):
            require(labeled is None, "A Corpus already has its labelled set; do not give another.")
            self.corpus = data
        else:
            self.corpus = load_corpus(data, labeled, use_groups=self.uses_groups)
        self.views, self.form = views or ViewsConfig(), given_spec(form, image_size)
        self.transform = transform
        self.view_loader = self.build_view_loader()
        self.sampler = self.build_sampler()
        images = len(self.sampler.rows)
        require(
            images > 1,
            f"{self.corpus.data.name} leaves {images} image(s) to train on once the validation and "
            "test sets, their copies and their groups are held out. Add training images.",
        )
        usual = default_batch_size(images, ranks, self.view_loader.largest_batch, accelerator)
        self.batch_size = usual if batch_size is None else int(batch_size)
        self.check_ranks(ranks)
        self.seed, self.workers, self.preload = int(seed), workers, preload
        self._resumed_at, self._kept = 0, False
        self.waiting, self.making_views = Stopwatch(), Stopwatch()  # both time this process

    @property
    def image_size(self) -> int:
        """The side of the views."""
        return cast(ImageLoader, self.view_loader).form.size

    def examples(self) -> Examples:
        """Return the examples that a sampler may draw."""
        corpus = self.corpus
        return self.view_loader.examples(corpus.pretrain_rows, corpus.data.hashes, corpus.groups)

    def describe(self) -> dict[str, str]:
        """Return the `amount` of training data and its `form`, in words."""
        corpus, noun = self.corpus, self.corpus.data.inputs.ledger.noun
        amount = f"{len(corpus.pretrain_rows):,} of {len(corpus.data):,} {noun}"
        if self.view_loader.noun != noun:
            amount = f"{len(self.sampler.rows):,} {self.view_loader.noun} from {amount}"
        return {"amount": amount, "form": str(self.form)}

    def build_view_loader(self) -> ViewLoader:
        """Return the loader that turns sampled rows into views."""
        data_index = self.corpus.data
        return training_view_loader(data_index, self.form, self.views, self.unit, self.transform)

    def build_sampler(self) -> Sampler:
        """Return the sampler that chooses each batch's rows."""
        raise NotImplementedError

    def positives(self) -> Positives | None:
        """Return a fixed sample of positive pairs, or None if training has no positives."""
        return self._sample(POSITIVES) if self.views_per_step > self.batch_size else None

    def sample_views(self) -> Tensor:
        """Return one view of each of a fixed sample of training images, on the CPU."""
        sample = self._sample(1)
        return sample.render(sample[0], torch.device("cpu"))[0]

    def _sample(self, views: int) -> Positives:
        examples = self.examples()
        rows = distinct_rows(examples, self.sampler.rows, EXAMPLES)
        sources = examples.hashes[rows]
        return Positives(self.corpus.data, self.view_loader, rows[None], views, sources, self.form)

    @property
    def steps_per_epoch(self) -> int:
        """The number of full batches. A short last one would have too few negatives."""
        return len(self.sampler.rows) // self.batch_size

    @property
    def views_per_step(self) -> int:
        """How many views the encoder sees in a step, over all ranks."""
        return self.batch_size * self.sampler.slots * self.views_per_image

    @property
    def volume_per_step(self) -> int:
        """About how many pixels or tokens the encoder sees in a step, over all ranks."""
        return self.views_per_step * self.view_loader.volume

    def keep(self, steps: float, ranks: int) -> None:
        """Preload the decoded images into memory or the cache, if that speeds up `steps` steps.

        `ranks` processes share the node. Each has its own copy in memory, but they share the cache.
        """
        if self._kept or self.preload is False or self.view_loader.in_memory:
            return
        store = cast(ImageLoader, self.view_loader).store
        data_index, rows = self.corpus.data, self.sampler.rows
        self._kept = True
        passes = steps * self.batch_size * self.sampler.slots / len(rows)
        if self.preload:
            passes = math.inf
        fits, slow = store.nbytes * ranks <= MEMORY_BUDGET, data_index.images.items.slow
        # The cache also speeds up the next start, which matters where decoding takes long.
        heavy = data_index.images.sizes.prod(axis=1, dtype=np.int64).sum() > _QUICKLY_DECODED_PIXELS
        worthwhile = (heavy or not fits) and (slow or not store.is_full_size)
        build = passes >= _PASSES_WORTH_CACHING
        if worthwhile and store.keep_on_disk(data_index.name, data_index.contents, build):
            return
        if fits and passes > 1:
            store.keep_in_memory(rows)

    def worker_count(self, accelerator: str, ranks: int) -> int:
        """Return the number of loader workers for each of `ranks` processes."""
        view_loader, wanted = self.view_loader, self.workers
        if wanted is None:
            # A CPU has nothing else to do while it crops, but a GPU would wait.
            light = view_loader.views is not None and accelerator == "cpu"
            idle = view_loader.in_memory and (light or not view_loader.crops_on_host)
            wanted = 0 if idle else decoding_workers(accelerator)
        images = self.batch_size // ranks * self.sampler.slots
        batch_bytes = view_loader.batch_bytes(images, self.views_per_image)
        return possible_workers(wanted, self.corpus.data.inputs.items, batch_bytes)

    def check_ranks(self, ranks: int) -> None:
        """Refuse a batch that the data cannot fill, or that the ranks cannot share equally."""
        examples = len(self.sampler.rows)
        check_batch_size(self.batch_size, examples, ranks, self.view_loader.noun, "--batch_size")

    def compile(self) -> None:
        """Compile the augmentations that run on the device."""
        if self.view_loader.views is not None:
            self.view_loader.views.compile()

    def batches_done(self) -> int:
        """Return the batches done so far. Lightning's epoch count is unreliable after a resume."""
        assert self.trainer is not None
        # Workers may start before Lightning has restored its count.
        return _compat.batches_begun(self.trainer) or self._resumed_at

    def setup(self, stage: str) -> None:
        self._resumed_at = 0
        steps, trainer = math.inf, self.trainer
        if trainer is not None:  # Lightning's own estimate would start the loader
            limits = trainer.max_steps, (trainer.max_epochs or -1) * self.steps_per_epoch
            steps = min((limit for limit in limits if limit >= 0), default=steps)
        self.keep(steps, local_ranks())

    def train_dataloader(self) -> DataLoader[HostBatch]:
        device = self._device
        accelerator, workers = device.type, self.worker_count(device.type, distributed.world_size())
        loader = _Epochs(
            self.batches(None if workers else device),
            self.corpus.data.inputs.ledger,
            num_workers=workers,
            sampler=_Positions(self),
            persistent_workers=workers > 0,
            pin_memory=accelerator == "cuda",
        )
        loader.waiting = partial(self.waiting.timing, device)
        if self.trainer is not None:
            self._loader = loader
        return loader

    def teardown(self, stage: str) -> None:
        # A worker that is forked later must not inherit pinned batches as garbage to free.
        if (loader := vars(self).pop("_loader", None)) is not None:
            loader.stream = None

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def batches(self, keep_on: torch.device | None = None) -> Any:
        """Return this process's batches by (epoch, index). Images may be kept on `keep_on`."""
        self.check_ranks(distributed.world_size())
        if keep_on is not None:
            self.view_loader.keep_on(keep_on, self.sampler.rows)
        return _Batches(self, distributed.rank(), distributed.world_size())

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    @property
    def _part_size(self) -> int | None:
        """How many views are made at once, if not all."""
        return self.views_at_once if isinstance(self.view_loader, ImageLoader) else None

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if not isinstance(batch, HostBatch):
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        with self.waiting.timing(device):
            return batch if self._part_size else self.view_loader.sent(batch, device)

    def on_after_batch_transfer(self, batch: HostBatch, dataloader_idx: int) -> Any:
        device, shape = self._device, (self.views_per_image * self.sampler.slots, -1)
        with self.making_views.timing(device):
            views = self._make_views(batch, device).unflatten(0, shape)
        rows = to_device(batch.rows, device).expand(self.views_per_image, -1).reshape(shape)
        return ViewBatch(views, batch.keys.reshape(shape), rows, device=device)

    def _make_views(self, batch: HostBatch, device: torch.device) -> Tensor:
        if not self._part_size:
            return self.view_loader.on_device(batch)
        form, on_host = cast(ImageLoader, self.view_loader).form, self.views_on_host
        views = torch.empty(
            (*batch.keys.shape, *form.shape),
            device="cpu" if on_host else device,
            pin_memory=on_host and device.type == "cuda",
        )
        count = max(1, self._part_size // self.views_per_image)
        for part, place in zip(batch.parts(count), views.split(count, dim=1), strict=True):
            made = self.view_loader.on_device(self.view_loader.sent(part, device))
            for target, source in zip(place, made.chunk(len(place)), strict=True):
                target.copy_(source, non_blocking=True)
        return views.flatten(0, 1)

    def state_dict(self) -> dict[str, Any]:
        return {"batches_done": self.batches_done()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed_at = state_dict["batches_done"]


class UnlabeledDataModule(PretrainDataModule):
    """Gives each image once an epoch, as `views_per_image` views. See `PretrainDataModule`."""

    unit = "windows"

    def __init__(self, *args: Any, views_per_image: int = 2, **options: Any) -> None:
        self.views_per_image = views_per_image
        super().__init__(*args, **options)

    def build_sampler(self) -> Sampler:
        return ShuffledSampler(self.examples().rows)


class LatentClassDataModule(PretrainDataModule):
    """Gives the tuples that a `LatentClassSampler` draws from groups. See `PretrainDataModule`."""

    uses_groups, unit = True, "sentences"

    def __init__(
        self,
        *args: Any,
        rho: Rho = "frequencies",
        negatives: int | None = None,
        block_size: int = 1,
        **options: Any,
    ) -> None:
        self.rho, self.negatives, self.block_size = rho, negatives, block_size
        super().__init__(*args, **options)

    def build_sampler(self) -> Sampler:
        rows, hashes, groups = self.examples()
        require(groups is not None, "This Corpus has no groups. Load it with use_groups=True.")
        assert groups is not None
        return LatentClassSampler(
            groups, rows, hashes, self.rho, self.negatives or 0, self.block_size
        )

    def positives(self) -> Positives:
        sampler = cast(LatentClassSampler, self.sampler)
        rows, groups = sampler.classmates(min(EXAMPLES, len(sampler.rows)), POSITIVES)
        return Positives(self.corpus.data, self.view_loader, rows, 1, groups, self.form)


def attached_data(trainer: pl.Trainer) -> PretrainDataModule | None:
    """Return the Trainer's DataModule, or None if the user brought a loader of their own."""
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, PretrainDataModule) else None


def global_batch_size(trainer: pl.Trainer) -> int | None:
    """Return the examples in a batch over all processes, or None if the loader does not say."""
    if (data := attached_data(trainer)) is not None:
        return data.batch_size
    size = loader_batch_size(_compat.train_loader(trainer))
    return size and size * trainer.world_size


class _Batches:
    """One rank's share of the batch at each (epoch, index). It can be pickled for workers."""

    def __init__(self, data: PretrainDataModule, rank: int, ranks: int) -> None:
        self.sampler, self.view_loader = data.sampler, data.view_loader
        self.steps = data.steps_per_epoch
        self.seed, self.batch_size, self.views = data.seed, data.batch_size, data.views_per_image
        self.share = slice(rank * data.batch_size // ranks, (rank + 1) * data.batch_size // ranks)

    def __getitem__(self, position: tuple[int, int]) -> HostBatch:
        epoch, index = position

        def examples(later: int) -> np.ndarray:
            rows = self.sampler.draw(
                self.seed, epoch, (index + later) % self.steps, self.batch_size
            )
            return np.roll(rows, later, axis=1)[:, self.share]

        keys = view_keys(self.seed, *position, (self.views, self.sampler.slots, self.batch_size))
        return self.view_loader.load(
            examples(0), keys[..., self.share].reshape(self.views, -1), examples
        )


class _Positions(DistributedSampler[tuple[int, int]]):
    """Yields every (epoch, index) from here on. Lightning replaces any other kind of sampler."""

    def __init__(self, data: PretrainDataModule) -> None:
        self.data, self.epoch = data, 0

    def __len__(self) -> int:
        return self.data.steps_per_epoch

    @property
    def upcoming(self) -> int:
        return self.data.batches_done() if self.data.trainer else self.epoch * len(self)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return (divmod(position, len(self)) for position in itertools.count(self.upcoming))


class _Epochs(BatchLoader[HostBatch]):
    """Cuts one stream into epochs, so that the workers do not stop and start at each."""

    sampler: _Positions
    stream: Iterator[HostBatch] | None = None
    _position = 0

    def __iter__(self) -> Any:
        if self.stream is None or self._position != self.sampler.upcoming:
            self.stream, self._position = super().__iter__(), self.sampler.upcoming
        return self._epoch(self.stream)

    def _epoch(self, stream: Iterator[HostBatch]) -> Iterator[HostBatch]:
        for batch in itertools.islice(stream, len(self)):
            self._position += 1
            yield batch
