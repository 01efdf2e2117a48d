"""Real processes for tests. Ranks fork from one server that has already imported torch."""

import faulthandler
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests import simdev
from tests.simdev import launches

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "pytest",
        "hypothesis",
        "gradslab.trainer.pretrain",
        "gradslab.optim.distributed",
        "tests.simdev",
        "tests.kernels",
        "tests.freeze",
    ]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def device():
    """The kind of device that this rank's job was given."""
    return os.environ.get("TEST_DEVICE", "cpu")


def _rank_main(folder, rank, size, environment, start_group, function, args, kwargs):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    for stream, name in ((sys.stdout, "out"), (sys.stderr, "err")):
        os.dup2(os.open(folder / f"{rank}.{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream.fileno())
        stream.reconfigure(line_buffering=True)
    faulthandler.enable()
    torch.set_num_threads(1)
    if device() == "sim":
        simdev.install()
    if device() != "cpu" and size > (count := torch.accelerator.device_count()):
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ.update(LOCAL_RANK=str(rank % count), NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo")
    if start_group:
        store = dist.FileStore(str(folder / "store"), size)
        if device() != "cpu":
            torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
        backend = os.environ.get("TEST_BACKEND") or dist.Backend.default_device_backend_map[device()]
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=90)
        )
    status = 0
    try:
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*args, **kwargs)))
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
        status = 1
    if status == 0 and start_group:
        # A rank that leaves early would look dead to peers that are still reading its last message.
        store.set(f"done/{rank}", "")
        store.wait([f"done/{peer}" for peer in range(size)])
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


class Job:
    """`size` ranks running `function(*args, **kwargs)`, with torchrun's environment. A context manager.

    For `device="sim"`, `rules` and `check_launches`, see `tests.simdev`.
    """

    def __init__(
        self,
        size,
        function,
        *args,
        start_group=True,
        env=None,
        device="cpu",
        rules="nccl",
        check_launches=True,
        **kwargs,
    ):
        self._temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self._temporary.name)
        environment = {
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "TEST_DEVICE": device,
            **(simdev.environment(rules) if device == "sim" else {}),
            **({launches.FOLDER_VARIABLE: str(self.folder)} if check_launches else {}),
            **(env or {}),
        }
        self.processes = [
            _context.Process(
                target=_rank_main,
                args=(self.folder, rank, size, environment, start_group, function, args, kwargs),
            )
            for rank in range(size)
        ]
        for process in self.processes:
            process.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes:
            process.kill()
            process.join()
        with self._temporary:
            launches.check(self.folder)

    def _read(self, name):
        path = self.folder / name
        return path.read_text(errors="replace") if path.exists() else ""

    def stdout(self, rank):
        return self._read(f"{rank}.out")

    def stderr(self, rank):
        return self._read(f"{rank}.err")

    def output(self):
        ranks = range(len(self.processes))
        return "\n".join(f"--- rank {rank}\n{self.stdout(rank)}{self.stderr(rank)}" for rank in ranks)

    def wait(self, deadline=120, ranks=None, stop_at_failure=False):
        """The exit codes of `ranks` (default: all). Fails the test at the deadline."""
        watched = [self.processes[rank] for rank in ranks or range(len(self.processes))]
        end = time.monotonic() + deadline
        while True:
            codes = [process.exitcode for process in watched]
            if None not in codes or (stop_at_failure and any(codes)):
                return codes
            assert time.monotonic() < end, f"still running after {deadline} s\n{self.output()}"
            time.sleep(0.01)

    def result(self, rank):
        return pickle.loads((self.folder / f"{rank}.result").read_bytes())


def run_ranks(size, function, *args, deadline=120, **kwargs):
    """Each rank's return value. Fails the test, with every rank's output, if any rank fails."""
    with Job(size, function, *args, **kwargs) as job:
        codes = job.wait(deadline, stop_at_failure=True)
        assert codes == [0] * size, f"exit codes {codes}\n{job.output()}"
        return [job.result(rank) for rank in range(size)]
