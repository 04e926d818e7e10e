"""The split as a run stores it: by content hash, so that it survives renaming and moving."""

from dataclasses import dataclass, fields, replace
from enum import IntEnum
from typing import Any

import numpy as np
import torch

from crl_lightning.data.decoding.levels import UNDECIDED, Levels

SIGNATURE_BYTES = 48


class Role(IntEnum):
    """What an image may be used for. Where a unit has two roles, the later one wins."""

    TRAIN = 0
    MONITOR = 1  # a validation set drawn from the training data; the final probe trains on it
    VALIDATION = 2  # the user's val/ beside a test/; never trained on
    TEST = 3
    UNUSED = 4  # unlabelled, or tied to a held-out image without being held out itself


@dataclass(frozen=True)
class SplitRecord:
    """One entry for each image and group that a run or its ancestors have met, sorted by hash."""

    hashes: np.ndarray
    pictures: np.ndarray  # the hash of an image's pixels where known, and else its own
    units: np.ndarray
    roles: np.ndarray
    settled: np.ndarray  # its unit had labels when it was split, so its role is final
    trained: np.ndarray  # an image that something was fitted to, or chosen on
    paired: np.ndarray  # a group from which training drew its pairs
    memberships: np.ndarray  # [2, E]: the (image, group) pairs of entries that make the units
    used_labels: bool
    encoded: np.ndarray  # an image that the encoder itself was trained on
    signatures: np.ndarray  # [N, 48]: what near copies are found by, or zeros
    near: np.ndarray  # [2, P]: the pairs of entries that are near copies
    joined: np.ndarray  # [P]: those of them that make the units too
    levels: Levels | None = UNDECIDED  # how stored values became the pixels that were trained on

    @classmethod
    def empty(cls) -> SplitRecord:
        """Return the record of a run with no ancestor."""
        numbers, flags = np.zeros(0, np.int64), np.zeros(0, bool)
        pairs = numbers.reshape(2, 0)
        signatures = np.zeros((0, SIGNATURE_BYTES), np.int8)
        exact = numbers, numbers, numbers, numbers, flags, flags, flags, pairs, False, flags
        return cls(*exact, signatures, pairs, flags)

    @classmethod
    def of_roles(cls, hashes: np.ndarray, roles: np.ndarray) -> SplitRecord:
        """Return the record of a split that only gives these images their roles."""
        order = np.argsort(-roles, kind="stable")  # of two copies, the held-out one decides
        hashes, firsts = np.unique(hashes[order], return_index=True)
        no = np.zeros(len(hashes), bool)
        return replace(
            cls.empty(),
            hashes=hashes,
            pictures=hashes,
            units=np.arange(len(hashes)),
            roles=roles[order][firsts].astype(np.int8),
            settled=~no,
            signatures=np.zeros((len(hashes), SIGNATURE_BYTES), np.int8),
            trained=no,
            paired=no,
            encoded=no,
        )

    def shared_with(self, other: SplitRecord) -> SplitRecord:
        """Return the split of a model that inherits from two, such as its start and its teacher.

        What either holds out stays held out, unless the other has trained on it.
        """
        merged = self.after(other)
        roles = np.zeros((2, len(merged.hashes)), np.int8)
        for own, record in zip(roles, (self, other), strict=True):
            own[np.searchsorted(merged.hashes, record.hashes)] = record.roles
        spoilt = merged.trained & (roles.max(axis=0) == Role.TEST)
        chosen = np.where(spoilt, roles.min(axis=0), roles.max(axis=0))
        return replace(merged, roles=chosen, levels=(self if len(self.hashes) else other).levels)

    @property
    def searched(self) -> bool:
        """Whether near copies were looked for, which they were not up to format 5."""
        return bool(self.signatures.any())

    def near_the_training_set(self) -> np.ndarray:
        """Return the units with a near copy in another unit that is trained or selected on."""
        own, other = np.hstack([self.near, self.near[::-1]])
        used = (self.roles[other] < Role.TEST) | self.trained[other]
        return self.units[own[used & (self.units[own] != self.units[other])]]

    def after(self, earlier: SplitRecord) -> SplitRecord:
        """Return this record, with the entries that only `earlier` has and all it trained on."""
        hashes = np.union1d(earlier.hashes, self.hashes)
        old, new = (np.searchsorted(hashes, record.hashes) for record in (earlier, self))
        earlier = replace(earlier, units=earlier.units + len(self.hashes))
        arrays = {}
        for name in ("pictures", "units", "roles", "settled", "trained", "paired", "encoded"):
            arrays[name] = values = np.zeros(len(hashes), getattr(self, name).dtype)
            values[old] = getattr(earlier, name)
            values[new] = getattr(self, name) | (values[new] if values.dtype == bool else 0)
        pairs = np.concatenate([old[earlier.memberships], new[self.memberships]], axis=1)
        arrays["signatures"] = np.zeros((len(hashes), SIGNATURE_BYTES), np.int8)
        arrays["signatures"][old], arrays["signatures"][new] = earlier.signatures, self.signatures
        arrays["near"] = np.hstack([old[earlier.near], new[self.near]])
        arrays["joined"] = np.hstack([earlier.joined, self.joined])
        used_labels = self.used_labels or earlier.used_labels
        return SplitRecord(
            hashes, **arrays, memberships=pairs, used_labels=used_labels, levels=self.levels
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the record as tensors, for a checkpoint."""
        names = (field.name for field in fields(self) if field.name != "levels")
        # Copies, as torch will not save empty arrays of several types that share an address.
        state: dict[str, Any] = {name: torch.tensor(getattr(self, name)) for name in names}
        return state | {"levels": self.levels and self.levels._asdict()}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> SplitRecord:
        """Rebuild a record from its `state_dict`, of any checkpoint format."""
        arrays = {name: tensor.numpy() for name, tensor in state.items() if torch.is_tensor(tensor)}
        used_labels, levels = bool(arrays.pop("used_labels")), state.get("levels")
        arrays.setdefault("encoded", arrays["trained"])  # formats up to 3 did not tell them apart
        if "signatures" not in arrays:  # formats up to 5 knew no near copies
            arrays["signatures"] = np.zeros((len(arrays["hashes"]), SIGNATURE_BYTES), np.int8)
            arrays |= {"near": np.zeros((2, 0), np.int64), "joined": np.zeros(0, bool)}
        return cls(**arrays, used_labels=used_labels, levels=levels and Levels(**levels))
