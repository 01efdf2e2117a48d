"""GradslabStrategy under Lightning's Trainer and Fabric, against their stock DDP."""

import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.util import find_spec

import pytest

from tests import ranks

pytestmark = pytest.mark.skipif(find_spec("lightning") is None, reason="Lightning is not installed")

CHECKS = "tests.integrations.lightning_checks"


def find(name):
    module, function = name.split(".")
    return getattr(import_module(f"{CHECKS}.{module}"), function)


def in_ranks(size, name, *arguments, **keywords):
    """With no size, the check starts ranks itself."""
    check = find(name)
    gc.freeze()
    ranks._context = multiprocessing.get_context("fork")
    return ranks.run_ranks(size, check, *arguments, **keywords) if size else check(*arguments)


@pytest.fixture(scope="module")
def run():
    """Importing Lightning takes seconds, so one process does it and the ranks fork from that."""
    with ProcessPoolExecutor(1, ranks._context) as server:
        yield lambda *arguments, **keywords: server.submit(in_ranks, *arguments, **keywords).result()


def test_sharded_fits_resume_with_the_weights_of_stock_ddp(run, tmp_path):
    run(2, "trainer.check_resume", tmp_path)
    for size in (1, 3):
        run(size, "trainer.check_resume_at_another_size", tmp_path)


def test_checkpoint_files_leave_no_copy_behind(run, tmp_path):
    run(2, "trainer.check_files", tmp_path)


def test_clipping_hooks_and_precision_see_the_true_gradients(run):
    run(2, "trainer.check_gradients")


def test_manual_optimization_and_closures(run):
    run(2, "trainer.check_optimizers")


def test_callbacks_that_average_weights_or_unfreeze_layers(run, tmp_path):
    run(2, "trainer.check_callbacks", tmp_path)


def test_the_tuner_and_the_other_loops(run, tmp_path):
    run(2, "trainer.check_other_loops", tmp_path)


def test_later_stages_train_their_new_parameters(run):
    run(2, "trainer.check_stages")


def test_the_stock_options_the_names_and_the_older_package(run):
    run(2, "trainer.check_options")


def test_a_compiled_module(run):
    run(2, "trainer.check_compiled")


def test_an_exception_with_sharded_weights(run, tmp_path):
    run(2, "trainer.check_exceptions", tmp_path)


def test_fabric(run, tmp_path):
    run(2, "fabric.check_all", tmp_path)


def test_ranks_that_lightning_starts(run):
    run(1, "processes.check_fork", start_group=False)


def test_a_dead_and_a_frozen_rank_are_named(run):
    run(None, "processes.check_faults")


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning_fabric"])
def test_with_only_an_older_package_installed(run, package):
    run(1, "processes.check_only", package)
