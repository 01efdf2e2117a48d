"""Faults in the middle of training, on every collective and across a cut link."""

import ctypes
import os
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

import gradslab
from tests.faults.faults import assert_named, strike
from tests.faults.training import build, train
from tests.ranks import Job

SETUPS = {
    "torch": {"wrapper": "torch"},
    **{
        name: {"wrapper": "local", "optimizer": "sharded", "collective": name}
        for name in ("backend", "ring", "shm", "hierarchical")
    },
}


def train_step(model, optimizer, step):
    """For torch DDP's raw errors a script's exit handler asks the monitor. These ranks run none."""
    try:
        train(model, optimizer, step, step + 1)
    except RuntimeError as error:
        if not isinstance(error, gradslab.CommunicationError):
            gradslab.monitor_for(None).explain(error)
        raise


def train_until_fault(setup, fault, victim, timeout, exit_on_failure=True):
    world = gradslab.init(timeout=timeout, exit_on_failure=exit_on_failure)
    model, optimizer = build(**SETUPS[setup])
    for step in range(5):
        world.mark(step, "backward")
        if step == 3 and world.rank == victim:  # By then some buckets have left, and others have not.
            gradslab.unwrap_model(model).hidden.bias.register_hook(lambda gradient: strike(fault))
        train_step(model, optimizer, step)


@pytest.mark.parametrize(("setup", "victim"), [(name, rank % 2) for rank, name in enumerate(SETUPS, 1)])
def test_a_death_is_named_on_every_collective(setup, victim):
    with Job(3, train_until_fault, setup, "kill", victim, 60, start_group=False) as job:
        assert_named(job, victim, "died; last seen at step 3, phase backward", within_s=2)


@pytest.mark.parametrize("fault", ["stop", "hang"])
def test_a_freeze_is_named_on_every_collective(fault):
    """The jobs run side by side, since they mostly wait."""
    victims = {name: (index + (fault == "hang")) % 2 for index, name in enumerate(SETUPS)}
    jobs = {
        name: Job(3, train_until_fault, name, fault, victims[name], 5, start_group=False) for name in SETUPS
    }
    try:
        for name, job in jobs.items():
            assert_named(job, victims[name], "is frozen", "at step 3, phase backward", within_s=15)
    finally:
        for job in jobs.values():
            job.__exit__()


def catch_the_error(setup):
    with pytest.raises(gradslab.CommunicationError) as failure:
        train_until_fault(setup, "kill", 1, 60, exit_on_failure=False)
    return str(failure.value)


@pytest.mark.parametrize("setup", ["backend", "shm"])
def test_without_exit_on_failure_the_error_names_the_rank(setup):
    with Job(3, catch_the_error, setup, start_group=False) as job:
        assert job.wait(30) == [0, -9, 0], job.output()
        for rank in (0, 2):
            assert "rank 1 (host" in job.result(rank) and "died" in job.result(rank), job.output()


def train_for_ever(setup, enter=None):
    if enter is not None:
        namespace = os.open(f"/var/run/netns/{enter[int(os.environ['RANK']) // 2]}", os.O_RDONLY)
        assert ctypes.CDLL(None).setns(namespace, 0) == 0
        os.environ.update(LOCAL_RANK=str(int(os.environ["RANK"]) % 2), LOCAL_WORLD_SIZE="2")
    world = gradslab.init(timeout=4, exit_on_failure=True)
    model, optimizer = build(**SETUPS[setup])
    for step in range(10**9):
        world.mark(step, "forward")
        train_step(model, optimizer, step)
        if step == 2:
            print("training", dist.get_rank(), flush=True)


def wait_until_training(job):
    deadline = time.monotonic() + 60
    while not all("training" in job.stdout(rank) for rank in range(len(job.processes))):
        assert time.monotonic() < deadline and all(each.is_alive() for each in job.processes), job.output()
        time.sleep(0.02)


def test_killing_every_rank_leaves_nothing_behind():
    with Job(3, train_for_ever, "shm", start_group=False) as job:
        wait_until_training(job)
        ranks = [psutil.Process(process.pid) for process in job.processes]
        assert [rank.children() for rank in ranks] == [[], [], []]
        lines = "".join(Path(f"/proc/{rank.pid}/maps").read_text() for rank in ranks).splitlines()
        maps = [line.split(maxsplit=5) for line in lines]
        shared = {fields[-1].strip() for fields in maps if fields[1] == "rw-s"}
        sockets = {each.laddr for rank in ranks for each in rank.net_connections("unix") if each.laddr}
        for rank in ranks:
            rank.kill()
        assert job.wait(10) == [-9] * 3
    # Memory with no name goes when its last user does.
    assert len(shared) >= 2 and all(name.startswith(("/memfd:", "anon_inode:")) for name in shared)
    assert not any(os.path.exists(name) for name in sockets)


@pytest.fixture
def two_hosts():
    names = [f"gradslab-cut-{os.getpid()}-{side}" for side in "ab"]
    if (
        not shutil.which("ip")
        or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode
    ):
        pytest.skip("network namespaces cannot be made here")
    commands = [
        f"netns add {names[1]}",
        f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}",
    ]
    for number, name in enumerate(names, 1):
        commands += [f"-n {name} addr add 10.9.0.{number}/24 dev wire"]
        commands += [f"-n {name} link set {device} up" for device in ("lo", "wire")]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def test_a_cut_link_is_named_on_both_sides(two_hosts):
    environment = {"MASTER_ADDR": "10.9.0.1", "GLOO_SOCKET_IFNAME": "wire"}
    with Job(4, train_for_ever, "hierarchical", two_hosts, start_group=False, env=environment) as job:
        wait_until_training(job)
        subprocess.run(["ip", "-n", two_hosts[1], "link", "set", "wire", "down"], check=True)
        assert job.wait(4 + 10) == [1] * 4, job.output()
        for rank in range(4):
            other_side = (2, 3) if rank < 2 else (0, 1)
            assert any(f": rank {peer} (host" in job.stderr(rank) for peer in other_side), job.output()
            assert "frozen or unreachable" in job.stderr(rank) and "network link" in job.stderr(rank)
