"""Accelerate on 3 ranks, against the same script with its stock DDP."""

import copy
import gc
import io
import os
import re
import signal
import time
import warnings
from datetime import timedelta
from importlib.util import find_spec
from itertools import chain

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import gradslab
from gradslab.ddp.handle import reducer_of
from gradslab.integrations.accelerate import use_gradslab
from tests.core.support import TINY_BUCKETS, Stack, assert_same_weights, batch, loss_of, rank
from tests.ranks import Job, run_ranks

pytestmark = pytest.mark.skipif(not find_spec("accelerate"), reason="Accelerate is not installed")

STOCK = "torch's DDP"
SHARDINGS = True, "optim_grads", "optim_grads_params"


def new_accelerator(shard, kind=None, options=(), **settings):
    from accelerate import Accelerator

    accelerator = (kind or Accelerator)(cpu=True, **settings)
    return accelerator if shard is STOCK else use_gradslab(accelerator, shard=shard, **dict(options))


def adamw(parameters, **settings):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, **settings)  # so that a wrong scale shows


def reductions(model):
    return reducer_of(model)._reducer.queue.nonfinite.reductions


def fit(accelerator, model, optimizers, steps=range(3), clip=None, scheduler=None, models=None):
    """Returns the norms."""
    norms, models = [], models or [model]
    for step in steps:
        for micro in range(accelerator.gradient_accumulation_steps):
            with accelerator.accumulate(*models):
                loss = loss_of(model(batch(rank(), 2 * step + micro)))
                overflows = accelerator.scaler is not None and step == 1 and rank() == 1
                accelerator.backward(loss * torch.inf if overflows else loss)
                if clip is not None:
                    clip()
                elif accelerator.sync_gradients:
                    parameters = dict.fromkeys(chain.from_iterable(each.parameters() for each in models))
                    norms.append(accelerator.clip_grad_norm_(parameters, 0.02))
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                if scheduler is not None:
                    scheduler.step()
    return norms


def assert_like_stock(script, shardings=(False, *SHARDINGS), **tolerances):
    """`script(shard)` returns a model, and perhaps numbers."""
    expected, *wanted = script(STOCK)
    for shard in shardings:
        model, *seen = script(shard)
        gradslab.detach(model)
        assert_same_weights(model, expected, **tolerances)
        torch.testing.assert_close(seen, wanted, equal_nan=True, check_dtype=False, **tolerances)


def check_resuming(folder):
    def start(shard, seed=0, **settings):
        accelerator, module = (
            new_accelerator(shard, gradient_accumulation_steps=2, **settings),
            Stack(seed=seed),
        )
        optimizer = adamw(module.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        optimizer, model, scheduler = accelerator.prepare(optimizer, module, scheduler)
        assert (model is module) == (shard is not STOCK)
        assert isinstance(optimizer.optimizer, gradslab.DistributedOptimizer) == (shard in SHARDINGS)
        return accelerator, model, optimizer, scheduler

    accelerator, expected, optimizer, scheduler = start(STOCK)
    wanted = fit(accelerator, expected, [optimizer], range(4), scheduler=scheduler)
    runs = (False, STOCK), (True, True), ("optim_grads", STOCK), (STOCK, "optim_grads"), (SHARDINGS[2],) * 2
    for number, (first, second) in enumerate(runs):
        accelerator, model, optimizer, scheduler = start(first)
        norms = fit(accelerator, model, [optimizer], range(2), scheduler=scheduler)
        assert first not in (False, True) or reductions(model) == 2
        accelerator.project_configuration.save_on_each_node = second is True
        path = accelerator.save_state(folder / str(number))
        accelerator.save_model(model, path / "alone")
        accelerator.wait_for_everyone()
        state = accelerator.get_state_dict(model)
        assert list(state) == list(Stack().state_dict())
        torch.testing.assert_close(safetensors.torch.load_file(path / "alone/model.safetensors"), state)
        saved = torch.load(path / "optimizer.bin", weights_only=True)
        torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"])
        assert_pickles_plainly(accelerator.unwrap_model(model))
        accelerator, model, optimizer, scheduler = start(second, seed=1)
        accelerator.load_state(path)
        norms += fit(accelerator, model, [optimizer], range(2, 4), scheduler=scheduler)
        torch.testing.assert_close(norms, wanted)
        assert_same_weights(model, expected)


def assert_pickles_plainly(model):
    torch.save(model, file := io.BytesIO())
    assert b"gradslab" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    return loaded


def give_scaler(accelerator):
    """Accelerate makes none on a CPU. Returns what to call after `prepare`, so that forward stays in fp32."""
    accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    accelerator.__class__ = type("Scaling", (type(accelerator),), {"mixed_precision": "fp16"})
    return lambda: setattr(accelerator, "native_amp", True)


def check_scaler_and_own_optimizer():
    for fused in (None, True):  # under a fused one, Accelerate's scheduler goes on in a skipped step

        def scaled(shard, fused=fused):
            accelerator, model = new_accelerator(shard), Stack()
            switch_on = give_scaler(accelerator)
            optimizer = adamw(model.parameters(), fused=fused)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
            switch_on()
            norms = fit(accelerator, model, [optimizer], range(4), scheduler=scheduler)
            return model, norms[2:], accelerator.scaler.get_scale(), scheduler.get_last_lr()

        assert_like_stock(scaled, SHARDINGS[::2])

    def own(shard):
        accelerator = new_accelerator(shard)
        model = accelerator.prepare(Stack())
        optimizer = adamw(model.parameters())
        if shard is not STOCK:
            optimizer = gradslab.DistributedOptimizer(model, optimizer)
        optimizer = accelerator.prepare(optimizer)
        norms = fit(accelerator, model, [optimizer])
        accelerator.clear()
        model, optimizer = accelerator.prepare(model, optimizer)
        return model, norms + fit(accelerator, model, [optimizer])

    assert_like_stock(own, [None, "optim_grads"])


def check_other_clips():
    clips = (
        lambda a, model: a.clip_grad_value_(model.parameters(), 2e-3),
        lambda a, model: a.clip_grad_norm_(list(model.parameters())[2:5], 0.01, torch.inf),
        lambda a, model: a.clip_grad_norm_(model.parameters(), 0.02, 1),
    )
    for clip in clips:

        def script(shard, clip=clip):
            accelerator, model = new_accelerator(shard, gradient_accumulation_steps=2), Stack()
            halves = adamw(model.layers[:2].parameters()), torch.optim.SGD(model.layers[2:].parameters(), 1.0)
            model, *optimizers = accelerator.prepare(model, *halves)
            # Also between the micro-batches, as careless scripts do.
            return model, fit(accelerator, model, optimizers, clip=lambda: clip(accelerator, model))

        assert_like_stock(script, [True])


def check_several_models():
    def apart(shard, together):
        accelerator, pair = new_accelerator(shard, gradient_accumulation_steps=2), [Stack(), Stack(seed=1)]
        groups = [chain(*(m.parameters() for m in pair))] if together else [m.parameters() for m in pair]
        pair = [accelerator.prepare(each) for each in pair]
        optimizers = [accelerator.prepare(adamw(group)) for group in groups]
        model = nn.Sequential(*pair)
        return model, fit(accelerator, model, optimizers, models=pair)

    assert_like_stock(lambda shard: apart(shard, together=True))
    assert_like_stock(lambda shard: apart(shard, together=False), [True])

    def sharing(shard):
        accelerator, body = new_accelerator(shard), Stack()
        pair = [nn.Sequential(body, Stack(1, seed=seed)) for seed in (1, 2)]
        whole = nn.Sequential(*pair)
        if shard is STOCK:  # whose two wrappers would both reduce the body
            model, optimizer = accelerator.prepare(whole, adamw(whole.parameters()))
            return model, fit(accelerator, model, [optimizer])
        _, first = accelerator.prepare(pair[0], adamw(pair[0].parameters()))
        _, second = accelerator.prepare(pair[1], adamw(pair[1][1].parameters()))
        return whole, fit(accelerator, whole, [first, second], models=pair)

    assert_like_stock(sharing)

    def thawed(shard):
        accelerator, module, teacher = new_accelerator(shard), Stack(), Stack().requires_grad_(False)
        assert shard is STOCK or reducer_of(accelerator.prepare(teacher)) is None
        model = accelerator.prepare(module.requires_grad_(shard is STOCK))
        optimizer = accelerator.prepare(adamw(module.parameters()))
        return model.requires_grad_(), fit(accelerator, model, [optimizer])

    assert_like_stock(thawed, [False, True])

    def adversaries(shard):
        accelerator, pair = new_accelerator(shard), [Stack(2), Stack(2, seed=1)]
        *optimizers, generator, critic = accelerator.prepare(*(adamw(m.parameters()) for m in pair), *pair)
        for step in range(4):
            optimizers[step % 2].zero_grad()
            fake = generator(batch(rank(), step))
            accelerator.backward(loss_of(critic(fake.detach())) if step % 2 else -loss_of(critic(fake)))
            accelerator.clip_grad_norm_(pair[step % 2].parameters(), 0.02)
            optimizers[step % 2].step()
        return (nn.Sequential(generator, critic),)

    assert_like_stock(adversaries, [True])


def check_second_stages():
    def script(shard, frees):
        accelerator, body = new_accelerator(shard), Stack()
        first = nn.Sequential(body, Stack(1, seed=1))
        model, optimizer = accelerator.prepare(first, adamw(first.parameters()))
        fit(accelerator, model, [optimizer])
        for stage in (nn.Sequential(body, Stack(1, seed=2 + rank())), body):
            body.layers.append(nn.Linear(8, 8))
            if frees or shard is STOCK:
                del model, optimizer
                accelerator.free_memory()
            model, optimizer = accelerator.prepare(stage, adamw(stage.parameters()))
            norms = fit(accelerator, model, [optimizer])
        return model, norms

    assert_like_stock(lambda shard: script(shard, frees=False))
    assert_like_stock(lambda shard: script(shard, frees=True), [SHARDINGS[2]])
    accelerator = new_accelerator(None)
    model = accelerator.prepare(Stack())
    model.accelerator = accelerator
    assert assert_pickles_plainly(model).accelerator.num_processes == 3
    again = new_accelerator(None).prepare(copy.deepcopy(model))
    with again.no_sync():
        loss_of(again(batch(rank()))).backward()
    assert reductions(again) == 0
    alone = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="copy of a prepared model.*each rank trains alone"):
        fit(accelerator, alone, [adamw(alone.parameters())], range(1))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*copy of a prepared model")
        alone = accelerator.prepare(copy.deepcopy(model))
        fit(accelerator, alone, [adamw(alone.parameters())])
    with pytest.raises(gradslab.UsageError, match="by gradslab and by torch's DDP"):
        new_accelerator(STOCK).prepare(model, device_placement=[False])(batch(rank()))
    gradslab.detach(model)
    assert isinstance(new_accelerator(STOCK).prepare(model), nn.parallel.DistributedDataParallel)


def check_sync_controls():
    from accelerate import Accelerator
    from accelerate.local_sgd import LocalSGD

    def triggered(shard):
        accelerator, model = new_accelerator(shard), Stack()
        model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
        with accelerator.no_sync(model):
            losses = [loss_of(model(batch(rank(), step))) for step in range(2)]
            accelerator.backward(losses[0])
            with accelerator.trigger_sync_in_backward(model):
                accelerator.backward(losses[1])
        optimizer.step()
        return (model,)

    assert_like_stock(triggered, [False])

    class Joining(Accelerator):
        """Accelerate joins only on accelerators."""

        joins = False
        multi_device = property(lambda self: self.joins)

    def uneven(shard):
        accelerator, model = new_accelerator(shard, Joining), Stack()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
        accelerator.joins = True
        with accelerator.join_uneven_inputs([model], even_batches=False):
            fit(accelerator, model, [optimizer], range(1 + rank()))
        return (model,)

    assert_like_stock(uneven)

    def local(shard):
        accelerator, model = new_accelerator(shard), Stack()
        model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
        with LocalSGD(accelerator, model, 2) as averaging:
            for step in range(4):
                fit(accelerator, model, [optimizer], [step])
                averaging.step()
        return (model,)

    assert_like_stock(local, [False])


def check_handlers():
    from accelerate.utils import DDPCommunicationHookType as Hook
    from accelerate.utils import DistributedDataParallelKwargs as Kwargs

    def script(shard, depth=0, **settings):
        accelerator = new_accelerator(shard, kwargs_handlers=[Kwargs(**settings)])
        model = nn.Sequential(Stack(depth), nn.Linear(8, 64, bias=False))
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 10.0))
        fit(accelerator, model, [optimizer], range(4))
        return (model,)

    power = {"comm_state_option": {"start_powerSGD_iter": 2}}
    for settings, limit in (
        ({"comm_hook": Hook.POWER_SGD, **power}, 1e-5),
        ({"comm_hook": Hook.POWER_SGD, "comm_wrapper": Hook.FP16, **power}, 1e-3),
        ({"comm_hook": Hook.FP16}, 1e-3),
    ):
        assert_like_stock(lambda shard, s=settings: script(shard, **s), [False, True], rtol=0, atol=limit)
    (model,) = script(None, 8, comm_hook=Hook.POWER_SGD, bucket_cap_mb=TINY_BUCKETS, **power)
    reducer_of(model).check_replicas()
    (model,) = script(None, bucket_cap_mb=3, broadcast_buffers=False, static_graph=True, comm_hook=Hook.FP16)
    options = reducer_of(model).options
    assert (options.bucket_cap_mb, options.broadcast_buffers, options.static_graph) == (3, False, True)
    assert options.compression == "fp16"


def check_refusals():
    def refused(text, error=gradslab.UsageError):
        return pytest.raises(error, match=text)

    with refused("shard is 'zero3'. Use one of"):
        new_accelerator("zero3")
    with refused("contradicts"):
        new_accelerator(False, options={"sharding_strategy": "optim_grads"})
    accelerator = new_accelerator(STOCK)
    accelerator.prepare(Stack())
    with refused("before prepare"):
        use_gradslab(accelerator)
    gradslab.attach(body := Stack())
    with refused("attached or wrapped already, and the others"):
        new_accelerator(None).prepare(nn.Sequential(body, Stack()))
    with refused("without sharding_strategy='optim_grads'"):
        new_accelerator("optim_grads").prepare(body)
    with refused("not in the wrapped model"):
        new_accelerator(True).prepare(model := Stack(), adamw([*model.parameters(), nn.Parameter(batch(0))]))
    model, optimizer = new_accelerator(True).prepare(model := Stack(), adamw(model.parameters()))
    gradslab.detach(model)
    with refused("has since been detached"):
        new_accelerator(True).prepare(model, optimizer)
    accelerator, built = new_accelerator(True), adamw((model := Stack()).parameters())
    model, optimizer = accelerator.prepare(model, built)
    with refused("is sharded over the ranks"):
        fit(accelerator, model, [optimizer], clip=lambda: nn.utils.clip_grad_norm_(model.parameters(), 1))
    with refused("AdamW cannot update"):
        built.step()
    accelerator = new_accelerator("optim_grads", gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(model := Stack(), adamw(model.parameters()))
    with refused("Clip under `if accelerator.sync_gradients"):
        fit(accelerator, model, [optimizer], clip=lambda: accelerator.clip_grad_norm_(model.parameters(), 1))
    accelerator = new_accelerator(None)
    model, optimizer = accelerator.prepare(model := Stack(), adamw(model.parameters()))
    optimizer.param_groups[0]["lr"] = 0.1 * rank()
    with refused("differ in lr", gradslab.ReplicaError):
        fit(accelerator, model, [optimizer])


def check_all(folder):
    import accelerate  # noqa: F401

    gc.freeze()  # each stage collects
    check_resuming(folder)
    check_scaler_and_own_optimizer()
    check_other_clips()
    check_several_models()
    check_second_stages()
    check_sync_controls()
    check_handlers()
    check_refusals()
    print("checked")
    accelerator = new_accelerator(True)
    model, optimizer = accelerator.prepare(model := Stack(), adamw(model.parameters()))
    fit(accelerator, model, [optimizer])
    accelerator.wait_for_everyone()
    if rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    fit(accelerator, model, [optimizer])


def test_like_the_stock_ddp_and_then_a_dead_rank_is_named(tmp_path):
    with Job(3, check_all, tmp_path, start_group=False) as job:
        assert job.wait(200) == [1, -signal.SIGKILL, 1], job.output()
        assert all("checked" in job.stdout(each) for each in range(3)), job.output()
        named = (re.search("rank 1 .* died; last seen at step 3", job.stderr(each)) for each in (0, 2))
        assert all(named), job.output()


def check_on_device(folder):
    from accelerate import Accelerator

    class Simulated(Accelerator):
        device = batch(0).device

    def script(shard):
        for steps in (range(2), range(2, 3)):
            accelerator, model = new_accelerator(shard, Simulated), Stack(2, seed=steps[0])
            model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
            if steps[0]:
                accelerator.load_state(folder / str(shard), map_location="cpu")
            norms = fit(accelerator, model, [optimizer], steps)
            if not steps[0]:
                accelerator.save_state(folder / str(shard), safe_serialization=False)
                dist.barrier()
        assert all(parameter.device.type == "sim" for parameter in model.parameters())
        return model, [norm.cpu() for norm in norms]

    assert_like_stock(script, SHARDINGS[::2])


def test_resuming_on_the_simulated_device(tmp_path):
    run_ranks(2, check_on_device, tmp_path, device="sim")


def check_alone():
    def script(shard):
        accelerator, model = new_accelerator(shard), Stack()
        model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
        assert (reducer_of(model) is not None) == (shard is not STOCK and dist.is_initialized())
        return model, fit(accelerator, model, [optimizer])

    assert_like_stock(script, SHARDINGS[2:])


@pytest.mark.parametrize("start_group", [False, True])
def test_one_process(start_group):
    run_ranks(1, check_alone, start_group=start_group)


def freeze():
    dist.init_process_group("gloo")  # the ranks may be far apart after their imports
    accelerator = new_accelerator(True)
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=5))
    model, optimizer = accelerator.prepare(model := Stack(), adamw(model.parameters()))
    if rank() == 1:
        time.sleep(600)
    fit(accelerator, model, [optimizer])


def test_a_frozen_rank_is_named():
    with Job(2, freeze, start_group=False) as job:
        assert job.wait(ranks=[0]) == [1]
        assert "rank 1 (host" in job.stderr(0) and "is frozen" in job.stderr(0), job.output()
