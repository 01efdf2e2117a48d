"""A signal at any line of a step, and then a save, which must hold a state that one plain process had."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

import gradslab
from gradslab import ReplicaError
from gradslab.health import interrupts as rules
from gradslab.health import stalls
from tests.core.support import TINY_BUCKETS, Stack, rank, ranks
from tests.ranks import device, run_ranks


class Preempted(Exception):
    pass


def preempt(number, frame):
    raise Preempted


def loss_of(model, step, of_rank):
    data = torch.randn(4, 8, generator=torch.Generator().manual_seed(10 * step + of_rank))
    return model(data.to(device())).square().mean()


class Run:
    def __init__(self, folder, sharded=True, **options):
        self.folder, self.steps, self.sharded = folder, 0, sharded
        self.group = options.get("process_group")
        self.model = gradslab.LocalDDP(Stack(), bucket_cap_mb=TINY_BUCKETS, **options)
        self.optimizer = (
            gradslab.DistributedOptimizer(self.model, torch.optim.AdamW, lr=0.01)
            if sharded
            else torch.optim.AdamW(self.model.parameters(), lr=0.01)
        )

    def step(self):
        loss_of(self.model, self.steps, rank()).backward()
        if self.sharded:
            self.optimizer.clip_grad_norm_(0.05)
        else:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.05)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1

    def train(self, number, at_line):
        """Until something raises. The signal comes at that line of the training, unless that is None."""
        lines = iter(range(sys.maxsize))

        def trace(frame, event, argument):
            if next(lines) == at_line:
                sys.settrace(None)
                threading.Thread(target=os.kill, args=(os.getpid(), number)).start()
            return trace

        sys.settrace(trace)
        try:
            while True:
                self.step()
        finally:
            sys.settrace(None)

    def save(self):
        gradslab.save_checkpoint(
            self.folder, self.model, self.optimizer, iteration=self.steps, process_group=self.group
        )

    def assert_saved_what_a_plain_process_had(self):
        plain, loaded = Stack(), Stack(seed=1)
        optimizers = [torch.optim.AdamW(each.parameters(), lr=0.01) for each in (plain, loaded)]
        for step in range(self.steps):
            (sum(loss_of(plain, step, r) for r in range(ranks())) / ranks()).backward()
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.05)
            optimizers[0].step()
            optimizers[0].zero_grad()
        gradslab.load_checkpoint(self.folder, loaded, optimizers[1], iteration=self.steps)
        torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)
        states = [optimizer.state_dict()["state"] for optimizer in optimizers]
        torch.testing.assert_close(*states, atol=1e-4, rtol=1e-4, check_device=False)


def check_interrupt_then_save(folder):
    rules._ECHO_S, rules._SPREAD_S, rules._PATIENCE_S = 0, 60, 60
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, preempt)
    lines = random.Random(rank())
    collectives = ("shm", "ring", "backend") if device() == "cpu" else ("backend",)
    for attempt in range(3 if device() == "cpu" else 2):
        run = Run(folder / str(attempt), attempt != 1, collective=collectives[attempt % len(collectives)])
        run.step()
        number, error = [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, Preempted)][attempt % 2]
        with pytest.raises(error):
            run.train(number, lines.randrange(5000))
        run.save()
        run.assert_saved_what_a_plain_process_had()

    run = Run(folder / "from the handler")
    signal.signal(signal.SIGUSR1, lambda *_: (run.save(), sys.exit(7)))
    run.step()
    with pytest.raises(SystemExit, match="7"):
        run.train(signal.SIGUSR1, lines.randrange(8000))
    run.assert_saved_what_a_plain_process_had()

    rules._PATIENCE_S = 0
    for collective in collectives if ranks() > 1 else ():
        run = Run(folder / f"evaluating over {collective}", collective=collective)
        run.step()
        run.step()
        with pytest.raises(KeyboardInterrupt):
            if rank() == 0:  # evaluates alone, while the others wait in their next backward
                signal.raise_signal(signal.SIGINT)
                time.sleep(100)
            run.step()
        run.save()
        run.assert_saved_what_a_plain_process_had()

    rules._SPREAD_S, rules._PATIENCE_S = 0.01, 60
    run = Run(folder / "one rank")
    with pytest.raises(KeyboardInterrupt):
        run.train(signal.SIGINT, 3000 if rank() == ranks() - 1 else None)
    run.save()
    run.assert_saved_what_a_plain_process_had()


@pytest.mark.parametrize(("size", "kind"), [(1, "cpu"), (3, "cpu"), (2, "sim")])
def test_a_save_after_an_interrupt_holds_one_whole_step(tmp_path, size, kind):
    run_ranks(size, check_interrupt_then_save, tmp_path, device=kind)


def check_signals_stay_usable():
    rules._ECHO_S, rules._PATIENCE_S = 60, 60
    signal.signal(signal.SIGINT, signal.default_int_handler)
    calls = []
    signal.signal(signal.SIGUSR1, lambda number, frame: calls.append(number))
    run = Run(None)
    run.step()
    signal.raise_signal(signal.SIGUSR1)
    assert calls == [signal.SIGUSR1], "a handler that raises nothing runs at once"

    signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGINT)  # the launcher's copy of the same Ctrl-C
    rules._ECHO_S = 0
    with pytest.raises(KeyboardInterrupt):
        run.step()
    assert run.steps == 1
    run.step()

    dist.barrier()
    signal.raise_signal(signal.SIGINT)
    rules._PATIENCE_S = 0.1
    with pytest.raises(KeyboardInterrupt):  # no further step comes
        time.sleep(100)
    run.step()

    rules._PATIENCE_S = 60
    if rank() == 0:
        signal.raise_signal(signal.SIGINT)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            run.step()  # for which the other rank never comes


def check_ordinary_programs(folder):
    rules._ECHO_S, rules._SPREAD_S, rules._PATIENCE_S = 0, 60, 60
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, preempt)
    run = Run(folder)
    for number, error in ((signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, Preempted)):
        with pytest.raises(error):
            for index, _ in enumerate(DataLoader(range(99), num_workers=1, multiprocessing_context="fork")):
                run.step()
                if index == 0:  # as torchrun does it: to the workers too, and not from their parent
                    (worker,) = multiprocessing.active_children()
                    subprocess.run(
                        ["sh", "-c", f"kill -{int(number)} {os.getpid()} {worker.pid}"], check=True
                    )
                    worker.join(0.2)
                    assert worker.is_alive() == (number == signal.SIGINT)
        run.save()
        run.assert_saved_what_a_plain_process_had()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    run.step()
    with pytest.raises(SystemExit):  # its handler may have closed the loop's files
        signal.raise_signal(signal.SIGTERM)

    def only_once(number, frame):
        signal.signal(number, signal.SIG_DFL)
        raise Preempted

    signal.signal(signal.SIGTERM, only_once)
    run.step()
    signal.raise_signal(signal.SIGTERM)
    rules._PATIENCE_S = 0
    with pytest.raises(Preempted):
        time.sleep(100)

    run.step()
    run.model.module.register_forward_pre_hook(
        lambda *_: (signal.raise_signal(signal.SIGINT), time.sleep(100))
    )
    with pytest.raises(KeyboardInterrupt), torch.no_grad():  # an evaluation hardly ever leaves forward
        loss_of(run.model, 0, 0)


def test_interrupts_beside_workers_in_evaluations_and_from_handlers_that_clean_up(tmp_path):
    run_ranks(2, check_ordinary_programs, tmp_path, deadline=60)


def check_half_an_update(folder):
    rules._ECHO_S, stalls._TICK_S = 0, 0.05
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt_twice(optimizer, args, kwargs):
        if isinstance(optimizer, torch.optim.AdamW) and rank() == 1:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    for collective in ("shm", "ring", "backend", "hierarchical"):
        run = Run(folder / collective, collective=collective, process_group=dist.new_group())
        run.step()
        run.save()
        errors = KeyboardInterrupt if rank() == 1 else (KeyboardInterrupt, ReplicaError)
        with register_optimizer_step_post_hook(interrupt_twice), pytest.raises(errors):
            run.step()
        with pytest.raises(gradslab.GradslabError, match=r"halfway|rank 0: step\(\).*rank 1: save_check"):
            run.save()
        assert [path.name for path in run.folder.glob("iter_*")] == ["iter_0000001"]


def test_a_second_interrupt_inside_the_update_is_never_saved(tmp_path):
    run_ranks(2, check_half_an_update, tmp_path, deadline=60)


def test_handlers_run_at_once_and_an_interrupt_always_gets_through():
    run_ranks(2, check_signals_stay_usable)
