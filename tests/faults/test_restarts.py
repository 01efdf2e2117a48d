"""Starting again on a store that outlived the ranks, as torchrun's does."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import gradslab
from gradslab.health import fresh_store
from tests.ranks import run_ranks


def join_and_sum(restart_counts, late):
    rank = int(os.environ["RANK"])
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(restart_counts[rank])
    time.sleep(0.2 * (rank == late))
    world = gradslab.init(timeout=15)
    total = world.all_sum(torch.ones(1)).item()
    world.close()
    return total


def test_hosts_leave_and_join_with_their_own_restart_counts():
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True)
    environment = {"MASTER_PORT": str(agent.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    for counts, late in (((0, 0), 1), ((0, 0, 0), 0), ((1, 0), 1)):
        totals = run_ranks(
            len(counts), join_and_sum, counts, late, start_group=False, env=environment, deadline=30
        )
        assert totals == [len(counts)] * len(counts)


def test_a_rank_that_never_comes_is_named():
    store = dist.HashStore()
    store.set("gradslab-lobby/knock/1", "of an earlier start")
    with pytest.raises(RuntimeError, match="waiting for rank 1, rank 2"):
        fresh_store(store, 0, 3, timedelta(seconds=0.05))
