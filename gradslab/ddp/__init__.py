"""The wrappers, and everything between backward and the optimizer."""

from gradslab.ddp.wrappers import (
    DistributedDataParallel,
    DistributedDataParallelBase,
    LocalDDP,
    _Alone,  # Pickled wrappers name these two here.
    _insert_module_prefix,
    torchDDP,
    unwrap_model,
)
