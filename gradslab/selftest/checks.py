"""The checks. All ranks run each one, and judge only once they have nothing more to exchange."""

import statistics
import tempfile
import time
import warnings
import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from gradslab import LossScale, World, load_checkpoint, save_checkpoint
from gradslab.bench.contenders import BUILDERS
from gradslab.bench.models import GPT, SEQUENCE, VOCABULARY
from gradslab.selftest.table import FAILED, OK, SKIPPED
from gradslab.selftest.training import Mode, Model, Replica, flat_weights, train_plainly

Outcome = tuple[str, str]
"""A verdict and its detail."""

STEPS = range(8)
MODES = {
    "stock-optimizer": Mode("LocalDDP with torch's AdamW", 1e-3, optimizer=None),
    "torch-ddp": Mode("torch DDP with our optimizer", 1e-3, optimizer={"shard": False}, torch_ddp=True),
    "fp32": Mode("sharded", 1e-3),
    "autocast": Mode("sharded, bf16 products", 0.03, autocast=True),
    "bf16": Mode("sharded, fp32 masters", 0.03, torch.bfloat16),
    "bf16-unsharded": Mode("fp32 masters", 0.03, torch.bfloat16, {"shard": False}),
    "bf16-reuse": Mode("sharded, reuse_fp32_param", 0.03, torch.bfloat16, {"reuse_fp32_param": True}),
    "fp16": Mode("sharded, dynamic scale", 0.01, torch.float16, {"loss_scale": LossScale(2**10, window=3)}),
    "int8": Mode("sharded, compressed gradients", 0.03, compression="int8"),
    "zero2": Mode("optim_grads", 1e-3, strategy="optim_grads"),
    "zero3": Mode("optim_grads_params", 1e-3, strategy="optim_grads_params"),
    "zero3-bf16": Mode(
        "optim_grads_params, fp32 masters", 0.03, torch.bfloat16, strategy="optim_grads_params"
    ),
}


@dataclass(frozen=True)
class Setting:
    world: World
    folder: str | None
    """Where every host can read and write."""
    shares_device: bool


def _judge(passed: bool, detail: str) -> Outcome:
    return OK if passed else FAILED, detail


def _compare(mode: Mode, world: World, weights: torch.Tensor, steps: list[int]) -> Outcome:
    if len(set(world.all_gather_json(zlib.crc32(weights.numpy().tobytes())))) > 1:
        return FAILED, "the ranks' weights differ"
    expected = train_plainly(steps, world.size)
    error = float((weights - expected).norm() / (expected - flat_weights(Model())).norm())
    return _judge(error < mode.tolerance, f"{error:.1e} from one process (limit {mode.tolerance:g})")


def check_mode(mode: Mode, setting: Setting) -> Outcome:
    world = setting.world
    if mode.compression and world.size == 1:
        return SKIPPED, "one rank sends nothing"
    if mode.compression and world.backend == "gloo" and world.device.type != "cpu":
        return SKIPPED, f"gloo cannot send and receive on {world.device.type}"
    verdict, detail = _compare(mode, world, Replica(mode, world).train(STEPS), list(STEPS))
    return verdict, f"{mode.summary}: {detail}"


def check_nan(setting: Setting) -> Outcome:
    world, bad_step, culprit = setting.world, 3, setting.world.size - 1
    replica = Replica(MODES["bf16"], world)
    replica.train(STEPS[:bad_step])
    replica.step(replica.batch(bad_step) * (torch.nan if world.rank == culprit else 1))
    outcome = replica.optimizer.last_step
    named = outcome.skipped and (world.size == 1 or outcome.nonfinite_ranks == (culprit,))
    weights = replica.train(STEPS[bad_step + 1 :])
    verdict, detail = _compare(MODES["bf16"], world, weights, [step for step in STEPS if step != bad_step])
    if not named:
        return FAILED, f"after a NaN on rank {culprit}, the step gave {outcome}"
    return verdict, f"a NaN on rank {culprit} skips the step: {detail}"


def check_resume(setting: Setting) -> Outcome:
    world, differing = setting.world, []
    if setting.folder is None and world.local_size < world.size:
        return SKIPPED, "give --folder a directory that all hosts share"
    with ExitStack() as stack:
        made = stack.enter_context(tempfile.TemporaryDirectory(dir=setting.folder)) if world.rank == 0 else ""
        folder = Path(world.all_gather_json(made)[0])
        for name in ("fp32", "bf16-reuse", "fp16", "zero3-bf16"):
            unbroken = Replica(MODES[name], world, dropout=0.2)
            unbroken.train(STEPS[:4])
            saving = save_checkpoint(
                folder / name, unbroken.model, unbroken.optimizer, iteration=4, asynchronous=True
            )
            expected = unbroken.train(STEPS[4:])
            saving.wait()
            resumed = Replica(MODES[name], world, seed=1, dropout=0.2)
            load_checkpoint(folder / name, resumed.model, resumed.optimizer)
            if not torch.equal(resumed.train(STEPS[4:]), expected):
                differing.append(name)
        world.barrier()
    if differing:
        return FAILED, f"a resumed run differs from an unbroken one in {', '.join(differing)}"
    return OK, "saved in the background, loaded and went on bit for bit, with dropout"


def _waits_in(work: Callable[[], object], set_mode: Callable[[str], None]) -> Counter[str]:
    """How often each line waited for the device."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        set_mode("warn")
        try:
            work()
        finally:
            set_mode("default")
    waits = (each for each in caught if "called a synchronizing" in str(each.message))
    return Counter(f"{'/'.join(Path(each.filename).parts[-2:])}:{each.lineno}" for each in waits)


def _adamw_can_skip(device: torch.device) -> bool:
    weight = torch.nn.Parameter(torch.zeros(1, device=device))
    weight.grad = torch.ones_like(weight)
    try:
        optimizer = torch.optim.AdamW([weight], fused=True)
        vars(optimizer).update(grad_scale=None, found_inf=torch.ones((), device=device))
        optimizer.step()
    except RuntimeError:
        return False
    return weight.item() == 0


def check_waits(setting: Setting) -> Outcome:
    world = setting.world
    if world.device.type == "cpu":
        return SKIPPED, "on the CPU there is no device to wait for"
    if world.backend == "gloo":
        return SKIPPED, "gloo itself waits for the device"
    set_mode = getattr(torch.get_device_module(world.device), "set_sync_debug_mode", None)
    if set_mode is None or not _waits_in(torch.ones(1, device=world.device).item, set_mode):
        return SKIPPED, f"torch.{world.device.type} cannot report waits"
    allowed, found = int(not _adamw_can_skip(world.device)), {}
    for name in ("fp32", "bf16", "bf16-unsharded", "bf16-reuse", "fp16", "zero2", "zero3-bf16"):
        replica = Replica(MODES[name], world)
        replica.train(STEPS[:3])
        found[name] = _waits_in(partial(replica.step, replica.batch(3)), set_mode)
        replica.optimizer.synchronize()
    name, waits = max(found.items(), key=lambda pair: pair[1].total())
    if waits.total() > allowed:
        return FAILED, f"{waits.total()} in a step in {name}, at {', '.join(waits)}"
    reason = "; this device's AdamW cannot skip a step, so one is allowed" if allowed else ""
    return OK, f"at most {waits.total()} in a step, in {len(found)} modes{reason}"


def check_speed(setting: Setting) -> Outcome:
    """Only reports: a busy machine is no fault of the library's."""
    world, steps = setting.world, 3
    batches = [torch.randint(VOCABULARY, (2, SEQUENCE + 1)).to(world.device)]
    contenders = [BUILDERS[name](GPT(2, 128).to(world.device), batches) for name in ("sharded", "torch-25")]
    seconds: list[list[float]] = [[], []]
    for _ in range(4):
        for contender, turns in zip(contenders, seconds, strict=True):
            world.barrier()
            start = time.perf_counter()
            for _ in range(steps):
                contender.step(batches)
            contender.finish()
            if world.device.type != "cpu":
                torch.accelerator.synchronize()
            turns.append(max(world.all_gather_json(time.perf_counter() - start)))
    ours, theirs = (1e3 * statistics.median(turns[1:]) / steps for turns in seconds)
    caveat = "; ranks share a device, so this says little" if setting.shares_device else ""
    return OK, f"a small GPT's step takes {ours:.1f} ms, and {theirs:.1f} ms with torch DDP{caveat}"


CHECKS: dict[str, Callable[[Setting], Outcome]] = {
    **{name: partial(check_mode, mode) for name, mode in MODES.items()},
    "nan": check_nan,
    "resume": check_resume,
    "waits": check_waits,
    "speed": check_speed,
}
