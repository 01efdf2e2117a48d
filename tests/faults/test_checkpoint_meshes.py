"""Both kinds of checkpoint, with DTensor parameters. Each data-parallel rank has a part of one batch."""

import json
import warnings
from functools import cache

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from gradslab import (
    DDP,
    DistributedOptimizer,
    ReplicaError,
    UsageError,
    load_checkpoint,
    open_weights,
    save_checkpoint,
)
from tests.core.support import batch, loss_of, rank
from tests.faults.test_torch_checkpoint import both, host_group, load, put
from tests.ranks import device, run_ranks

ROWS = {"up": Shard(0), "down": Shard(1), "gain": Replicate(), "few": Shard(0)}
COLUMNS = {"up": Shard(1), "down": Shard(0), "gain": Shard(0), "few": Shard(1)}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Net(nn.Module):
    """No size divides by 2, and `few` has one row. The plain layer's shards differ along the other axis."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.plain = nn.Linear(9, 15)
        for name, shape in {"up": (13, 15), "down": (5, 13), "gain": (5,), "few": (1, 5)}.items():
            setattr(self, name, nn.Parameter(torch.randn(shape) / 3))
        self.to(device())

    def forward(self, x):
        x = (self.plain(x) @ whole(self.up).T).tanh() @ whole(self.down).T
        return x * whole(self.gain) + whole(self.few)


class Run:
    def __init__(self, mesh=None, placements=ROWS, way="optim", seed=1):
        self.module = self.model = Net(seed)
        self.replica, self.replicas = (mesh["dp"].get_local_rank(), mesh["dp"].size()) if mesh else (0, 1)
        for name, placement in placements.items() if mesh else ():
            spread = distribute_tensor(
                getattr(self.module, name).detach(), mesh["tp"], [placement], src_data_rank=None
            )
            setattr(self.module, name, nn.Parameter(spread))
        if mesh:
            strategy = way if way.startswith("optim") else None
            self.model = DDP(self.module, device_mesh=mesh["dp"], sharding_strategy=strategy)
        if mesh and way != "stock":
            self.optimizer = DistributedOptimizer(
                self.model, torch.optim.AdamW, shard=way != "whole", lr=0.01
            )
        else:
            self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, foreach=False)
        self.pair = self.model, self.optimizer

    def train(self, *steps):
        for step in steps:
            loss_of(self.model(batch(0, step, (4, 9)).chunk(self.replicas)[self.replica])).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def weights(self):
        return {name: whole(value).clone() for name, value in self.module.state_dict().items()}

    def goes_on(self):
        torch.testing.assert_close(self.train(2, 3).weights(), unbroken(), rtol=1e-4, atol=1e-5)

    def save(self, folder):
        save_checkpoint(folder, *self.pair, iteration=2)
        dcp.save(both(*self.pair), checkpoint_id=folder / "torch", process_group=host_group())


@cache
def unbroken():
    return Run(seed=0).train(0, 1, 2, 3).weights()


def mesh_of(*shape):
    return init_device_mesh(device(), shape, mesh_dim_names=("dp", "tp"))


def resume(folder, *arguments):
    load_checkpoint(folder, *(run := Run(*arguments)).pair)
    run.goes_on()
    load(folder / "torch", *(run := Run(*arguments)).pair)
    if type(run.optimizer) is torch.optim.AdamW:  # It takes over the saved kernel, which cannot mix DTensors.
        run.optimizer.param_groups[0]["fused"] = None
    run.goes_on()


def version(folder):
    return json.loads((folder / "iter_0000002" / "gradslab.json").read_text())["version"]


def one_process(folder):
    for name in ("2x2", "stock"):
        load_checkpoint(folder / name, *(run := Run()).pair)
        torch.testing.assert_close(dict(open_weights(folder / name)), run.weights(), rtol=0, atol=0)
        run.goes_on()
        state = both(*(run := Run()).pair)
        dcp.load(state, checkpoint_id=folder / name / "torch")
        put(*run.pair, state)
        run.goes_on()


def check_state_dicts(mesh, run):
    expected = Run(seed=0).train(0, 1).optimizer.state_dict()
    gathered = both(*run.pair, full_state_dict=True, cpu_offload=True)["optimizer"]
    if rank() == 0:
        torch.testing.assert_close([*gathered["state"].values()], [*expected["state"].values()])
    for state in (run.optimizer.state_dict(), run.optimizer.full_state_dict(), expected):
        (other := Run(mesh)).model.load_state_dict(run.model.state_dict())
        other.optimizer.load_state_dict(state)
        other.goes_on()
    with pytest.raises(UsageError, match="not placed as the parameter is"):
        Run(mesh, COLUMNS).optimizer.load_state_dict(run.optimizer.full_state_dict())
    state = run.optimizer.state_dict()
    state["gradslab"]["extents"][0][2] += 7
    with pytest.raises(UsageError, match="another rank's shard of up"):
        run.optimizer.load_state_dict(state)


def check_refusals(mesh, run, folder):
    with pytest.raises(UsageError, match="up is a DTensor with parts on ranks outside"):
        save_checkpoint(folder / "no", *run.pair, iteration=2, process_group=mesh["dp"].get_group())
    before = (other := Run(mesh)).weights()
    other.module.register_load_state_dict_post_hook(lambda *_: 1 / (rank() - 3) and None)
    with pytest.raises(Exception, match="division by zero"):
        load_checkpoint(folder / "2x2", *other.pair)
    torch.testing.assert_close(other.weights(), before, rtol=0, atol=0)
    with torch.no_grad():
        run.module.plain.bias.add_(mesh["tp"].get_local_rank())
        other.module.up.add_(mesh["dp"].get_local_rank())
    for each, name in ((run, "plain.bias"), (other, "model/up")):
        with pytest.raises(ReplicaError, match=name):
            save_checkpoint(folder / "no", each.model, iteration=2)
    run.module.register_buffer("total", DTensor.from_local(torch.ones(2), mesh["tp"], [Partial()]))
    with pytest.raises(UsageError, match="total is a DTensor with the placements"):
        save_checkpoint(folder / "no", run.model, iteration=2)


def two_by_two(folder):
    warnings.simplefilter("error", UserWarning)
    mesh = mesh_of(2, 2)
    (run := Run(mesh, seed=0).train(0, 1)).save(folder / "2x2")
    Run(mesh, COLUMNS, "stock", seed=0).train(0, 1).save(folder / "stock")
    resume(folder / "stock", mesh, ROWS, "optim_grads")
    resume(folder / "plain", mesh, COLUMNS)
    check_state_dicts(mesh, run)
    check_refusals(mesh, run, folder)


def two_ranks(folder):
    tensor_parallel, data_parallel = mesh_of(1, 2), mesh_of(2, 1)
    resume(folder / "2x2", tensor_parallel)
    resume(folder / "2x2", tensor_parallel, COLUMNS, "stock")
    resume(folder / "2x2", data_parallel)
    resume(folder / "2x2", data_parallel, {}, "optim_grads_params")
    Run(data_parallel, seed=0).train(0, 1).save(folder / "2x1")
    resume(folder / "2x1", tensor_parallel, COLUMNS, "whole")


def test_a_checkpoint_loads_at_another_mesh(tmp_path):
    run = Run(seed=0).train(0, 1)
    save_checkpoint(tmp_path / "plain", *run.pair, iteration=2)
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(both(*run.pair), checkpoint_id=tmp_path / "plain" / "torch")
    run_ranks(4, two_by_two, tmp_path)
    run_ranks(2, two_ranks, tmp_path)
    run_ranks(1, one_process, tmp_path, start_group=False)
    assert [version(tmp_path / name) for name in ("2x2", "2x1")] == [3, 1]


def on_a_device(folder):
    mesh = mesh_of(1, 2)
    save_checkpoint(folder, *Run(mesh, seed=0).train(0, 1).pair, iteration=2, asynchronous=True).wait()
    load_checkpoint(folder, *(run := Run(mesh, COLUMNS)).pair)
    run.goes_on()


def test_on_a_device(tmp_path):
    run_ranks(2, on_a_device, tmp_path, device="sim")
