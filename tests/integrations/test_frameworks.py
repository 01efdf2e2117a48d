"""Each framework on 2 ranks with accumulation: the weights of its stock DDP, and one reduction a step."""

import importlib
import pickletools
import sys
import zipfile

import pytest
import safetensors.torch
import torch
from torch import nn

import gradslab
from gradslab.ddp.handle import reducer_of
from tests.core.support import Stack, assert_same_weights, batch, loss_of, rank, set_mean_gradients
from tests.ranks import run_ranks

STEPS = 4
SAMPLES = batch(0, shape=(STEPS * 2 * 2 * 3, 8))


def check_transformers(folder):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    from gradslab.integrations.transformers import use_gradslab

    ids = (SAMPLES.abs() * 10).long()
    models = []
    for name in ("stock", "ours"):
        torch.manual_seed(0)
        models.append(GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2)))
        arguments = TrainingArguments(
            str(folder / name),
            use_cpu=True,
            per_device_train_batch_size=3,
            gradient_accumulation_steps=2,
            max_steps=STEPS,
            learning_rate=0.1,
            optim="sgd",
            gradient_checkpointing=True,
        )
        trainer = Trainer(models[-1], arguments, train_dataset=[{"input_ids": x, "labels": x} for x in ids])
        (use_gradslab(trainer) if name == "ours" else trainer).train()
    assert_same_weights(models[1], models[0])
    assert reducer_of(models[1])._reducer.queue.nonfinite.reductions == STEPS
    torch.distributed.barrier()
    saved = [
        safetensors.torch.load_file(folder / n / f"checkpoint-{STEPS}/model.safetensors")
        for n in ("stock", "ours")
    ]
    torch.testing.assert_close(*saved)
    trainer.train(resume_from_checkpoint=True)
    trainer.train()
    assert reducer_of(models[1])._reducer.queue.nonfinite.reductions == 2 * STEPS


def check_accelerate(folder):
    from accelerate import Accelerator

    from gradslab.integrations.accelerate import use_gradslab

    models = []
    for ours in (False, True):
        accelerator, module = Accelerator(cpu=True, gradient_accumulation_steps=2), Stack()
        if ours:
            use_gradslab(accelerator)
        loader = torch.utils.data.DataLoader(SAMPLES, batch_size=3)
        model, optimizer, loader = accelerator.prepare(module, torch.optim.AdamW(module.parameters()), loader)
        for x in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model(x)))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        models.append(model)
    assert isinstance(models[0], nn.parallel.DistributedDataParallel)
    assert_same_weights(models[1], models[0])
    assert reducer_of(model)._reducer.queue.nonfinite.reductions == STEPS
    accelerator.save_state(folder / "accelerate")
    accelerator.wait_for_everyone()
    torch.testing.assert_close(
        safetensors.torch.load_file(folder / "accelerate/model.safetensors"), module.state_dict()
    )
    optimizer.param_groups[0]["lr"] = 0.1 * accelerator.process_index
    with pytest.raises(gradslab.ReplicaError, match="differ in lr"):
        accelerator.backward(loss_of(model(x)))
        optimizer.step()


def test_transformers_and_accelerate(tmp_path):
    pytest.importorskip("accelerate")
    run_ranks(2, check_hugging_face, tmp_path, start_group=False)


def check_hugging_face(folder):
    check_accelerate(folder)
    check_transformers(folder)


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
