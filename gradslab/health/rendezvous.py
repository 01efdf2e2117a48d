"""A clean corner of a store that earlier starts of the job have used.

torchrun's store outlives a restart, with the addresses of ranks that are gone. Its restart count cannot
tell the starts apart: a change of membership does not raise it, and a host that joins later has its own.
"""

import secrets
import time
from datetime import timedelta

import torch.distributed as dist


def fresh_store(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """The same, never used, prefix of `store` on every rank. Raises RuntimeError if a rank does not come."""
    lobby, token = dist.PrefixStore("gradslab-lobby", store), secrets.token_hex(8)
    if rank == 0:
        _admit(lobby, token, size, timeout)
    else:
        # The answer comes under a key that this process made up, so it cannot be an old one.
        lobby.set(f"knock/{rank}", token)
        lobby.add(f"knocked/{rank}", 1)
        lobby.wait([f"answer/{token}"], timeout)
        token = lobby.get(f"answer/{token}").decode()
        lobby.add(f"{token}/{rank}", 1)
    return dist.PrefixStore(token, store)


def _admit(lobby: dist.Store, token: str, size: int, timeout: timedelta) -> None:
    """Answers each rank's latest knock, which may be a dead rank's, until the rank confirms.

    It polls counters, because torch_npu_run's store has no `check`.
    """
    deadline, absent = time.monotonic() + timeout.total_seconds(), list(range(1, size))
    while absent := [rank for rank in absent if not lobby.add(f"{token}/{rank}", 0)]:
        if time.monotonic() > deadline:
            names = ", ".join(f"rank {rank}" for rank in absent[:8]) + (" and more" * (len(absent) > 8))
            raise RuntimeError(f"timed out after {timeout.total_seconds():g} s waiting for {names}")
        for rank in absent:
            if lobby.add(f"knocked/{rank}", 0):
                lobby.set(f"answer/{lobby.get(f'knock/{rank}').decode()}", token)
        time.sleep(0.01)
