"""Stores frozen weights once for a host's ranks."""

from collections.abc import Sequence
from itertools import accumulate

from torch import nn

from gradslab import _torch
from gradslab.comm.control import Control
from gradslab.comm.protocol import Collective
from gradslab.comm.shm.collective import ShmCollective
from gradslab.comm.shm.sockets import SharedMemoryUnavailable
from gradslab.ddp.params import return_freed_memory
from gradslab.tensors import dense_strides, round_up, shaped_like

_ALIGNMENT = 64


def share_frozen(parameters: Sequence[nn.Parameter], collective: Collective, control: Control) -> None:
    """Called by all ranks, while their weights are equal.

    The parameters get a copy-on-write view, so an edit acts as on a rank's own memory.
    """
    plain = [p for p in parameters if type(p) is nn.Parameter and p.numel()]
    if not (plain and isinstance(collective, ShmCollective)):
        return
    *starts, size = accumulate((round_up(p.nbytes, _ALIGNMENT) for p in plain), initial=0)
    try:
        block = collective.common_block(size)
    except SharedMemoryUnavailable:
        return
    for parameter, start in zip(plain, starts, strict=True) if collective.position == 0 else ():
        place = block.shared[start : start + parameter.nbytes].view(parameter.dtype)
        shaped_like(place, parameter).copy_(parameter.data)
    control.gather_json(None)  # the values are in
    for parameter, start in zip(plain, starts, strict=True):
        # Other tensors on the same memory must go on following the parameter.
        own, strides = parameter.untyped_storage(), dense_strides(parameter)
        if _torch.storage_users(own) == 1 and not own.is_shared() and parameter.stride() == strides:
            storage = block.private.untyped_storage()[start : start + parameter.nbytes]
            parameter.data = parameter.data.new_empty(0).set_(storage, 0, parameter.shape, strides)
    return_freed_memory()
