"""What a complaint's program runs on: one plain process, or gradslab. benchmarks/complaints.py adds FSDP2."""

import ctypes
import gc
from contextlib import nullcontext
from pathlib import Path

import torch.distributed as dist

from gradslab import DistributedOptimizer, LocalDDP


def memory_in_use():
    """Bytes that this process holds, with its share of shared memory."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("Anonymous:", "Pss_Shmem:")))


class Plain:
    """Takes every rank's batch. Its methods are what a user writes who knows of no sharding."""

    def __init__(self):
        self.ranks = range(dist.get_world_size())

    def shard(self, module):
        return module

    def adopt(self, model, optimizer):
        return optimizer

    def optimizers(self, model, groups):
        return [group.pop("optimizer")([group]) for group in groups]

    def no_sync(self, model):
        return nullcontext()

    def call(self, module, function, *args, **kwargs):
        """A use of the model that does not go through its forward."""
        return function(module, *args, **kwargs)

    def state_dict(self, model):
        return model.state_dict()

    def whole(self, tensor):
        """For the comparison only."""
        return tensor.detach().clone()

    def limit_memory(self, held, model_bytes, spare):
        pass


class Sharded(Plain):
    """One rank of several."""

    shards_weights = True

    def __init__(self):
        self.ranks = [dist.get_rank()]

    def limit_memory(self, held, model_bytes, spare):
        """A rank may hold its weights, and `spare` times the model's bytes."""
        limit = (1 / dist.get_world_size() if self.shards_weights else 1) + spare
        if held > limit * model_bytes:
            raise MemoryError(f"a rank held {held / model_bytes:.2f} times the model, against {limit:.2f}")


class Gradslab(Sharded):
    def __init__(self, strategy, collective):
        super().__init__()
        self.options = {"sharding_strategy": strategy, "collective": collective, "timeout": 60}
        self.shards_weights = strategy == "optim_grads_params" or collective == "shm"

    def shard(self, module):
        return LocalDDP(module, **self.options)

    def start(self, module, weights):
        """`module` is on the meta device."""
        model = self.shard(module)
        model.load_state_dict(weights)
        return model

    def adopt(self, model, optimizer):
        return DistributedOptimizer(model, optimizer)

    def optimizers(self, model, groups):
        return [DistributedOptimizer(model, groups[-1].pop("optimizer"), groups)]

    def no_sync(self, model):
        return model.no_sync()
