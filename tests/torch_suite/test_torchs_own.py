"""PyTorch's own DDP tests, on two CPU ranks, with gradslab.DDP in the place of its class.

GRADSLAB_TORCH_SUITE=all also runs the listed ones, and shows that the lists are right.
"""

import multiprocessing
import multiprocessing.connection
import os
import re
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import gradslab
from tests.ranks import run_ranks
from tests.torch_suite import rewriting

NEED_A_GPU = (
    "SyncBatchNorm|sync_bn|non_default_stream|apply_optim_in_backward|ddp_device$|has_finalized|ddp_inference"
    "|logging_data_gpu|mixed_precision_(no_)?grad|execution_trace"
)
"""These fail here with torch's own class too, or torch has switched them off."""
PRIVATE = {
    "torch's logger": "with_logger|comm_hook_logging|logging_data_cpu|error_logged|different_graph_across"
    "|skip_all_reduce_unused",
    "its reducer's map of used parameters, or its verdict on the graph": "control_flow|actually_static",
    "the names of its collectives in a profile": "profiling_(autograd|torch)",
    "its private mixed precision, which is refused": "mixed_precision_ignored",
    "the wording of two errors, which are raised": "device_mesh_initialization",
}
NEEDS_NO_ERROR = {
    "a model with nothing to train": "Parallel_requires_grad",
    "unused parameters": "nested_unused_params_err|rebuild_buckets_exception",
    "a static graph that changes, or is declared late": "invalid_static_graph|static_graph_api",
}
EXPLAINED = "|".join([*PRIVATE.values(), *NEEDS_NO_ERROR.values()])


def _one_rank(module, wrapper, name, rank, folder):
    log = os.open(folder / f"output{rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    os.environ.update(TEMP_DIR=str(folder), TMPDIR=str(folder), INIT_METHOD=f"file://{folder}/again")
    tempfile.tempdir = str(folder)
    try:
        setattr(module, rewriting.NAME, wrapper)
        torch.manual_seed(1234)
        case = type("Case", (module.TestDistBackend, module.DistributedTest._DistTestBase), {})(name)
        case.rank, case.file_name = rank, f"{folder}/store"
        dist.init_process_group("gloo", case.init_method, timedelta(seconds=60), rewriting.RANKS, rank)
        getattr(case, name)()
        if dist.is_initialized():
            case._barrier()
    except BaseException:
        (folder / f"error{rank}").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def _failure(module, wrapper, name):
    with tempfile.TemporaryDirectory() as path:
        folder, fork = Path(path), multiprocessing.get_context("fork")
        (folder / "barrier").mkdir(), (folder / "test_dir").mkdir()
        ranks = [fork.Process(target=_one_rank, args=(module, wrapper, name, r, folder)) for r in range(2)]
        for process in ranks:
            process.start()
        while (alive := [p.sentinel for p in ranks if p.is_alive()]) and not any(p.exitcode for p in ranks):
            if not multiprocessing.connection.wait(alive, timeout=120):
                break
        codes = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill(), process.join()
        errors = "".join(each.read_text() for each in folder.glob("error*"))
        return None if codes == [0, 0] else errors or f"exit codes {codes}"


def run_suite(everything):
    module, names = rewriting.load()
    torch.optim.SGD([torch.zeros(1)]).step()  # lazy imports, once and not in each fork
    wrapper, stock = gradslab.DDP, torch.nn.parallel.DistributedDataParallel
    counted = [name for name in names if not re.search(NEED_A_GPU, name)]
    expected = [name for name in counted if not re.search(EXPLAINED, name)]
    problems = {name: why for name in expected if (why := _failure(module, wrapper, name))}
    for name in names if everything else ():
        if bool(_failure(module, stock, name)) == (name in counted):
            problems[name] = "NEED_A_GPU is wrong about it"
        elif name in counted and name not in expected and not _failure(module, wrapper, name):
            problems[name] = "passes, and is listed"
    return len(expected), len(counted), problems


@pytest.mark.timeout(900)
@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the lists are those of torch 2.13")
def test_torchs_own_tests(tmp_path):
    everything = os.environ.get("GRADSLAB_TORCH_SUITE") == "all"
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    ((passed, counted, problems),) = run_ranks(
        1, run_suite, everything, start_group=False, env=env, deadline=880
    )
    assert not problems, "\n".join(f"{name}: {why}" for name, why in problems.items())
    assert (passed, counted) == (58, 78)
