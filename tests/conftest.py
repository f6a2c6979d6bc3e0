import copy
import multiprocessing
import os
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import mmproj
from mmproj.jobs import job
from tests.datasets import SMALL, write_pictures
from tests.tiny import TINY

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton then runs its kernels through numpy
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
# Or each child imports torch anew. It must be said before any test's DataLoader starts the server.
multiprocessing.set_forkserver_preload(["tests.test_crashes"])


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="there is no CUDA device"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """From a name in TINY, the folder of that checkpoint. Tests must not change it."""
    if prepared := os.environ.get("MMPROJ_PREPARED"):
        return Path(prepared).joinpath
    return cache(lambda name: TINY[name].write(tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def front(tiny):
    """From a name in TINY, its front end on the CPU."""
    return cache(lambda name, dtype="float32": mmproj.load(tiny(name), device="cpu", dtype=dtype))


@pytest.fixture(scope="session")
def stock(tiny):
    """From a name in TINY, transformers' whole pipeline."""
    from tests.stock import Stock, tf

    return cache(lambda name: Stock(tiny(name), getattr(tf, TINY[name].model)))


@pytest.fixture(scope="session")
def lm(stock):
    """From a name in TINY, transformers' model without its tower."""
    return cache(lambda name: mmproj.drop_tower(copy.deepcopy(stock(name).model)))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def filled(front, tmp_path, out, monkeypatch):
    """A store of twelve pictures in three shards, and those pictures."""
    monkeypatch.setattr(job, "SHARD_ENTRIES", 4)
    pictures = write_pictures(tmp_path / "in", 12)
    assert mmproj.embed(front(SMALL), tmp_path / "in", out).encoded == 12
    return pictures
