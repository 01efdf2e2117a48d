"""Reading another thread's stack is safe, whatever the garbage collector does meanwhile."""

import gc
import threading

import pytest

from gradslab.ddp.step import backward_is_running
from gradslab.health.frames import frame_of, module_of, outwards
from tests.ranks import run_ranks


class DeepThread(threading.Thread):
    """Waits so far down that the interpreter frees a block of its stack when it returns."""

    def __init__(self):
        super().__init__()
        self.down, self.go, self.up, self.end = (threading.Event() for _ in range(4))
        self.start()
        self.down.wait()

    def descend(self, depth):
        if depth:
            self.descend(depth - 1)
        else:
            self.down.set()
            self.go.wait()

    def run(self):
        self.descend(500)
        self.up.set()
        self.end.wait()


def read_modules(thread):
    assert [module_of(frame) for frame in outwards(frame_of(thread))][-1] == "threading"


def look_for_backward(thread):
    assert not backward_is_running()


def return_in_a_collection(read, number):
    """As when a finalizer frees a tensor or joins a thread, and so lets other threads run."""
    thread, collections = DeepThread(), []

    def let_it_return(phase, info):
        collections.append(phase)
        if len(collections) == number:
            thread.go.set()
            thread.up.wait()

    gc.callbacks.append(let_it_return)
    read(thread.ident)
    gc.callbacks.remove(let_it_return)
    assert thread.up.is_set() and gc.isenabled()
    thread.end.set()
    thread.join()


def check_reads(read):
    gc.freeze()
    gc.set_threshold(1)
    for number in range(1, 60):
        return_in_a_collection(read, number)


@pytest.mark.parametrize("read", [read_modules, look_for_backward])
def test_a_stack_can_be_read_while_its_thread_returns(read):
    run_ranks(1, check_reads, read, start_group=False, deadline=30)


def read_without_a_collector():
    gc.disable()
    assert module_of(list(outwards(frame_of(threading.get_ident())))[-1])
    return gc.isenabled()


def test_a_collector_that_the_program_switched_off_stays_off():
    assert run_ranks(1, read_without_a_collector, start_group=False) == [False]
