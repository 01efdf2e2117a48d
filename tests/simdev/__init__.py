"""A simulated accelerator, "sim": a PrivateUse1 device on host memory, as torch_npu's is one on an NPU.

Only a process that asks for it has it:

    run_ranks(2, check, device="sim")                   # or Job; rules="nccl" (default) or "ascend"
    python -m tests.simdev [--rules ascend] torchrun --nproc-per-node 2 pretrain_gpt.py ...
    subprocess.run(command, env=os.environ | simdev.environment("nccl"))

Each rank then has sim:LOCAL_RANK as its current device, and a default group whose back end is named "nccl"
or "hccl". With `start_group=False` it has neither, and calls `gradslab.init()`. In a rank:

    with simdev.count() as counts:      # Counters of "what at file:line"
        step()
    assert not counts.waits and counts.exchanges.total() <= 1      # also .operations and .posts

    with simdev.lagging(): ...          # events and copies complete only at a wait, or at simdev.catch_up()
    with simdev.capture(): ...          # the rules of CUDA graph capture; the work runs, and has no replay
    simdev.stick()                      # events never complete, waits never return, and peers stick too
    simdev.host(tensor)                 # the same memory as a CPU tensor, without a wait
    simdev.used_devices()               # where this process has allocated
    torch.sim.set_sync_debug_mode("error")

A job fails at its end if ranks launched collectives in different orders, over all groups, or one rank
launched from two threads. `check_launches=False` turns that off. Writing to a tensor in flight, or giving
the back end a tensor of another device, raises `Violation` at once. Unlike NCCL's, a work's `wait` blocks
the host, though it is not counted as a wait; so does the launch of a ring, which waits between its hops.
Races between streams are not found.

New memory holds NaN. Dropout draws the CPU's numbers from a generator of the device's own. `_foreach_*`,
`cat` and fused optimizers count as CUDA launches them: in batches of 30 to 128 tensors, or one by one if
types or strides differ. SIMDEV_DEVICES sets the number of devices (8). Two ranks may share one only if they
differ in NCCL_HOSTID or CUDA_VISIBLE_DEVICES.

Under Ascend's rules fused AdamW ignores `grad_scale` and `found_inf`; fused SGD needs momentum and waits to
read `found_inf`; fused Adam, Adagrad and AdamW with a tensor `lr` fall back to the CPU, which is a wait;
`index_fill_` waits; matrix products take no `out_dtype`; there is no FlashAttention operator; HCCL has no
float64, AVG or sequence numbers.
"""

import torch  # noqa: F401  First, since under `environment` it imports this package's modules itself.

from tests.simdev.controls import capture, catch_up, lagging, stick, used_devices
from tests.simdev.counting import Counts, count
from tests.simdev.launches import Violation
from tests.simdev.native import host
from tests.simdev.startup import RULES, environment, install

__all__ = [
    "RULES",
    "Counts",
    "Violation",
    "capture",
    "catch_up",
    "count",
    "environment",
    "host",
    "install",
    "lagging",
    "stick",
    "used_devices",
]
