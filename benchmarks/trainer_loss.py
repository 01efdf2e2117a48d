"""The output layer and its loss with 128k ids and 4,096 tokens, beside whole fp32 logits under autograd.

    python benchmarks/trainer_loss.py [--device cuda] [--dtype bf16] [--hidden 512] [--rounds 5] [--compile]

A pass is forward and backward under LocalDDP, as in the trainer. Its peak is the allocator's, beyond the
weight and the gradient buffer. The exit status is 1 if the gradients differ or the peak is above a quarter.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from gradslab import LocalDDP, init
from gradslab.trainer.model.layers import linear
from gradslab.trainer.model.loss import OutputLoss, Targets
from gradslab.trainer.model.precision import DTYPES, needs_widening

IDS, TOKENS = 131072, 4096
WAYS = ("whole logits", "trainer")


class Output(torch.nn.Module):
    def __init__(self, hidden: int, widen: bool, compiled: bool) -> None:
        super().__init__()
        self.layer, self.loss = linear(hidden, IDS, False, widen), OutputLoss(0, widen, compiled)

    def forward(self, x: torch.Tensor, labels: torch.Tensor, name: str) -> torch.Tensor:
        if name == "trainer":
            return self.loss(x, self.layer, Targets(labels))
        return F.cross_entropy(self.layer(x).float(), labels, reduction="sum")


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    if device.type != "cpu":
        before = torch.accelerator.memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
        work()
        return torch.accelerator.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        work()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(changes, key=lambda event: event.start_ns())))


def seconds(work: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """By the clock, and of the CPU."""
    finish = torch.accelerator.synchronize if device.type != "cpu" else lambda: None
    finish()
    start = time.perf_counter(), time.process_time()
    work()
    finish()
    return time.perf_counter() - start[0], time.process_time() - start[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument("--hidden", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5, help="0 measures only the memory")
    parser.add_argument("--compile", action="store_true", help="the trainer's loss, as under its --compile")
    options = parser.parse_args()
    world, dtype = init(options.device), DTYPES[options.dtype]
    device = world.device
    torch.manual_seed(0)
    module = Output(options.hidden, needs_widening(options.dtype, device), options.compile)
    model = LocalDDP(module.to(device, dtype), accumulate_allreduce_grads_in_fp32=True)
    x = torch.randn(TOKENS, options.hidden).to(device, dtype).requires_grad_()
    labels = torch.randint(IDS, (TOKENS,)).to(device)

    def run(name: str) -> None:
        model.zero_grad()
        x.grad = None
        model(x, labels, name).backward()

    if options.compile or device.type != "cpu":  # compiling, and the libraries' work space
        run("trainer")
    peaks, gradients = {}, []
    for name in WAYS:
        peaks[name] = peak_bytes(lambda name=name: run(name), device)
        gradients.append([x.grad.float(), module.layer.weight.grad.clone()])
    error = max(
        float((ours - theirs).norm() / theirs.norm()) for theirs, ours in zip(*gradients, strict=True)
    )
    times = {name: [] for name in WAYS}
    for _, name in itertools.product(range(options.rounds), WAYS):
        times[name].append(seconds(lambda name=name: run(name), device))
    print(
        f"{options.dtype} on {device.type}, hidden size {options.hidden}; the gradients differ by {error:.1e}"
    )
    for name, peak in peaks.items():
        line = f"{name:<14}{peak / 2**20:>7.0f} MiB {peak / peaks['whole logits']:>6.3f}"
        if times[name]:
            clock, cpu = ([1e3 * each for each in column] for column in zip(*times[name], strict=True))
            line += f"{statistics.median(clock):>10.1f} ms ({min(clock):.1f}-{max(clock):.1f})"
            line += f", {statistics.median(cpu):.1f} ms of CPU"
        print(line)
    world.close()
    same = error < (1e-4 if dtype == torch.float32 else 1e-2)
    return int(not same or peaks["trainer"] > peaks["whole logits"] / 4)


if __name__ == "__main__":
    raise SystemExit(main())
