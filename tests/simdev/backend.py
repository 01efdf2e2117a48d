"""A process group with NCCL's rules or HCCL's, over gloo.

A launch takes a copy of its inputs and returns. One thread for each group, which stands for the
communicator's stream, runs the launches in order. Results appear only in `wait`.
"""

import json
import os
import queue
import threading
import weakref
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp, distributed_c10d

from tests.simdev import launches
from tests.simdev.launches import Violation
from tests.simdev.native import host, library

NAMES = {"nccl": "nccl", "ascend": "hccl"}
_REFUSED_TYPES = {"nccl": (torch.int16,), "hccl": (torch.float64,)}
_REDUCTIONS = {
    "nccl": (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.AVG),
    "hccl": (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX),
}
_FOR_EVER = timedelta(days=1)
_CLOSING_TAG = 1

_groups = weakref.WeakSet()


def register(rules):
    """Under the real back end's name, so that the library takes the paths that it would take there."""
    name = NAMES[rules]
    if name == "nccl":
        dist.Backend.NCCL = dist.Backend.UNDEFINED  # or torch would not look among the plug-ins
        torch.cuda.nccl.version = lambda: (0, 0, 0)  # torch logs it with every error
    dist.Backend.register_backend(name, lambda given, _: Group(name, given), True, devices=["sim"])
    dist.Backend.default_device_backend_map["sim"] = name
    dist.Backend.backend_capability[name] = ["sim"]
    # torch batches transfers only for groups written in C++.
    unbatched = dist.batch_isend_irecv
    dist.batch_isend_irecv = distributed_c10d.batch_isend_irecv = lambda operations: (
        operations[0].group.batch(operations)
        if operations and isinstance(operations[0].group, Group)
        else unbatched(operations)
    )


def unjoined(capture):
    """Whether a collective that was launched in that capture has not been waited for."""
    return any(work.capture == capture for group in _groups for work in group.in_flight)


def _bytes(tensor):
    return host(tensor).as_strided([tensor.numel()], [1]).view(torch.uint8)


def _overlap(one, other):
    return one.data_ptr() < other.data_ptr() + other.nbytes and other.data_ptr() < one.data_ptr() + one.nbytes


def _run_in_order(jobs):
    while job := jobs.get():
        job()
        del job


class _Work(dist.Work):
    """`run(*copies of the inputs)` returns the outputs' values."""

    def __init__(self, group, inputs, outputs, run):
        super().__init__()
        self.outputs, self.capture = outputs, library().sim_capture()
        self._group, self._run = group, run
        self._inputs = [_bytes(tensor).clone().view(tensor.dtype) for tensor in inputs]
        self._watched = [(tensor, _bytes(tensor).clone()) for tensor in (*inputs, *outputs)]
        self._values, self._error, self._ended = [], None, threading.Event()

    def run(self):
        try:
            self._values = self._run(*self._inputs)
        except Exception as error:
            self.fail(error)
        self._ended.set()

    def fail(self, error):
        self._error = self._error or error
        self._ended.set()

    def deliver(self):
        while not self._ended.is_set():
            if library().sim_is_stuck():
                return  # The host runs ahead, as it always does with NCCL, until it reads something.
            if not self._ended.wait(0.2):
                self._group.stall_if_a_peer_is_stuck()
        if self._error:
            raise self._error
        watched, self._watched = self._watched, []
        if not all(torch.equal(_bytes(tensor), then) for tensor, then in watched):
            raise Violation("a tensor was written while it was in flight")
        for tensor, value in zip(self.outputs, self._values, strict=True):
            _bytes(tensor).copy_(value.view(torch.uint8))

    def wait(self, timeout=None):
        if library().sim_capture() not in (0, self.capture):
            raise RuntimeError("a wait on a collective from outside the capture is not permitted")
        self._group.deliver_through(self)
        return True

    def is_completed(self):
        return self._ended.is_set() and self.wait()

    def result(self):
        return self.outputs

    def get_future(self):
        """Complete, like NCCL's, so that callbacks run in the caller's thread."""
        self.wait()
        future = torch.futures.Future()
        future.set_result(self.outputs)
        return future


class Group(dist.ProcessGroup):
    def __init__(self, backend, given):
        super().__init__(given.group_rank, given.group_size)
        self.options = SimpleNamespace(_timeout=given.timeout)
        self.in_flight = []
        self._backend, self._store, self._name = backend, given.store, given.group_id
        self._members = list(given.global_ranks_in_group) or list(range(self.size()))
        self._launched, self._delivering = 0, threading.RLock()
        self._closed = self._stalled = False
        index = int(os.environ.get("LOCAL_RANK", 0)) % torch.sim.device_count()
        self._device = torch.device("sim", index)
        self._gloo = dist.ProcessGroupGloo(
            dist.PrefixStore("gloo", self._store), self.rank(), self.size(), given.timeout
        )
        self._places = self._exchange_places()
        self._jobs = queue.SimpleQueue()
        threading.Thread(target=_run_in_order, args=(self._jobs,), name="simdev-stream", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)
        _groups.add(self)

    def _exchange_places(self):
        """Each rank's host and device."""
        node = self._members[self.rank()] // int(os.environ.get("LOCAL_WORLD_SIZE", 1 << 30))
        device = [os.environ.get("CUDA_VISIBLE_DEVICES"), self._device.index]
        self._store.set(f"place/{self.rank()}", json.dumps([os.environ.get("NCCL_HOSTID", node), device]))
        places = [json.loads(self._store.get(f"place/{rank}")) for rank in range(self.size())]
        self._gloo.barrier().wait()  # The store's owner must not leave while others read.
        return places

    # What torch asks of a group.

    _device_types = property(lambda self: [torch.device("sim")])
    group_name = property(lambda self: self._name)
    supports_coalescing = supports_splitting = False

    def getBackendName(self):
        return self._backend

    def getGroupName(self):
        return self._name

    def get_group_store(self):
        return self._store

    def _get_backend(self, device):
        if device.type != "sim":
            raise RuntimeError(f"No backend type associated with device type {device.type}")
        return self

    def _get_sequence_number_for_group(self):
        if self._backend == "hccl":
            raise RuntimeError("ProcessGroup hccl does not yet support sequence numbers.")
        return self._launched

    # Launching and waiting.

    def _check(self, tensors):
        if self._closed:
            raise dist.DistBackendError("The communicator was aborted or destroyed.")
        if self._places.count(self._places[self.rank()]) > 1:
            raise dist.DistBackendError(f"Duplicate GPU detected: two ranks of a host are on {self._device}")
        for tensor in tensors:
            if tensor.device != self._device:
                raise Violation(f"a tensor is on {tensor.device}, and this rank's device is {self._device}")
            if tensor.dtype in _REFUSED_TYPES[self._backend]:
                raise Violation(f"{self._backend} does not take {tensor.dtype}")
            if not torch.ops.aten.is_non_overlapping_and_dense(tensor):
                raise Violation("tensors must be non-overlapping and dense")

    def _launch(self, operation, inputs, outputs, run, peers=None):
        tensors = [*inputs, *outputs]
        self._check(tensors)
        me = self._members[self.rank()]
        if peers is None:
            self._launched += 1
            what = f"{operation} of {tensors[0].numel()} {tensors[0].dtype}"
            launches.record(me, self._name, what, self._members)
        for peer in peers or ():
            launches.record(me, self._name, operation, [self._members[peer]])
        torch.ops.sim.launch(f"{self._backend}:{operation}", 1)
        for earlier in self.in_flight[::-1]:  # A launch sees the results of those before it on its stream.
            if any(_overlap(output, tensor) for output in earlier.outputs for tensor in tensors):
                self.deliver_through(earlier)
        work = _Work(self, inputs, outputs, run)
        self.in_flight.append(work)
        self._jobs.put((lambda: self._store.set("stuck", "")) if library().sim_is_stuck() else work.run)
        return work

    def deliver_through(self, work):
        with self._delivering:
            while work in self.in_flight:
                try:
                    self.in_flight[0].deliver()
                finally:
                    del self.in_flight[0]

    def stall_if_a_peer_is_stuck(self):
        with suppress(RuntimeError):  # the store's owner may be dead
            if self._store.check(["stuck"]):
                self._stalled = True
                library().sim_set_stuck(True)

    # Collectives.

    def _reducer(self, options):
        wanted = ReduceOp.SUM if options is None else options.reduceOp.op
        if wanted not in _REDUCTIONS[self._backend]:
            raise Violation(f"{self._backend} does not offer {wanted}")
        inner = dist.AllreduceOptions()
        inner.reduceOp = ReduceOp.SUM if wanted == ReduceOp.AVG else wanted

        def reduce(values):
            self._gloo.allreduce([values], inner).wait()
            return values.div_(self.size()) if wanted == ReduceOp.AVG else values

        return reduce

    def _gather(self, part):
        rows = torch.empty(self.size(), part.nbytes, dtype=torch.uint8, device="cpu")
        self._gloo.allgather([list(rows)], [part.view(torch.uint8)]).wait()
        return rows

    def _check_parts(self, whole, part):
        if whole.dtype != part.dtype or whole.numel() != self.size() * part.numel():
            raise Violation("the whole must be one part of the same type for each rank")
        if _overlap(whole, part) and part.data_ptr() != whole.data_ptr() + self.rank() * part.nbytes:
            raise Violation("in place, the part must be this rank's slice of the whole")

    def allreduce(self, tensors, options=None):
        reduce = self._reducer(options)
        return self._launch("all_reduce", tensors, tensors, lambda values: [reduce(values)])

    def broadcast(self, tensors, options):
        root = options.rootRank

        def run(values):
            self._gloo.broadcast(values.view(torch.uint8), root).wait()
            return [values]

        return self._launch("broadcast", tensors, tensors, run)

    def allgather(self, outputs, inputs, options=None):
        return self._launch("all_gather", inputs, outputs[0], lambda part: list(self._gather(part)))

    def all_gather_single(self, whole, part, options=None):
        self._check_parts(whole, part)
        return self._launch("all_gather", [part], [whole], lambda values: [self._gather(values).view(-1)])

    def reduce_scatter_single(self, part, whole, options=None):
        self._check_parts(whole, part)
        reduce, mine = self._reducer(options), slice(self.rank() * part.numel(), None)
        return self._launch(
            "reduce_scatter", [whole], [part], lambda values: [reduce(values)[mine][: part.numel()]]
        )

    def all_to_all_single(self, output, input, output_sizes, input_sizes, options=None):
        def parts(tensor, sizes):
            return list(enumerate(tensor.split(sizes) if sizes else tensor.tensor_split(self.size())))

        self._check([output, input])
        if _overlap(output, input):
            raise Violation("all_to_all does not work in place")
        return self._transfer(parts(input, input_sizes), parts(output, output_sizes), collective=True)

    # What DTensor's collectives call. One communicator runs in order, so the last work covers the others.

    def all_gather_single_coalesced(self, wholes, parts, options=None):
        return [self.all_gather_single(*pair) for pair in zip(wholes, parts, strict=True)][-1]

    def reduce_scatter_single_coalesced(self, parts, wholes, options=None):
        return [self.reduce_scatter_single(*pair, options) for pair in zip(parts, wholes, strict=True)][-1]

    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    alltoall_base = all_to_all_single

    def barrier(self, opts=None):
        work = self.allreduce([torch.zeros(1, device=self._device)])
        work.wait()
        torch.accelerator.current_stream().synchronize()
        return work

    # Transfers. A send holds up the stream until its receive starts, so unbatched ones can deadlock.

    def _transfer(self, sends, receives, collective=False):
        me, gloo = self.rank(), self._gloo

        def run(*values):
            outgoing = [
                (peer, value.view(torch.uint8)) for (peer, _), value in zip(sends, values, strict=True)
            ]
            own = (value for peer, value in outgoing if peer == me)
            incoming = [
                (peer, next(own) if peer == me else torch.empty_like(_bytes(place)))
                for peer, place in receives
            ]
            handles = [
                start([value], peer, 0)
                for start, transfers in ((gloo.recv, incoming), (gloo.send, outgoing))
                for peer, value in transfers
                if peer != me and value.numel()
            ]
            for handle in handles:
                handle.wait()
            return [value for _, value in incoming]

        inputs, outputs = ([tensor for _, tensor in transfers] for transfers in (sends, receives))
        self._launched += collective
        peers = range(self.size()) if collective else [peer for peer, _ in (*sends, *receives)]
        return self._launch("all_to_all" if collective else "send or receive", inputs, outputs, run, peers)

    def send(self, tensors, peer, tag):
        return self._transfer([(peer, tensors[0])], [])

    def recv(self, tensors, peer, tag):
        return self._transfer([], [(peer, tensors[0])])

    def batch(self, operations):
        sends, receives = (
            [(each.group_peer, each.tensor) for each in operations if each.op is call]
            for call in (dist.isend, dist.irecv)
        )
        return [self._transfer(sends, receives)]

    # Ending.

    def shutdown(self):
        """As ncclCommDestroy: waits for what was launched, and for the host's other ranks to come or die."""
        if self._closed or not self._launched:  # NCCL makes the communicator at its first use.
            return
        here = self._places[self.rank()][0]
        mates = [rank for rank, (node, _) in enumerate(self._places) if node == here and rank != self.rank()]

        def meet():
            handles = []
            for rank in mates:
                for start in (self._gloo.recv, self._gloo.send):
                    with suppress(RuntimeError):
                        handles.append(start([torch.zeros(1, device="cpu")], rank, _CLOSING_TAG))
            for handle in handles:
                with suppress(RuntimeError):
                    handle.wait(_FOR_EVER)
            return []

        self.in_flight.append(work := _Work(self, [], [], meet))
        if not library().sim_is_stuck():
            self._jobs.put(work.run)
        work._ended.wait()
        self._closed = True

    def abort(self):
        """Returns at once, and releases any thread that this group holds up."""
        self._closed = True
        for work in list(self.in_flight):
            work.fail(dist.DistBackendError("The communicator was aborted."))
        if self._stalled:
            library().sim_set_stuck(False)
