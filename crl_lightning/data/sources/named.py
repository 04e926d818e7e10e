"""Standard data sets by name: scikit-learn's digits, and torchvision's."""

import os
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch
from torchvision import datasets

from crl_lightning.data.sources.arrays import Arrays
from crl_lightning.data.sources.datasets import list_dataset
from crl_lightning.data.sources.listing import Listing, Names
from crl_lightning.errors import UserError, brief, require

DIGITS, TORCHVISION = "sklearn:digits", "torchvision:"

Splits = dict[str, dict[str, Any]]
_BY_FLAG: Splits = {"train": {"train": True}, "test": {"train": False}}


def _by_name(*same: str, **renamed: str) -> Splits:
    return {ours: {"split": theirs} for ours, theirs in ({s: s for s in same} | renamed).items()}


# For each class of `torchvision.datasets`, the arguments that choose each of its splits.
SETS: dict[str, Splits] = {
    **dict.fromkeys(["CIFAR10", "CIFAR100", "MNIST", "FashionMNIST", "KMNIST", "USPS"], _BY_FLAG),
    **dict.fromkeys(["SVHN", "Food101", "GTSRB"], _by_name("train", "test")),
    **dict.fromkeys(["DTD", "FGVCAircraft", "Flowers102"], _by_name("train", "val", "test")),
    **dict.fromkeys(["EuroSAT", "Caltech101", "Caltech256", "SUN397"], {"train": {}}),  # noqa: RUF024
    "Country211": _by_name("train", "test", val="valid"),
    "Imagenette": _by_name("train", "val"),
    "OxfordIIITPet": _by_name("test", train="trainval"),
    "STL10": _by_name("train", "test", "unlabeled"),
}


def full_name(source: str) -> str:
    """Return `torchvision:NAME[:FOLDER]` with its exact name and an absolute folder."""
    given, _, root = source.removeprefix(TORCHVISION).partition(":")
    spelled = given.lower().replace("_", "").replace("-", "")
    name = next((name for name in SETS if name.lower() == spelled), None)
    require(
        name,
        f"Unknown data set {source}. Use {', '.join(sorted(SETS))}, "
        "or pass any Dataset as data= in the Python API.",
    )
    return f"{TORCHVISION}{name}" + (root and f":{os.path.abspath(os.path.expanduser(root))}")


def list_torchvision(source: str) -> Listing:
    """List every split of a torchvision data set, and download it if it is not there."""
    name, _, root = source.removeprefix(TORCHVISION).partition(":")
    folder = Path(root or Path(torch.hub.get_dir()).with_name("datasets"))
    kind = getattr(datasets, name)

    def load(**options: Any) -> dict[str, Any]:
        return {split: kind(folder, **chosen, **options) for split, chosen in SETS[name].items()}

    try:
        parts = load()
    except RuntimeError, OSError:  # torchvision's "not found"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder / ".download.lock"):
                parts = load(download=True)
        except (RuntimeError, OSError, ImportError) as error:
            raise UserError(
                f"{name} is not in {folder}, and cannot be downloaded: "
                f"{brief(error)}\n"
                f"If you have it, give --data {TORCHVISION}{name}:FOLDER."
            ) from error
    return list_dataset(source, parts)


def list_digits() -> Listing:
    """List scikit-learn's 1,797 grey digits of 8 by 8 pixels."""
    from sklearn.datasets import load_digits  # slow to import, and needed only here

    digits = load_digits()
    labels = Names.of([str(digit) for digit in digits.target])
    pixels = np.round(digits.images * (255 / 16)).astype(np.uint8)
    return Listing(Arrays(pixels), labels, np.zeros_like(labels.ids))
