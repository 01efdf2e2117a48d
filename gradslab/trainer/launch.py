"""`gradslab pretrain`, pretrain_gpt.py and pretrain_llama.py: start the ranks, or be one."""

import logging
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import FrameType

from gradslab.errors import GradslabError, UsageError
from gradslab.optional import require
from gradslab.trainer.cluster import rank_variables
from gradslab.trainer.config.flags import Flags, parse

_PATIENCE_S = 10
_DETERMINISTIC = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NCCL_ALGO": "Ring",
    "HCCL_DETERMINISTIC": "True",
    "CLOSE_MATMUL_K_SHIFT": "1",
}
"""What Megatron and MindSpeed ask of cuBLAS, NCCL and Ascend's stack."""


def main(argv: list[str]) -> int:
    started = time.time()
    from_cluster = rank_variables(os.environ)
    os.environ.update(from_cluster)
    is_rank = "RANK" in os.environ
    try:
        flags = parse(argv)
        if "RANK" in from_cluster:
            _check_no_launching(flags)
        if flags.local_rank is not None:
            os.environ.setdefault("LOCAL_RANK", str(flags.local_rank))
        if not is_rank and flags.nproc_per_node:
            os.environ.setdefault("OMP_NUM_THREADS", str(max(1, _cores() // flags.nproc_per_node)))
        if flags.dry_run:
            return _dry_run(flags)
    except UsageError:
        if _speaks():
            raise
        # Every rank has the same flags. Leaving first would make a launcher kill the one that explains.
        time.sleep(_PATIENCE_S if "TORCHELASTIC_RUN_ID" in os.environ or from_cluster else 0)
        return 2
    if not is_rank and (flags.nproc_per_node or flags.max_restarts):
        return _start_ranks(flags, argv)
    # torch is imported only now, so that a wrong flag is reported at once.
    from gradslab.trainer.pretrain import run_rank
    from gradslab.trainer.resume import command_digest

    with _deterministic() if flags.deterministic_mode else nullcontext():
        return run_rank(flags, command_digest(argv), started, joined="RANK" in from_cluster)


def _check_no_launching(flags: Flags) -> None:
    if flags.max_restarts or flags.nproc_per_node not in (None, int(os.environ["LOCAL_WORLD_SIZE"])):
        raise UsageError(
            "Under mpirun or srun each process is one rank, so --nproc-per-node and --max-restarts cannot"
            " work. Remove them and start a process for each device, or start torchrun once on each host."
        )


@contextmanager
def _deterministic() -> Iterator[None]:
    import torch

    for name, value in _DETERMINISTIC.items():
        os.environ.setdefault(name, value)
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def _speaks() -> bool:
    """Whether this process is alone, or the first rank of its host."""
    return "RANK" not in os.environ or os.environ.get("LOCAL_RANK", "0") == "0"


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _dry_run(flags: Flags) -> int:
    if _speaks():
        from gradslab.trainer.pretrain import dry_run

        dry_run(flags)
    return 0


def _start_ranks(flags: Flags, argv: list[str]) -> int:
    """Runs torchrun in this process, without its traceback: a rank that fails has already said why."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    logging.disable(logging.ERROR)
    forwarded = [signal.SIGINT, *([signal.SIGTERM] if flags.exit_signal_handler else [])]
    _forward_to_ranks(forwarded)
    # Windows has only the last of these.
    known = [getattr(signal, name) for name in ("SIGHUP", "SIGQUIT", "SIGTERM") if hasattr(signal, name)]
    fatal = [number.name for number in known if number not in forwarded]
    arguments = [
        f"--nproc-per-node={flags.nproc_per_node or 1}",
        f"--max-restarts={flags.max_restarts}",
        f"--signals-to-handle={','.join(fatal)}",
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *("--module", "--", "gradslab", "pretrain", *argv),
    ]
    try:
        torchrun.run(torchrun.parse_args(arguments))
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as failure:
        statuses = {rank: found.exitcode for rank, found in failure.failures.items()}
        if max(statuses.values()) > 0:
            return max(statuses.values())
        rank, first = failure.get_first_failure()
        raise GradslabError(
            f"Rank {rank} was killed by {first.signal_name()}. If memory ran out, --dry-run shows the need."
        ) from None
    return 0


def _forward_to_ranks(signals: list[signal.Signals]) -> None:
    """torchrun would kill the ranks 30 s after such a signal, even in the middle of a save."""
    from torch.distributed.elastic.multiprocessing.api import SignalException

    psutil = require("psutil", "Starting ranks")
    received: set[int] = set()

    def forward(number: int, frame: FrameType | None) -> None:
        ranks = psutil.Process().children()
        if not ranks or number in received & {signal.SIGINT}:
            raise SignalException("interrupted", signal.Signals(number))
        received.add(number)
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.send_signal(number)

    for number in signals:
        signal.signal(number, forward)
