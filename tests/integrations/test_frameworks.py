"""Each framework on 2 ranks with accumulation: the weights of its stock DDP, and one reduction a step."""

import importlib
import pickletools
import sys
import zipfile

import pytest
import torch
from torch import nn

import gradslab
from gradslab.ddp.handle import reducer_of
from tests.core.support import Stack, assert_same_weights, batch, loss_of, rank, set_mean_gradients
from tests.ranks import run_ranks

STEPS = 4
SAMPLES = batch(0, shape=(STEPS * 2 * 2 * 3, 8))


def check_lightning(folder):
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    from gradslab.integrations.lightning import GradslabStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.stack, self.reductions = Stack(), []

        def training_step(self, x):
            return loss_of(self.stack(x))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_train_end(self):
            self.reductions += (
                [reducer._reducer.queue.nonfinite.reductions] if (reducer := reducer_of(self)) else []
            )

    modules = [Module(), Module()]
    for module, strategy in zip(modules, ("ddp", GradslabStrategy(find_unused_parameters=True)), strict=True):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=strategy,
            plugins=[TorchElasticEnvironment()],
            accumulate_grad_batches=2,
            gradient_clip_val=0.1,
            barebones=True,
        )
        for epochs in (1, 2):
            trainer.fit_loop.max_epochs = epochs
            trainer.fit(module, torch.utils.data.DataLoader(SAMPLES, batch_size=3))
    assert_same_weights(modules[1], modules[0])
    assert modules[1].reductions == [STEPS, STEPS]
    trainer.save_checkpoint(folder / "last.ckpt")
    torch.testing.assert_close(
        torch.load(folder / "last.ckpt", weights_only=True)["state_dict"], module.state_dict()
    )
    with zipfile.ZipFile(folder / "last.ckpt") as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    assert not any("gradslab" in str(argument) for _, argument, _ in pickletools.genops(pickled))


def test_lightning(tmp_path):
    if importlib.util.find_spec("lightning") is None:
        pytest.skip("Lightning is not installed")
    run_ranks(2, check_lightning, tmp_path)


def train(model, steps=STEPS):
    """An ordinary script's loop, in nanoGPT's manner."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(steps):
        optimizer.zero_grad()
        for micro in range(2):
            model.require_backward_grad_sync = micro == 1
            loss_of(model(batch(rank(), 2 * step + micro))).backward()
        optimizer.step()
    return model


def check_torch():
    expected = Stack()
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.5)
    for step in range(STEPS):
        set_mean_gradients(
            expected, lambda m, r, s=step: [loss_of(m(batch(r, 2 * s + k))).backward() for k in (0, 1)]
        )
        optimizer.step()
    keywords = {"device_ids": None, "output_device": None, "find_unused_parameters": True}
    keywords |= {"static_graph": False, "gradient_as_bucket_view": True, "broadcast_buffers": False}
    model = train(gradslab.DistributedDataParallel(Stack(), **keywords))
    assert_same_weights(model, expected)
    assert model.reducer._reducer.queue.nonfinite.reductions == STEPS
    for collective, compression, limit in (
        ("auto", None, 1e-6),
        ("ring", None, 1e-6),
        ("auto", "int8", 2e-3),
    ):
        model = nn.parallel.DistributedDataParallel(Stack(), bucket_cap_mb=3e-4)
        state = gradslab.register_collective(model, collective, compression)
        assert_same_weights(train(model), expected, rtol=0, atol=limit)
        assert state.describe() == {"auto": "ring, int8 on the wire" if compression else "shm"}.get(
            collective, "ring"
        )
        assert compression or state.collective.bytes_sent == STEPS * 4 * 72 * 4


def test_a_changed_import_and_the_hook_for_torch_ddp():
    run_ranks(2, check_torch)


def test_a_missing_framework_gets_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning.pytorch.strategies", None)
    monkeypatch.delitem(sys.modules, "gradslab.integrations.lightning", raising=False)
    with pytest.raises(ImportError, match="pip install lightning"):
        importlib.import_module("gradslab.integrations.lightning")
