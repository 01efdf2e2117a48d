"""The twelve programs of tests/complaints, on FSDP2 and gradslab. Run `python -m benchmarks.complaints`."""

import argparse
import multiprocessing
from contextlib import contextmanager
from functools import partial
from types import MethodType

import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from tests.complaints.systems import Gradslab, Sharded
from tests.complaints.verdicts import COMPLAINTS, verdicts

WHOLE = StateDictOptions(full_state_dict=True)


class Fsdp2(Sharded):
    """Each block that the model names, and then the root. The program is otherwise the plain one."""

    def blocks(self, module):
        names = {name for each in module.modules() for name in getattr(each, "_no_split_modules", None) or ()}
        return [each for each in module.modules() if type(each).__name__ in names]

    def shard(self, module):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for unit in (*self.blocks(module), module):
            fully_shard(unit, mesh=mesh)
        return module

    def start(self, module, weights):
        self.shard(module).to_empty(device="cpu")
        set_model_state_dict(module, weights, options=WHOLE)
        return module

    @contextmanager
    def no_sync(self, model):
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    def whole(self, tensor):
        return super().whole(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)


class RemediedFsdp2(Fsdp2):
    """With the change that FSDP2 asks of its user in each case."""

    def blocks(self, module):
        """Chosen by hand: only those that every rank runs, so that the vision tower stays in the root."""
        lists = {name: each for name, each in module.named_modules() if isinstance(each, nn.ModuleList)}
        return [block for name, blocks in lists.items() if "vision" not in name for block in blocks]

    def shard(self, module):
        super().shard(module).set_reduce_scatter_unused_params(True)
        return module

    def start(self, module, weights):
        super().start(module, weights)
        module.model.rotary_emb = type(module.model.rotary_emb)(module.config)
        return module

    def adopt(self, model, optimizer):
        for each in model.modules():
            if isinstance(each, FSDPModule):
                each.reshard()
        return type(optimizer)([p for p in model.parameters() if p.requires_grad], **optimizer.defaults)

    def no_sync(self, model):
        return Sharded.no_sync(self, model)

    def call(self, module, function, *args, **kwargs):
        if function.__name__ == "generate":
            return function(module, *args, synced_gpus=True, **kwargs)
        module.other_forward = MethodType(function, module)
        register_fsdp_forward_method(module, "other_forward")
        return module.other_forward(*args, **kwargs)

    def state_dict(self, model):
        return get_model_state_dict(model, options=WHOLE)


SYSTEMS = {
    "fsdp2": Fsdp2,
    "fsdp2-remedied": RemediedFsdp2,
    **{
        f"{strategy}-{collective}": partial(Gradslab, strategy, collective)
        for strategy in ("optim_grads", "optim_grads_params")
        for collective in ("ring", "shm", "backend")
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--complaints", nargs="+", choices=COMPLAINTS, default=COMPLAINTS)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--deadline", type=float, default=45, help="seconds after which a program hangs")
    parser.add_argument("--verbose", action="store_true", help="print the ranks' output after a failure")
    arguments = parser.parse_args()
    # The ranks start again after each failure, from a process that has imported these once.
    multiprocessing.set_forkserver_preload(["tests.complaints.programs", "torch.distributed.fsdp"])
    for system in arguments.systems:
        cases = [(name, SYSTEMS[system]) for name in arguments.complaints]
        print(system, flush=True)
        for (name, _), verdict in zip(
            cases, verdicts(cases, arguments.ranks, arguments.deadline), strict=True
        ):
            print(
                f"  {name:<32}{verdict if arguments.verbose else verdict.splitlines()[0][:200]}", flush=True
            )


if __name__ == "__main__":
    main()
