import gc
import os
import sys
import tarfile
from contextlib import nullcontext
from importlib import import_module

import pytest

from crl_lightning.startup import importing

with importing(for_good=True):
    import torch
    from huggingface_hub import constants, hf_hub_download
    from hypothesis import settings

    from tests.forking import forking_ranks
    from tests.gpus import EMULATED
    from tests.support import ROOT, SHARED, briskly, write_classes, write_topics

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name != "test_real_data.py")  # the longest goes first


def pytest_collection_finish():
    gc.freeze()  # or every full collection scans the libraries' objects


@pytest.fixture(scope="session", autouse=True)
def logged_out_of_wandb(tmp_path_factory):
    """Whoever runs the tests, W&B finds no account and keeps its files in a scratch folder."""
    home = tmp_path_factory.mktemp("wandb-home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        patch.setenv("NETRC", str(home / "netrc"))
        patch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
        for name in ("CONFIG", "CACHE", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(home))
        yield


@pytest.fixture(scope="session", autouse=True)
def scratch_cache(tmp_path_factory):
    """The user's own cache is neither read nor filled."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CRL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def completed_emulator():
    """Compiled code has real numbers and 16 bits are fast, here and in the processes started."""
    modules = ["tests.emulated_compiler", "tests.emulated_kernels"]
    with pytest.MonkeyPatch.context() as patch:
        if EMULATED:
            for module in modules:
                import_module(module)
            patch.setenv("FAKE_GPU_IMPORT", " ".join(modules))
            patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session", autouse=True)
def bounded_hub_timeout():
    """The hub's client overflows on a wait of over 2**31 milliseconds, and its tests would skip."""
    with pytest.MonkeyPatch.context() as patch:
        seconds = min(constants.HF_HUB_ETAG_TIMEOUT, 10**6)
        patch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", seconds)
        patch.setenv("HF_HUB_ETAG_TIMEOUT", str(seconds))
        yield


@pytest.fixture(scope="session", autouse=True)
def forked_ranks():
    """On real GPUs the ranks start as a user's do."""
    possible = sys.platform == "linux" and (EMULATED or not torch.cuda.device_count())
    with forking_ranks() if possible else nullcontext():
        yield


@pytest.fixture
def brisk():
    with briskly():
        yield


@pytest.fixture
def cache_dir(tmp_path_factory, monkeypatch):
    """An empty cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("CRL_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three classes of 30 images. Tests must not change it."""
    return write_classes(tmp_path_factory.mktemp("photos"), {"ant": 30, "bee": 30, "cow": 30})


@pytest.fixture(scope="session")
def articles(tmp_path_factory):
    """Three topics of 30 documents. Tests must not change it."""
    return write_topics(tmp_path_factory.mktemp("articles"), {"ant": 30, "bee": 30, "cow": 30})


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """Unpacks a public data set by name, or skips the test."""
    folder = tmp_path_factory.mktemp("real")

    def unpack(name):
        archive = SHARED / "data" / f"{name}.tar.xz"
        if not archive.exists():
            pytest.skip(f"{archive} is absent")
        if not (folder / name).exists():
            with tarfile.open(archive) as tar:
                tar.extractall(folder, filter="data")
        return folder / name

    return unpack


@pytest.fixture(scope="session")
def published():
    """Downloads a timm model's weights and returns its name, or skips the test."""

    def fetch(name):
        try:
            hf_hub_download(f"timm/{name}", "model.safetensors")
        except Exception as error:
            pytest.skip(f"cannot download {name}: {error!r}")
        return name

    return fetch
