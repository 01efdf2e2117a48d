"""Ranks that Lightning starts, and ranks that fail."""

import os
import signal
import sys
from datetime import timedelta
from importlib import import_module

import lightning
import torch

from tests.core.support import assert_same_weights
from tests.integrations.lightning_checks.fabric import set_up, train
from tests.integrations.lightning_checks.support import SAMPLES, Module, ours
from tests.ranks import Job


def check_fork():
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    modules = Module(), Module()
    for module, devices, strategy in zip(
        modules, (2, 1), (ours(True, start_method="fork"), "auto"), strict=True
    ):
        trainer = lightning.Trainer(
            accelerator="cpu", devices=devices, strategy=strategy, max_epochs=2, barebones=True
        )
        trainer.fit(module, torch.utils.data.DataLoader(SAMPLES, batch_size=len(SAMPLES) // devices))
    assert_same_weights(*modules)


class Stricken(Module):
    def training_step(self, x):
        if self.global_rank == 1 and self.global_step == 1:
            os.kill(os.getpid(), self.signal)
        return super().training_step(x)


def fit_until(number, shard):
    module, strategy = Stricken(), ours(shard, timeout=timedelta(seconds=5))
    module.signal = number
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, barebones=True)
    trainer.fit(module, torch.utils.data.DataLoader(SAMPLES))


def loop_until(number, shard):
    strategy = ours(shard, timeout=timedelta(seconds=5))
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    state = set_up(fabric)
    train(fabric, steps=[0], **state)
    if fabric.global_rank == 1:
        os.kill(os.getpid(), number)
    train(fabric, steps=[1], **state)


def check_faults():
    for run, number, shard, words in (
        (fit_until, signal.SIGKILL, True, "died"),
        (fit_until, signal.SIGSTOP, "optim_grads_params", "is frozen"),
        (loop_until, signal.SIGKILL, None, "died"),
    ):
        with Job(2, run, number, shard, start_group=False) as job:
            assert job.wait(60, ranks=[0]) == [1], job.output()
            last = job.stderr(0).rpartition("CommunicationError")[2]
            assert all(each in last for each in ("rank 1 ", words, "step 1")), job.output()


def check_only(package):
    """As if `lightning` were not installed."""
    hidden = ("lightning", "pytorch_lightning") if package == "lightning_fabric" else ("lightning",)
    for name in list(sys.modules):
        if name.partition(".")[0] in hidden:
            sys.modules[name] = None
        elif name.startswith("gradslab.integrations.lightning"):
            del sys.modules[name]
    del sys.modules["gradslab.integrations"].lightning
    kind = import_module("gradslab.integrations.lightning").GradslabStrategy
    assert sys.modules[f"{package}.strategies"].DDPStrategy in kind.__mro__
    fabric = sys.modules["lightning_fabric"].Fabric(accelerator="cpu", devices=1, strategy=kind(shard=True))
    fabric.launch()
    model = fabric.setup(torch.nn.Linear(2, 2))
    with fabric.no_backward_sync(model):
        fabric.backward(model(torch.ones(2)).sum())
    assert model._forward_module.reducer.options.sharding_strategy == "optim"
