"""A back end with HCCL's limits and none of gloo's forgiveness.

It takes only SUM, broadcast, equal-sized gathers and scatters, sends and receives, on flat contiguous fp32
and int32. Results appear late, only in `wait`, which fails if a tensor was written in the meantime.
"""

import time

import torch
import torch.distributed as dist

NAME = "strict"


class Violation(AssertionError):
    pass


def _check(*tensors):
    for tensor in tensors:
        if (
            tensor.dtype not in (torch.float32, torch.int32)
            or tensor.dim() != 1
            or not tensor.is_contiguous()
        ):
            raise Violation(f"not flat, contiguous fp32 or int32: {tensor.dtype} {tuple(tensor.shape)}")


def _check_sum(options):
    if options is not None and options.reduceOp != dist.ReduceOp.SUM:
        raise Violation("only SUM is offered")


class _LateWork(dist.Work):
    def __init__(self, handle, watched, deliver):
        super().__init__()
        self._handle, self._deliver = handle, deliver
        self._watched = [(tensor, tensor.clone()) for tensor in watched]

    def wait(self, timeout=None):
        handle, self._handle = self._handle, None
        if handle is not None:
            handle.wait()
            time.sleep(0.0005)
            if not all(
                torch.equal(now.view(torch.int32), then.view(torch.int32)) for now, then in self._watched
            ):
                raise Violation("a tensor was written while it was in flight")
            self._deliver()
        return True


class StrictGroup(dist.ProcessGroup):
    calls = 0

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._store = store
        self._gloo = dist.ProcessGroupGloo(dist.PrefixStore("inner", store), rank, size, timeout)
        self._works = []  # C++ keeps only a work's base alive

    def get_group_store(self):
        return self._store

    def _get_backend(self, device):
        return self  # torch 2.16 asks it whether it coalesces sends

    def getBackendName(self):
        return NAME

    def _late(self, handle, watched, deliver=lambda: None):
        StrictGroup.calls += 1
        self._works = [work for work in self._works if work._handle] + [_LateWork(handle, watched, deliver)]
        return self._works[-1]

    def allreduce(self, tensors, options=None):
        _check(*tensors)
        _check_sum(options)
        total = tensors[0].clone()
        return self._late(self._gloo.allreduce([total]), tensors, lambda: tensors[0].copy_(total))

    def broadcast(self, tensors, options):
        _check(*tensors)
        value = tensors[0].clone()
        return self._late(
            self._gloo.broadcast(value, options.rootRank), tensors, lambda: tensors[0].copy_(value)
        )

    def all_gather_single(self, whole, part, options=None):
        _check(whole, part)
        rows = part.new_empty(self.size(), part.numel())
        handle = self._gloo.allgather([list(rows)], [part.clone()])
        return self._late(handle, [whole, part], lambda: whole.copy_(rows.view(whole.shape)))

    def reduce_scatter_single(self, part, whole, options=None):
        _check(whole, part)
        _check_sum(options)
        total = whole.clone()

        def deliver():
            whole.fill_(float("nan"))  # only this rank's part is promised
            part.copy_(total.view(self.size(), part.numel())[self.rank()])

        return self._late(self._gloo.allreduce([total]), [whole], deliver)

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single

    def send(self, tensors, peer, tag):
        _check(*tensors)
        return self._late(self._gloo.send([tensors[0].clone()], peer, 0), tensors)

    def recv(self, tensors, peer, tag):
        _check(*tensors)
        value = torch.empty_like(tensors[0])
        return self._late(self._gloo.recv([value], peer, 0), tensors, lambda: tensors[0].copy_(value))


def start():
    """Start the default group from torchrun's environment."""
    dist.Backend.register_backend(NAME, StrictGroup, devices=["cpu"])
    dist.init_process_group(NAME)
