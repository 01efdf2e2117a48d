"""`on_device` runs checks on the simulated device under both rules, and on a real one if there is one.

The last is marked `device`. TEST_ACCELERATOR=sim rehearses it, and TEST_BACKEND=gloo replaces its back end.
"""

import os
from contextlib import nullcontext

import pytest
import torch

from tests import simdev
from tests.ranks import run_ranks


def pytest_collection_modifyitems(items):
    """TEST_SHARE=1/3 keeps every third `device` test, so that several runs can share the work."""
    if share := os.environ.get("TEST_SHARE"):
        number, count = map(int, share.split("/"))
        items[:] = [item for item in items if item.get_closest_marker("device")][number - 1 :: count]


@pytest.fixture
def accelerator():
    """The kind of this machine's accelerator."""
    found = torch.accelerator.current_accelerator(check_available=True)
    name = os.environ.get("TEST_ACCELERATOR") or (found and found.type)
    if name in (None, "mps"):
        pytest.skip("needs an accelerator")
    return name


def _run(lags, function, *args):
    torch.backends.cudnn.allow_tf32 = False  # the checks' tolerances are those of fp32
    with simdev.lagging() if lags else nullcontext():
        return function(*args)


@pytest.fixture(params=[*simdev.RULES, pytest.param("real", marks=pytest.mark.device)])
def on_device(request):
    """As `run_ranks`. Under NCCL's rules the device lags behind the host; under Ascend's it keeps up."""
    if request.param == "real":
        job = {"device": request.getfixturevalue("accelerator")}
    else:
        job = {"device": "sim", "rules": request.param}

    def run(size, function, *args, **options):
        return run_ranks(size, _run, request.param == "nccl", function, *args, **job, **options)

    return run
