"""Checkpoints between runs that are laid out differently, and those that earlier versions wrote."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch

import gradslab
from gradslab import CheckpointError, LocalDDP, UsageError
from gradslab.checkpoint.manifest import MANIFEST, seal
from tests.core.support import rank
from tests.diloco.simulation import (
    Net,
    Program,
    Run,
    Simulation,
    assert_close,
    assert_equal,
)
from tests.diloco.test_faults import check_ranks_that_differ
from tests.ranks import run_ranks

STORED = Path(__file__).parents[1] / "stored" / "diloco_1"
"""`stored_run()` after six steps on two ranks, with a fragment in flight."""


def stored_run(**changes):
    return Run(Program(rule="sgd", options={"compression": "int8"} | changes))


def simulated(program, ranks, steps):
    simulation = Simulation(program, ranks)
    for _ in range(steps):
        simulation.step()
    return simulation


def regrouped(simulation, program, ranks):
    """What a load makes of it where the replicas cannot go on as they were."""
    after = Simulation(program, ranks, simulation.shared_module())
    after.steps = simulation.steps
    for optimizer in after.optimizers:
        optimizer.load_state_dict(copy.deepcopy(simulation.optimizers[0].state_dict()))
    for outer, old in zip(after.outer, simulation.outer, strict=True):
        outer.load_state_dict(copy.deepcopy(old.state_dict()))
    return after


def go_on(run, simulation, atol=5e-5):
    for _ in range(5):
        simulation.step(), run.train()
    assert_close(run.shared_state(), simulation.shared_module(), atol)


def check_version_1():
    run = stored_run().load(STORED, load_rng=False)
    assert not run.notices
    unbroken = stored_run().train(6)
    torch.testing.assert_close(run.train(5).state(), unbroken.train(5).state(), rtol=0, atol=2e-3)
    assert "error feedback" in stored_run(compression=None).load(STORED).notices


def check_other_layouts(folder):
    program = Program(inside="stock", options={"delay": 0})
    Run(program).train(6).save(folder / "two")
    simulation = simulated(program, 2, 6)
    shared = simulation.shared_module()

    one = Program(2, "optim_grads_params", options={"delay": 0})
    run = Run(one).load(folder / "two")
    assert "2 replica(s) saved the checkpoint, and 1 load it" in run.notices
    go_on(run, regrouped(simulation, one, 2))

    run = Run(Program(options={"interval": 5})).load(folder / "two")
    assert "interval, fragments or delay have changed" in run.notices
    assert_close(run.state(), shared)

    assert_close(Run(program).load(folder / "two", source_rank=1).state(), simulation.modules[1])

    plain = Run(Program(2), wrap=LocalDDP).load(folder / "two")
    assert "does not use DiLoCo" in plain.notices
    assert_close(plain.state(), shared)
    plain.train(1).save(folder / "plain")
    run = Run(program).train(3).load(folder / "plain")
    assert "no DiLoCo state" in run.notices and run.model.steps == 0
    assert_equal(run.shared_state(), plain.state())

    run = Run(program).train(3)
    gradslab.load_checkpoint(folder / "two", run.model)
    assert_close(run.state(), shared)
    assert run.model.steps == 0


def check_a_spoilt_optimizer_is_not_handed_on(folder):
    run = Run(Program(inside="stock")).train(2)
    if rank() == 0:
        run.module.gain.data.fill_(torch.nan)
    run.train(2).save(folder)
    assert run.optimizers[0].state[run.module.gain]["exp_avg"].isnan() == (rank() == 0)
    for wrap in (LocalDDP, gradslab.DiLoCo):
        after = Run(Program(2, "stock"), wrap=wrap).load(folder).train()
        assert "replica 1's optimizer state" in after.notices and after.state()["gain"].isfinite()


def check_masters(folder):
    """The first update after the load is skipped, as a fragment leaves. Then the replicas become one."""
    program = Program(options={"auto_step": False}, dtype=torch.bfloat16, skips={(0, 3)})
    unbroken = Run(program).train(3).save(folder).train(3)
    assert_equal(Run(program).load(folder).train(3).state(), unbroken.state())
    run = Run(Program(2, dtype=torch.bfloat16)).load(folder)
    master = run.optimizers[0].full_state_dict()["state"][1]["master"]
    assert torch.equal(master, gradslab.open_weights(folder)["first.weight"])
    assert not torch.equal(master, master.bfloat16().float())


def check_a_failed_load_changes_nothing():
    def fail(module, keys):
        if rank() == 1:
            raise OSError("no room")

    run, unbroken = stored_run().train(2), stored_run().train(7)
    with run.module.register_load_state_dict_post_hook(fail), pytest.raises(CheckpointError, match="no room"):
        run.load(STORED)
    assert_equal(run.train(5).state(), unbroken.state())


def check_refusals(folder):
    run = stored_run().train(1)
    with pytest.raises(UsageError, match="by itself on all ranks"):
        gradslab.save_checkpoint(folder / "no", torch.nn.ModuleList([run.model, Net()]), iteration=1)
    with run.model.shared_weights():
        for call in (run.optimizers[0].step, lambda: run.save(folder / "no"), lambda: run.load(STORED)):
            with pytest.raises(UsageError, match=r"inside shared_weights\(\)"):
                call()
        with pytest.raises(UsageError, match="Cannot load weights inside"):
            run.model.load_state_dict(run.model.state_dict())
    run.module.frozen.bias.data += rank()
    with pytest.raises(gradslab.ReplicaError, match=r"frozen weights of replica 1 \(rank 1\)"):
        run.save(folder / "no")
    assert not (folder / "no").exists()


def two_ranks(folder):
    check_version_1()
    check_other_layouts(folder)
    check_a_spoilt_optimizer_is_not_handed_on(folder / "spoilt")
    check_masters(folder / "masters")
    check_a_failed_load_changes_nothing()
    check_refusals(folder)
    check_ranks_that_differ()


def test_two_ranks(tmp_path):
    run_ranks(2, two_ranks, tmp_path)


def test_the_stored_weights_are_the_shared_ones_and_a_newer_version_is_refused(tmp_path):
    expected = simulated(Program(rule="sgd"), 2, 6).shared_module()
    assert_close(gradslab.open_weights(STORED), expected, atol=2e-3)
    manifest = Path(shutil.copytree(STORED, tmp_path / "copy")) / "iter_0000006" / MANIFEST
    document = json.loads(manifest.read_text())
    document["diloco"]["version"] += 1
    manifest.write_bytes(seal(document))
    with pytest.raises(CheckpointError, match=r"DiLoCo state of version 2.*Upgrade"):
        stored_run().load(tmp_path / "copy")
    gradslab.load_checkpoint(tmp_path / "copy", module := Net(seed=3))
    assert_close(module.state_dict(), expected, atol=2e-3)
