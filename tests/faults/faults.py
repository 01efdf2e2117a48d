"""Faults that a rank inflicts on itself, and the check that the survivors name it."""

import os
import re
import signal
import socket
import time


def strike(fault):
    print(f"struck at {time.time()}", flush=True)
    if fault == "kill-with-child" and os.fork() == 0:
        time.sleep(4)  # Like a data loader's worker, it keeps the dead rank's sockets open.
        os._exit(0)
    if fault == "exit":
        os._exit(0)
    if fault != "hang":
        signals = {"stop": signal.SIGSTOP, "terminate": signal.SIGTERM}
        os.kill(os.getpid(), signals.get(fault, signal.SIGKILL))
    time.sleep(600)


def struck_at(job, victim):
    found = re.search(r"struck at (\S+)", job.stdout(victim))
    assert found, f"the fault did not fire\n{job.output()}"
    return float(found[1])


def assert_named(job, victim, *words, within_s):
    """Every survivor exits non-zero in time, having blamed the victim and nobody else."""
    survivors = [rank for rank in range(len(job.processes)) if rank != victim]
    codes = job.wait(within_s + 60, ranks=survivors)
    delay = time.time() - struck_at(job, victim)
    assert all(code > 0 for code in codes), f"{codes}\n{job.output()}"
    name = f"rank {victim} (host {socket.gethostname()}, pid {job.processes[victim].pid})"
    for rank in survivors:
        said = [line for line in job.stderr(rank).splitlines() if line.startswith("gradslab, on rank")]
        assert len(said) == 1 and all(word in said[0] for word in (name, *words)), job.output()
    assert delay < within_s, f"took {delay:.1f} s\n{job.output()}"
