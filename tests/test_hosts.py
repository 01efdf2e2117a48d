"""Two hosts made of network namespaces, with the real trainer under torchrun."""

import ctypes
import os
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from gradslab.bench.hosts import INTERFACE, HostsUnavailable, two_hosts
from gradslab.cli import main
from gradslab.comm.shm import memory
from tests.ranks import Job

FLAGS = shlex.split(
    "--num-layers 2 --hidden-size 128 --num-attention-heads 2 --seq-length 8 --micro-batch-size 1 "
    "--global-batch-size 4 --log-interval 1 --eval-iters 0 --hidden-dropout 0 --attention-dropout 0 --lr 1e-3"
)


@pytest.fixture
def hosts():
    with ExitStack() as stack:
        try:
            yield stack.enter_context(two_hosts(None))
        except HostsUnavailable as reason:
            pytest.skip(str(reason))


def losses_in(log):
    return [float(part.split()[0]) for part in log.split("lm loss: ")[1:]]


def train_on(hosts, flags):
    """Moves this rank into its host, and returns the files behind the memory that it shared."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    with open(f"/run/netns/{hosts[rank * 2 // size].namespace}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ.update(MASTER_ADDR=hosts[0].address, GLOO_SOCKET_IFNAME=INTERFACE)
    os.environ.update(LOCAL_RANK=str(rank % (size // 2)), LOCAL_WORLD_SIZE=str(size // 2))
    files, mapping = set(), memory.mmap.mmap
    memory.mmap.mmap = lambda fd, *args, **kwargs: (
        files.add(os.fstat(fd).st_ino) or mapping(fd, *args, **kwargs)
    )
    assert main(["pretrain", *flags]) == 0
    return files


def test_two_ranks_a_host_give_the_losses_of_one_process_and_no_more_bytes(hosts):
    flags = [*FLAGS, "--train-iters", "20", "--bucket-cap-mb", "0.5"]
    with Job(1, main, ["pretrain", *flags]) as job:
        assert job.wait() == [0], job.output()
        expected = losses_in(job.stdout(0))
    assert len(expected) == 20
    crossed = {}
    for size, collective in ((2, "ring"), (4, "hierarchical")):
        before = sum(host.bytes_sent() for host in hosts)
        with Job(size, train_on, hosts, flags, start_group=False) as job:
            assert job.wait(stop_at_failure=True) == [0] * size, job.output()
            assert collective in job.output()
            assert losses_in(job.stdout(size - 1)) == pytest.approx(expected, abs=1e-4)
            shared = [job.result(rank) for rank in range(size)]
        crossed[size] = sum(host.bytes_sent() for host in hosts) - before
    assert shared[0] & shared[1] and (shared[0] | shared[1]).isdisjoint(shared[2] | shared[3])
    # The first broadcast of the weights, once in 20 steps, is gloo's and reaches each rank separately.
    # So do the control messages, which are a hundredth of so small a model's traffic.
    assert crossed[4] < 1.07 * crossed[2], crossed


@contextmanager
def torchrun_on(hosts, folder, port, flags):
    script, agents = Path(__file__).parents[1] / "pretrain_gpt.py", []
    environment = os.environ | {"GLOO_SOCKET_IFNAME": INTERFACE, "OMP_NUM_THREADS": "1"}
    try:
        for number, host in enumerate(hosts):
            place = f"--nnodes 2 --node-rank {number} --master-addr {hosts[0].address} --master-port {port}"
            command = host.command(
                sys.executable, "-m", "torch.distributed.run", *place.split(), str(script), *flags
            )
            with (folder / f"{number}.log").open("w") as log:
                agents.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        yield agents
    finally:
        for agent in agents:
            agent.terminate()
            try:
                agent.wait(10)
            except subprocess.TimeoutExpired:
                agent.kill()


def wait_until(condition, logs, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "\n".join(log.read_text()[-3000:] for log in logs)
        time.sleep(0.05)


def test_a_cut_link_is_named_and_the_job_resumes(hosts, tmp_path):
    saves, logs = tmp_path / "saves", [tmp_path / f"{number}.log" for number in range(2)]
    flags = [
        *FLAGS,
        "--train-iters",
        "100000",
        "--save",
        str(saves),
        "--load",
        str(saves),
        "--save-interval",
        "20",
    ]
    tracker = saves / "latest_checkpointed_iteration.txt"
    with torchrun_on(hosts, tmp_path, 29500, [*flags, "--distributed-timeout-seconds", "6"]) as agents:
        wait_until(tracker.exists, logs)
        assert [agent.poll() for agent in agents] == [None, None]
        hosts[1].set_link(up=False)
        wait_until(lambda: all("exitcode" in log.read_text() for log in logs), logs, 40)
        for number, log in enumerate(logs):
            assert f"rank {1 - number}" in log.read_text().split("exitcode")[0][-3000:].lower(), (
                log.read_text()[-3000:]
            )
    saved = int(tracker.read_text())
    hosts[1].set_link(up=True)
    with torchrun_on(hosts, tmp_path, 29501, [*flags, "--exit-interval", str(saved + 5)]) as agents:
        wait_until(lambda: None not in [agent.poll() for agent in agents], logs)
        assert [agent.returncode for agent in agents] == [0, 0], logs[1].read_text()
    assert len(losses_in(logs[1].read_text())) == 5
    assert int(tracker.read_text()) == saved + 5
