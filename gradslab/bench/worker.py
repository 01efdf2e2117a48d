"""One rank of a benchmark. The first rank writes the raw timings."""

import gc
import json
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradslab import LocalDDP, World, init
from gradslab.bench.calibration import calibrate
from gradslab.bench.contenders import BUILDERS, Contender
from gradslab.bench.models import Text, build_model
from gradslab.bench.timing import WARM_UP_STEPS, in_turns, seconds
from gradslab.bench.to_loss import measure_to_loss
from gradslab.bench.trainer import measure_trainer
from gradslab.bench.workloads import Job
from gradslab.optional import require
from gradslab.tensors import round_up


def _bytes_sent(job: Job) -> int:
    if job.interface is None:
        return 0
    psutil = require("psutil", "Counting the bytes on the link")
    return psutil.net_io_counters(pernic=True)[job.interface].bytes_sent


def _train(contender: Contender, batches: list[list[torch.Tensor]], losses: list[torch.Tensor]) -> None:
    losses += [contender.step(step) for step in batches]
    contender.finish()


def _take_turn(
    world: World,
    contender: Contender,
    batches: list[list[torch.Tensor]],
    lead_in: int,
    losses: list[torch.Tensor],
) -> float:
    """Seconds a step, on the slowest rank.

    Where a gather overlaps the next forward, a run pays for its last one only once. A `lead_in` step is not
    timed, and hands the timed ones a gather in flight, as they leave one behind.
    """
    if not lead_in:
        return seconds(world, partial(_train, contender, batches, losses)) / len(batches)
    world.barrier()
    ends = []
    for step in batches:
        losses.append(contender.step(step))
        ends.append(time.perf_counter())
    contender.finish()
    return max(world.all_gather_json(ends[-1] - ends[lead_in - 1])) / (len(batches) - lead_in)


def measure_training(job: Job, world: World) -> dict[str, Any]:
    workload = job.sizes
    text = Text(workload, world.rank, world.device)
    contenders = {
        name: BUILDERS[name](build_model(workload).to(world.device), text.micro_batches(0))
        for name in job.contenders
    }
    rows: dict[str, Any] = {name: {"seconds": [], "link_bytes": 0, "losses": []} for name in contenders}
    for name, contender in contenders.items():
        _train(contender, [text.micro_batches(step) for step in range(WARM_UP_STEPS)], rows[name]["losses"])
    gc.collect()
    gc.freeze()  # or each contender would pay for collecting the others' objects
    names, lead_in = list(contenders), int(workload.link)
    for turn in range(job.rounds):
        for name in in_turns(names, turn):
            steps = lead_in + round_up(job.steps, contenders[name].period)
            batches = [text.micro_batches(WARM_UP_STEPS + turn * steps + step) for step in range(steps)]
            row, before = rows[name], _bytes_sent(job)
            row["seconds"].append(_take_turn(world, contenders[name], batches, lead_in, row["losses"]))
            row["link_bytes"] += (_bytes_sent(job) - before) / (steps * job.rounds)
    for name, row in rows.items():
        row["losses"] = (world.all_sum(torch.stack(row["losses"]).float()) / world.size).tolist()
        row["exact"], row["period"] = contenders[name].exact, contenders[name].period
        if isinstance(model := contenders[name].model, LocalDDP):
            row["setup"] = model.describe()
    module = build_model(workload).to(world.device)
    result = {"parameters": sum(parameter.numel() for parameter in module.parameters()), "contenders": rows}
    if workload.link:
        return result | {"calibration": calibrate(module, text.micro_batches(0)[0], world)}
    return result


def _memory_in_use(device: torch.device) -> int:
    """Proportional set size, which counts a shared page once over the ranks."""
    if device.type != "cpu":
        return torch.accelerator.memory_allocated()
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon:", "Pss_Shmem:")))


def measure_memory(job: Job, world: World) -> dict[str, Any]:
    workload, (name,) = job.sizes, job.contenders
    batches = Text(workload, world.rank, world.device).micro_batches(0)
    small = build_model(replace(workload, layers=1, width=64)).to(world.device)
    _train(BUILDERS[name](small, batches), [batches] * 2, [])  # loads the code that the real run needs
    del small
    gc.collect()
    world.barrier()
    before, samples, done = _memory_in_use(world.device), [0], threading.Event()
    module = build_model(workload).to(world.device)
    parameters, contender = sum(p.numel() for p in module.parameters()), BUILDERS[name](module, batches)
    _train(contender, [batches] * WARM_UP_STEPS, [])

    def sample() -> None:
        while not done.wait(0.002):
            samples.append(_memory_in_use(world.device))

    sampler = threading.Thread(target=sample)
    sampler.start()
    _train(contender, [batches] * job.steps, [])
    done.set()
    sampler.join()
    world.barrier()
    steady = _memory_in_use(world.device)
    rows = world.all_gather_json([steady - before, max(*samples, steady) - before])
    steady_bytes, peak_bytes = map(sum, zip(*rows, strict=True))
    return {
        "parameters": parameters,
        "contenders": {name: {"steady_bytes": steady_bytes, "peak_bytes": peak_bytes}},
    }


def measure_all_reduce(job: Job, world: World) -> dict[str, Any]:
    models: dict[str, LocalDDP] = {
        name: LocalDDP(nn.Linear(1, 1).to(world.device), collective=name)
        for name in ("ring", "shm")
        if name in job.contenders
    }
    rows: dict[str, dict[int, list[float]]] = {name: {} for name in job.contenders}
    for size in (4 << 10, 32 << 10, 256 << 10, 4 << 20, 64 << 20, 256 << 20):
        source, target = (torch.zeros(size // 4, device=world.device) for _ in range(2))
        calls: dict[str, Callable[[], Any]] = {
            "copy": partial(target.copy_, source),
            "gloo": partial(dist.all_reduce, source),
        }
        for name, model in models.items():
            tensor = model.collective.allocate(size // 4, torch.float32, world.device)
            calls[name] = lambda c=model.collective, t=tensor: c.all_reduce(t).wait()  # type: ignore[misc]
        repeats = max(2, min(50, (128 << 20) // size))
        for _ in range(job.rounds + 1):
            for name in job.contenders:
                taken = seconds(world, lambda call=calls[name], n=repeats: [call() for _ in range(n)])  # type: ignore[misc]
                rows[name].setdefault(size, []).append(taken / repeats)
    return {
        "contenders": {name: {size: times[1:] for size, times in row.items()} for name, row in rows.items()}
    }


def main() -> None:
    job = Job(**json.loads(sys.argv[1]))
    torch.set_num_threads(1)
    world = init(job.device)
    measure = {
        "training": measure_training,
        "trainer": measure_trainer,
        "to-loss": measure_to_loss,
        "memory": measure_memory,
        "all-reduce": measure_all_reduce,
    }
    result = measure[job.sizes.kind](job, world)
    if world.rank == 0:
        Path(job.output).write_text(json.dumps(result | {"torch": torch.__version__}))
    world.barrier()
    world.close()


if __name__ == "__main__":
    main()
