"""DiLoCo against its simulation. Checks share their processes, since those cost more than the checks."""

import logging
import os
import random
from unittest import mock

import pytest
import torch
from torch import nn

import gradslab
from gradslab import DiLoCo, DistributedOptimizer
from gradslab.comm import control
from gradslab.diloco import layout
from tests import simdev
from tests.core.support import rank, ranks
from tests.diloco.simulation import (
    INSIDES,
    Net,
    Program,
    Run,
    Simulation,
    assert_close,
    assert_equal,
    flat,
    trained,
)
from tests.ranks import device, run_ranks

STEPS = 7
ROUNDS = int(os.environ.get("DILOCO_ROUNDS", 0))
"""Further rounds of random programs, each with every kind of replica."""


def check_program(program, seed, folder):
    """One run is left alone. The other is evaluated, saved and resumed at random steps, to no effect."""
    why, draw = f"{program}, seed {seed}:", random.Random(seed)
    simulation, unbroken, run = Simulation(program, ranks()), Run(program), Run(program)
    exact = "compression" not in program.options or program.size == ranks()
    atol = 5e-5 if exact and program.dtype == torch.float32 else 2e-2
    events = dict(zip(draw.sample(range(STEPS), 3), ("evaluate", "save", "resume"), strict=True))
    for step in range(STEPS):
        if events.get(step) == "evaluate":
            assert_close(run.shared_state(), simulation.shared_module(), atol, why)
        elif step in events:
            run.save(folder, asynchronous=draw.random() < 0.5)
        if events.get(step) == "resume":
            assert_close(gradslab.open_weights(folder), simulation.shared_module(), atol, why)
            run = Run(program, Net(seed=7)).train(draw.randrange(3)).load(folder, iteration=step)
            assert not run.notices and run.model.steps == step, why
        simulation.step(), unbroken.train(), run.train()
    assert_close(unbroken.state(), simulation.own_module(), atol, why)
    assert_equal(run.state(), unbroken.state(), why)
    assert_equal(run.shared_state(), unbroken.shared_state(), why)
    assert_close(run.model.detach().cpu().state_dict(), simulation.shared_module(), atol, why)


def check_programs(size, insides, folder):
    for seed, inside in enumerate((*insides, *INSIDES * ROUNDS), 100 * ranks() + 10 * size):
        program = Program.draw(seed, size, inside)
        if inside == "grouped":
            program.options |= {"sharding_strategy": "optim_grads", "shard_group_size": 1}
        if seed % 3 == 0:
            program.options |= {"compression": ("int8", "bf16", "int8", "fp16")[seed % 4]}
        elif not ROUNDS:  # a short run needs its few tight comparisons
            program.dtype = torch.float32
        with mock.patch.object(layout, "BLOCK_ELEMENTS", 29 if seed % 2 else layout.BLOCK_ELEMENTS):
            check_program(program, seed, folder / f"{size}-{seed}")


class Slope(nn.Module):
    """Its gradient is its input, whatever the weights and their precision."""

    def __init__(self, dtype=torch.float32, length=600):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(length, dtype=dtype))

    def forward(self, x):
        return (self.weight * x.to(self.weight)).sum()


def slide(program, module, slope_of, steps, folder, **settings):
    """The fp32 shared weights after plain SGD at a rate of 2**-14, and those of the simulation."""
    model = DiLoCo(module.to(device()), replica_size=program.size, **program.options)
    optimizer = DistributedOptimizer(model, torch.optim.SGD, lr=2**-14, **settings)
    simulation = Simulation(program, ranks(), Slope(length=module.weight.numel()))
    for _ in range(steps):
        optimizer.zero_grad()
        model(slope_of(model.replica)).backward()
        optimizer.step()
        for replica, each in enumerate(simulation.modules):
            each.weight.data -= 2**-14 * slope_of(replica)
        simulation.outer_step()
    gradslab.save_checkpoint(folder, model, iteration=steps)
    return gradslab.open_weights(folder)["weight"], simulation.shared, model


def check_masters(size, folder, first=0):
    """A step moves a weight by a sixty-fourth of what bf16 can tell apart."""
    cases = [
        (torch.bfloat16, {}, {"shard": False}),
        (torch.bfloat16, {"accumulate_allreduce_grads_in_fp32": True}, {"reuse_fp32_param": True}),
        (torch.float16, {"sharding_strategy": "optim_grads_params"}, {}),
    ]
    for number, (dtype, options, settings) in enumerate(cases[first:]):
        arguments = Slope(dtype), lambda r: torch.full((600,), r + 1.0), 6, folder / f"masters{size}{number}"
        shared, expected, _ = slide(Program(size, options=options), *arguments, **settings)
        assert expected.max() < 1 - 1e-4
        torch.testing.assert_close(shared, expected, rtol=0, atol=1e-6)


def check_compression(size, folder):
    """Beside a large change, int8 rounds a small one to nothing, both ways, unless it is fed back."""
    slope = torch.full((length := 1024 * ranks(),), 3.0).index_fill(0, torch.arange(0, length, 64), 1024)
    plain = {"interval": 1, "fragments": 1, "delay": 0, "outer_lr": 1, "outer_momentum": 0, "mixing": 0}
    sent = {}
    for compression in (None, "int8"):
        program = Program(size, options=plain | {"compression": compression})
        arguments = Slope(length=length), lambda r: slope, 24, folder / f"{compression}{size}"
        shared, expected, model = slide(program, *arguments)
        error, sent[compression] = ((shared - expected) / (1 - expected)).abs().max(), model.bytes_sent
        assert 1e-3 < error < 0.15 if compression else error < 1e-3
    others = model.replicas - 1
    assert sent[None] == 24 * (2 * 4 * length // size * others // model.replicas + 8 * others)
    assert 3.8 < sent[None] / sent["int8"] < 4


def check_nan(size, compression):
    """The last replica's optimizer spoils its weights at one step, and then all replicas' do."""
    bad, inside = (1e30, "unsharded") if compression else (torch.nan, "stock")
    program = Program(size, inside, "sgd", options={"compression": compression, "interval": 2})
    run, simulation = Run(program), Simulation(program, ranks())
    with mock.patch.object(logging.getLogger("gradslab"), "warning") as warning:
        for step in range(7):
            simulation.step(), run.train()
            spoilt = {0: simulation.modules[-1:], 4: simulation.modules}.get(step, [])
            for module in spoilt + [run.module] * any(each is simulation.own_module() for each in spoilt):
                module.last.bias.data.fill_(bad)
            if device() == "sim":
                simdev.catch_up()
    assert simulation.shared.abs().max() < 10
    assert_close(run.shared_state(), simulation.shared_module(), 2e-2 if compression else 5e-5)
    assert rank() or warning.call_args_list[0].args[1].startswith(f"replica {run.model.replicas - 1} (rank")


def check_nan_buffers():
    run = Run(Program()).train(2)
    expected = run.state()["seen"].tolist()
    if rank() == 0:
        run.module.seen[0] = torch.nan
    assert run.shared_state()["seen"].tolist() == gradslab.runtime.all_gather_json(expected)[1]
    assert run.state()["seen"][0].isnan() == (rank() == 0)


def check_a_skip_names_its_replica():
    with mock.patch.object(logging.getLogger("gradslab"), "warning") as warning:
        Run(Program(skips={(1, 0)})).train()
    places = [call.args[1] for call in warning.call_args_list]
    assert places == [" on rank 0 of the group that starts at rank 1"] * rank()


def check_counting():
    """A wrapped optimizer's step counts once, and so does that of one that leaves some weights out."""

    class Wrapping(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.inner = torch.optim.SGD(parameters, lr=0.1)

        def step(self):
            self.inner.step()

    for build in (Wrapping, lambda parameters: torch.optim.SGD(parameters[1:], lr=0.1)):
        run = Run(Program(inside="stock"))
        run.optimizers = [build(trained(run.module))]
        run.train(5).shared_state()
        assert run.model.steps == 5


def check_loading_weights():
    """Weights that are loaded after wrapping are the shared ones, in mid-run too."""
    program = Program(inside="stock", rule="sgd")
    run, simulation = Run(program).train(2), Simulation(program, ranks(), Net(seed=5))
    run.model.load_state_dict(Net(seed=5).state_dict())
    run.optimizers[0].state.clear()
    run.steps = 0
    for _ in range(6):
        simulation.step(), run.train()
    assert_close(run.state(), simulation.own_module())


def check_meta_start(size):
    """Each replica initialises its own model, from another seed."""

    def build():
        torch.manual_seed(rank())
        return nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3))

    with torch.device("meta"):
        module = build()
    model = DiLoCo(module, 4, replica_size=size, sharding_strategy="optim_grads_params")
    values = flat([parameter.detach().clone() for parameter in model.parameters()]).tolist()
    assert all(each == values for each in gradslab.runtime.all_gather_json(values)) and any(values)


def check_no_wait(size, inside):
    """In an interval the host never waits for the device, and never for another replica in a launch."""
    run = Run(Program(size, inside, options={"compression": "int8", "interval": 2})).train(4)
    before = run.model.bytes_sent
    with simdev.count() as counts:
        run.train(2)
    assert not counts.waits, counts.waits
    assert run.model.bytes_sent > before and (size > 1 or not counts.exchanges)


def one_rank(folder):
    check_programs(1, ("stock", "two sharded"), folder)
    check_masters(1, folder)
    check_counting()


def two_ranks(folder):
    assert DiLoCo(Net(), 4).replicas == 2  # on one host, a replica is a rank
    check_programs(1, ("two stock", "optim"), folder)
    check_programs(2, ("two sharded", "unsharded"), folder)
    check_masters(2, folder, first=1)
    check_compression(1, folder)
    check_nan_buffers()
    check_a_skip_names_its_replica()
    check_loading_weights()


def three_ranks(folder):
    check_programs(1, ("stock",), folder)
    check_programs(3, ("optim_grads",), folder)
    check_nan(1, None)


def two_hosts(folder):
    control.host_key = lambda: str(rank() // 2)
    model = DiLoCo(Net(), 4)
    assert (model.replicas, model.replica, model.process_group.size()) == (2, rank() // 2, 2)
    check_programs(2, ("grouped", "optim_grads_params"), folder)
    check_masters(2, folder, first=2)
    check_nan(2, "int8")
    check_meta_start(2)


def on_the_device(size, insides, folder):
    with simdev.lagging():
        check_programs(size, insides, folder)
        if size > 1:
            check_no_wait(size, "optim_grads_params")
        else:
            check_no_wait(size, "stock")  # on Ascend a DistributedOptimizer waits by itself
            check_nan(size, "int8")
            check_masters(size, folder, first=1)


def test_one_rank(tmp_path):
    one_rank(tmp_path)


@pytest.mark.parametrize(("size", "check"), [(2, two_ranks), (3, three_ranks), (4, two_hosts)])
def test_ranks(size, check, tmp_path):
    run_ranks(size, check, tmp_path, deadline=220 * (1 + ROUNDS))


@pytest.mark.parametrize(
    ("count", "size", "rules", "insides"),
    [(4, 2, "nccl", ("overlap",)), (2, 1, "ascend", ("stock",))],
)
def test_the_simulated_device(count, size, rules, insides, tmp_path):
    run_ranks(
        count, on_the_device, size, insides, tmp_path, device="sim", rules=rules, deadline=220 * (1 + ROUNDS)
    )
