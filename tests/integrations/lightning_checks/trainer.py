"""The Trainer, against the stock DDPStrategy."""

import copy
import gc
import pickle
import weakref
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import lightning
import peft
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import CheckpointIO, MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook

from gradslab import DistributedOptimizer, GradslabError, UsageError
from gradslab.ddp.handle import reducer_of
from gradslab.integrations.lightning import GradslabStrategy
from tests.core.support import Stack, assert_same_weights, loss_of, rank, ranks
from tests.integrations.lightning_checks.support import (
    SHARDS,
    WEIGHTS,
    Module,
    Steps,
    fit,
    fitted,
    loader,
    ours,
    trainer_for,
)

CLIPPED = {"gradient_clip_val": 0.05, "accumulate_grad_batches": 2}


def assert_like_stock(kind, shards, keywords=dict, stock_keywords=None, **tolerances):
    """`keywords` makes the Trainer's anew for each fit. Also compares what the modules have `seen`."""
    expected = fitted(kind, DDPStrategy(**stock_keywords or {}), **keywords())
    for shard in shards:
        module = fitted(kind, ours(shard), **keywords())
        assert_same_weights(module, expected, **tolerances)
        torch.testing.assert_close(module.seen, expected.seen, **tolerances)
    return expected


class Lora(Module):
    def __init__(self):
        super().__init__()
        config = peft.LoraConfig(r=2, target_modules=["layers.0", "layers.1"], init_lora_weights=False)
        self.stack = peft.get_peft_model(self.stack, config)


class OwnOptimizer(Module):
    def configure_optimizers(self):
        if isinstance(self.trainer.strategy, GradslabStrategy):
            return DistributedOptimizer(self.trainer.model, torch.optim.AdamW, lr=0.02, eps=1e-3)
        return torch.optim.AdamW(self.parameters(), lr=0.02, eps=1e-3)


class WholeParameters(Module):
    def configure_optimizers(self):
        return torch.optim.Adafactor(self.parameters())


class Inspector(callbacks.Callback):
    def on_train_end(self, trainer, module):
        reducer = reducer_of(module)
        self.reducer, self.strategy = weakref.ref(reducer), reducer.options.sharding_strategy
        self.reductions = reducer._reducer.queue.nonfinite.reductions
        self.sharded = getattr(trainer.optimizers[0], "is_sharded", False)


def check_saved(kind, shard, home, theirs):
    """A save inside the fit and one after it both hold what the stock DDP's does."""
    saver, seen = callbacks.ModelCheckpoint(home, "inside"), Inspector()
    keywords = {"max_epochs": 1, "callbacks": [saver, seen], "enable_checkpointing": True}
    trainer = fit(kind(), ours(shard), **keywords, **CLIPPED)
    trainer.save_checkpoint(home / "after.ckpt")
    wanted = torch.load(theirs, weights_only=True)
    for path in (home / "inside.ckpt", home / "after.ckpt"):
        saved = torch.load(path, weights_only=True)
        torch.testing.assert_close(saved["state_dict"], wanted["state_dict"])
        (state,), (stock,) = saved["optimizer_states"], wanted["optimizer_states"]
        torch.testing.assert_close(state["state"], stock["state"])
        assert kind is OwnOptimizer or state["param_groups"] == stock["param_groups"]
        assert b"gradslab" not in path.read_bytes().replace(bytes(home), b"")
    assert seen.sharded == bool(shard or kind is OwnOptimizer)
    assert seen.strategy == ("optim" if shard is True else shard)
    assert shard in SHARDS[1:] or seen.reductions == trainer.global_step == 2
    if seen.sharded:
        gc.collect()
        assert seen.reducer() is None, "the trainer keeps the buffers"
        with pytest.raises(UsageError, match="only a shard"):
            trainer.optimizers[0].state_dict()
        torch.testing.assert_close(trainer.optimizers[0].full_state_dict()["state"], stock["state"])


def check_resume(folder):
    cases = {Lora: (True, WEIGHTS), OwnOptimizer: [None], WholeParameters: [True], Module: (None, *SHARDS)}
    for kind, shards in cases.items():
        theirs = folder / "stock.ckpt"
        fit(kind(), DDPStrategy(), max_epochs=1, **CLIPPED).save_checkpoint(theirs)
        expected = fitted(kind, DDPStrategy(), **CLIPPED)
        for shard in shards:
            check_saved(kind, shard, home := folder / f"{kind.__name__}-{shard}", theirs)
            resumed = fitted(kind, ours(shard), ckpt_path=home / "inside.ckpt", **CLIPPED)
            assert_same_weights(resumed, expected)
            assert b"gradslab" not in pickle.dumps(resumed)
    assert_same_weights(fitted(Module, DDPStrategy(), ckpt_path=home / "after.ckpt", **CLIPPED), expected)
    assert_same_weights(fitted(Module, ours(True), ckpt_path=theirs, **CLIPPED), expected)


class Overwriting(Module):
    """Keeps a tensor from its checkpoint, and then writes over the file."""

    def on_load_checkpoint(self, checkpoint):
        assert self.trainer.ckpt_path.name in Path("/proc/self/maps").read_text()
        self.kept = checkpoint["kept"]

    def on_train_start(self):
        path = self.trainer.ckpt_path
        path.write_bytes(bytes(path.stat().st_size))


def check_resume_at_another_size(folder):
    expected, path = fitted(Module, DDPStrategy(), **CLIPPED), folder / f"own-{rank()}.ckpt"
    for shard in (True, WEIGHTS):
        torch.save(torch.load(folder / "Module-True/after.ckpt") | {"kept": torch.ones(2)}, path)
        trainer = fit(module := Overwriting(), ours(shard), path, **CLIPPED)
        assert_same_weights(module, expected)
        assert module.kept.tolist() == [1, 1]
        trainer.save_checkpoint(folder / "again.ckpt")


def check_files(folder):
    class Saves(Module):
        def on_save_checkpoint(self, checkpoint):
            if self.global_rank == 0:
                self.whole = weakref.ref(checkpoint["optimizer_states"][0]["state"][0]["exp_avg"])

        def on_train_end(self):
            self.trainer.save_checkpoint(path)
            assert self.global_rank or self.whole() is None, "the gathered state is kept"

    path = folder / "files" / "one.ckpt"
    trainer = fit(Saves(), ours(True), max_steps=1)
    if rank() == 0:
        before = path.read_bytes()
        with pytest.raises(TypeError, match="pickle"):
            trainer.strategy.save_checkpoint({"unfit": (each for each in ())}, path)
        assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
        torch.save({"code": Path()}, other := folder / "code.ckpt")
        with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
            trainer.strategy.load_checkpoint(other, weights_only=None)
        trainer.strategy.save_checkpoint({"epoch": 3}, "memory://one.ckpt")
        assert trainer.strategy.load_checkpoint("memory://one.ckpt", weights_only=True) == {"epoch": 3}
    plugin = Mock(CheckpointIO)
    fit(Module(), ours(True, checkpoint_io=plugin), max_steps=1).save_checkpoint(path)
    assert plugin.save_checkpoint.call_count == (rank() == 0)


class Watching(Module):
    """Reads gradients on one rank alone."""

    def on_before_optimizer_step(self, optimizer):
        if self.global_rank == 0:
            self.seen.append(grad_norm(self, 2))


class Editing(Module):
    def on_after_backward(self):
        self.stack.layers[0].weight.grad.mul_(3)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.seen.append(nn.utils.clip_grad_norm_(self.parameters(), 0.05))


class ClipsByMaximum(Precision):
    def clip_grad_by_norm(self, optimizer, clip_val):
        nn.utils.clip_grad_norm_(self.main_params(optimizer), clip_val, torch.inf)


class Overflowing:
    def training_step(self, x):
        overflows = self.global_rank == 1 and self.global_step == 1
        with torch.autocast("cpu", enabled=False):
            loss = super().training_step(x)
        return loss + self.stack.layers[0].bias[0] * (torch.inf if overflows else 0)

    def on_train_batch_end(self, *arguments):
        self.seen.append(self.trainer.precision_plugin.scaler.get_scale())


class Scaled(Overflowing, Module):
    pass


class ScaledAndWatching(Overflowing, Watching):
    pass


class ScaledOwn(Overflowing, OwnOptimizer):
    pass


def check_gradients():
    expected = assert_like_stock(Watching, [True, WEIGHTS], lambda: CLIPPED)
    assert all(norms["grad_2.0_norm_total"] > 0.05 for norms in expected.seen), "the clip does nothing"
    assert_like_stock(Editing, ["optim_grads"])
    assert_like_stock(
        Module, [True, WEIGHTS], lambda: {"gradient_clip_val": 0.003, "gradient_clip_algorithm": "value"}
    )
    assert_like_stock(Module, [True], lambda: {"plugins": [ClipsByMaximum()], "gradient_clip_val": 0.003})
    assert_like_stock(Module, [True], lambda: {"precision": "bf16-mixed"} | CLIPPED, rtol=0, atol=2e-3)

    def scaled():
        scaler = torch.amp.GradScaler("cpu", 1024.0, growth_interval=2)
        return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]} | CLIPPED

    assert 512 in assert_like_stock(Scaled, [True, WEIGHTS], scaled).seen
    assert_like_stock(ScaledOwn, [None], scaled)
    assert_like_stock(ScaledAndWatching, [True], scaled, rtol=1e-4, atol=1e-5, equal_nan=True)


class Adversaries(Module):
    """Two optimizers that take turns, with accumulation and a clip by hand."""

    def __init__(self):
        super().__init__()
        self.critic, self.automatic_optimization = Stack(2, seed=1), False

    def training_step(self, x, index):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            with optimizer.toggle_model(sync_grad=index % 2 == 1):
                self.manual_backward(sign * loss_of(self.critic(self.stack(x)) - x))
                if index % 2:
                    self.clip_gradients(optimizer, 0.02, "norm")
                    optimizer.step()
                    optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.5, momentum=0.9) for part in (self.stack, self.critic)]


class ClipsWithTorch(Module):
    gathers = True

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, x):
        (optimizer := self.optimizers()).zero_grad()
        self.manual_backward(super().training_step(x))
        if self.gathers and isinstance(optimizer, DistributedOptimizer):
            optimizer.gather_gradients()
        self.seen.append(nn.utils.clip_grad_norm_(self.parameters(), 0.05))
        optimizer.step()
        self.lr_schedulers().step()


class Closures(Module):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=2)


class BuiltLate(Module):
    def configure_model(self):
        self.stack = nn.Sequential(Stack(2), nn.BatchNorm1d(8))

    def validation_step(self, x):
        self.seen.append(loss_of(self(x)))

    test_step = validation_step


class Unfreezes(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.stack.layers[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.stack.layers[0], optimizer, lr=0.01)


class AveragesAll(DDPStrategy):
    """The stock DDP never averages a layer that was frozen when it wrapped the model."""

    def _setup_model(self, model):
        frozen = [p.requires_grad_() for p in model.parameters() if not p.requires_grad]
        wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        for parameter in frozen:
            parameter.requires_grad_(False)
        return wrapped


class Plain(Module):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD((p for p in self.parameters() if p.requires_grad), self.lr, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def check_optimizers():
    assert_like_stock(Adversaries, [None, True, WEIGHTS], stock_keywords={"find_unused_parameters": True})
    assert_like_stock(Closures, [None], lambda: {"max_epochs": 1}, rtol=1e-3, atol=1e-4)
    with pytest.raises(UsageError, match="LBFGS"):
        fit(Closures(), ours(True))
    assert_like_stock(ClipsWithTorch, [True, WEIGHTS])
    for shard in (True, WEIGHTS):
        (module := ClipsWithTorch()).gathers = False
        with pytest.raises(UsageError, match="gather_gradients"):
            fit(module, ours(shard))


def check_callbacks(folder):
    def averaging():
        swa = callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=1)
        return {"callbacks": [swa]}

    class Normalised(Plain):
        def __init__(self):
            super().__init__()
            self.stack = nn.Sequential(Stack(2), nn.BatchNorm1d(8))

    assert_like_stock(Normalised, [True], averaging)

    class Validated(Module):
        validation_step = BuiltLate.validation_step

    def moving_average():
        return {"callbacks": [callbacks.EMAWeightAveraging(decay=0.5)], "validate": True}

    assert_like_stock(Validated, [WEIGHTS], moving_average)

    def finetuned(strategy, path):
        fit(Plain(), strategy(), callbacks=[Unfreezes()]).save_checkpoint(path)
        return fitted(Plain, strategy(), ckpt_path=path, callbacks=[Unfreezes()], max_epochs=3)

    expected = finetuned(AveragesAll, folder / "tuned.ckpt")
    assert_same_weights(finetuned(partial(ours, True), folder / "tuned.ckpt"), expected)


def check_other_loops(folder):
    results = []
    for strategy in (DDPStrategy(), ours(True)):
        monitor = callbacks.LearningRateMonitor()
        logger = lightning.pytorch.loggers.CSVLogger(folder, version=0)
        trainer, module = (
            trainer_for(strategy, logger=logger, callbacks=[monitor], default_root_dir=folder),
            BuiltLate(),
        )
        found = Tuner(trainer).lr_find(module, loader(), num_training=4, update_attr=False).results
        trainer.fit(module, loader(), loader())
        trainer.validate(module, loader(), verbose=False)
        trainer.test(module, loader(), verbose=False)
        predicted = trainer.predict(module, loader())
        results.append((found, monitor.lrs, module.seen, predicted, module.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def check_stages():
    """Each stage changes the model, and trains it with the same Trainer."""

    def add_head(module):
        module.stack.layers.append(nn.Linear(8, 8))

    def add_lora(module):
        module.stack = peft.get_peft_model(module.stack, peft.LoraConfig(r=2, target_modules=["layers.1"]))

    def train(strategy):
        trainer, module = trainer_for(strategy), Module()
        for epochs, change in enumerate((id, add_head, add_lora), 1):
            torch.manual_seed(rank())
            change(module)
            trainer.fit_loop.max_epochs = epochs
            trainer.fit(module, loader())
        return module

    expected = train(DDPStrategy())
    for shard in (None, WEIGHTS):
        assert_same_weights(train(ours(shard)), expected)

    class Grows(Module):
        def on_train_start(self):
            add_head(self)

    with pytest.raises(GradslabError, match="was added after the model was wrapped"):
        fit(Grows(), ours())


class OnCpuToo(DDPStrategy):
    """The stock strategy registers hooks only under CUDA."""

    def _register_ddp_hooks(self):
        wrapper = self._ddp_comm_wrapper or (lambda hook: hook)
        self.model.register_comm_hook(self._ddp_comm_state, wrapper(self._ddp_comm_hook))


def check_options():
    def halved(hook):
        def wrapped(state, bucket):
            bucket.buffer().div_(2)
            return hook(state, bucket)

        return wrapped

    def local_sgd():
        state = post_localSGD_hook.PostLocalSGDState(None, alone, start_localSGD_iter=2)
        return {
            "ddp_comm_state": state,
            "ddp_comm_hook": post_localSGD_hook.post_localSGD_hook,
            "model_averaging_period": 3,
        }

    alone, _ = dist.new_subgroups(1)
    wrapped = partial(dict, ddp_comm_hook=default_hooks.allreduce_hook, ddp_comm_wrapper=halved)
    for keywords, shards in ((wrapped, (True,)), (local_sgd, (None,))):
        expected = fitted(Plain, OnCpuToo(**keywords()))
        for shard in shards:
            assert_same_weights(fitted(Plain, ours(shard, **keywords())), expected)
    with pytest.raises(UsageError, match="Post-local SGD"):
        ours(True, **local_sgd())
    for keywords, text in (({"shrad": True}, "no option shrad"), ({"shard": "zero"}, "shard is 'zero'")):
        with pytest.raises(UsageError, match=text):
            GradslabStrategy(**keywords)

    class Old(Steps, pytorch_lightning.LightningModule):
        pass

    expected = fitted(Module, DDPStrategy(), **CLIPPED)
    torchs = {"static_graph": True, "gradient_as_bucket_view": True, "skip_all_reduce_unused_params": True}
    for kind, package, strategy in (
        (Module, lightning, "gradslab"),
        (Module, lightning, GradslabStrategy(sharding_strategy="optim_grads", **torchs)),
        (Old, pytorch_lightning, "gradslab_shard"),
        (Old, pytorch_lightning, ours(True)),
    ):
        trainer = fit(module := kind(), strategy, package=package, **CLIPPED)
        assert_same_weights(module, expected)
        assert isinstance(trainer.strategy, GradslabStrategy)
    spawned = pickle.loads(pickle.dumps(trainer_for(ours(True, start_method="spawn"), pytorch_lightning)))
    assert type(spawned.strategy) is type(trainer.strategy) and spawned.strategy.shard
    with pytest.raises(UsageError, match=r"Derive it from .*PytorchLightningStrategy"):
        trainer_for(type("Mine", (GradslabStrategy,), {})(), pytorch_lightning)

    class Idle(Module):
        def configure_optimizers(self):
            return None

    assert_same_weights(fitted(Idle, ours(True)), Module())


def check_compiled():
    expected = fitted(Plain, DDPStrategy(), **CLIPPED)
    fit(torch.compile(module := Plain(), backend="eager"), ours(True), **CLIPPED)
    assert_same_weights(module, expected)


def check_exceptions(folder):
    """The program's own exception comes out. If all ranks had it, they can save."""

    class Fails(Module):
        def on_train_batch_start(self, x, index):
            if index == 2 and self.global_rank in failing:
                raise ValueError("the program's")

    failing, expected = range(ranks()), fitted(Module, DDPStrategy(), max_steps=2)
    trainer = trainer_for(ours(WEIGHTS))
    with pytest.raises(ValueError, match="the program's"):
        trainer.fit(module := Fails(), loader())
    assert_same_weights(copy.deepcopy(module), expected)
    trainer.save_checkpoint(folder / "rescued.ckpt")
    failing = [0]
    with pytest.raises(ValueError if rank() == 0 else GradslabError):
        fit(Fails(), ours(WEIGHTS))
