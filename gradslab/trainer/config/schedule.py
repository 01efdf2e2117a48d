"""How the learning rate, the weight decay and the batch size change over a run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_SHARE_LEFT: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done: 2 ** (1 - done) - 1,
    "minus_sqrt": lambda done: 1 - math.sqrt(done),
}


@dataclass(frozen=True)
class Schedule:
    """Megatron's schedule. Every length counts samples; token flags are divided by the sequence length."""

    lr: float
    min_lr: float
    decay_samples: float
    decay_style: str = "linear"
    warmup_samples: float = 0
    warmup_init: float = 0.0
    wsd_decay_samples: float | None = None
    wsd_decay_style: str = "exponential"
    warmup_by_tokens: bool = False
    decay_by_tokens: bool = False
    start_weight_decay: float = 0.0
    end_weight_decay: float = 0.0
    weight_decay_style: str = "constant"
    weight_decay_samples: int = 1

    def rate(self, samples: int, lagged_samples: int = 0) -> float:
        """The rate after `samples` in successful updates.

        AscendSpeed's token flags read another clock, `lagged_samples`: all that was consumed before the
        last successful update.
        """
        elapsed = lagged_samples if self.warmup_by_tokens else samples
        if self.warmup_samples > 0 and elapsed <= self.warmup_samples:
            return self.warmup_init + (self.lr - self.warmup_init) * elapsed / self.warmup_samples
        if self.decay_style == "constant":
            return self.lr
        elapsed = lagged_samples if self.decay_by_tokens else samples
        if elapsed > self.decay_samples:
            return self.min_lr
        if self.decay_style == "inverse-square-root":
            return max(self.min_lr, self.lr * math.sqrt(max(self.warmup_samples, 1) / max(elapsed, 1)))
        start, style = self.warmup_samples, self.decay_style
        if style == "WSD":
            start, style = self.decay_samples - (self.wsd_decay_samples or 1), self.wsd_decay_style
        done = max(0.0, elapsed - start) / (self.decay_samples - start)
        return self.min_lr + (self.lr - self.min_lr) * _SHARE_LEFT[style](done)

    def weight_decay(self, samples: int) -> float:
        if self.weight_decay_style == "constant" or samples > self.weight_decay_samples:
            return self.end_weight_decay
        left = _SHARE_LEFT[self.weight_decay_style](samples / self.weight_decay_samples)
        return self.start_weight_decay + (self.end_weight_decay - self.start_weight_decay) * (1 - left)


@dataclass(frozen=True)
class BatchSizes:
    """The global batch size as a function of the samples consumed."""

    final: int
    ramp: tuple[int, int, int] | None = None
    """First size, increment, and the samples over which it grows."""
    steps: tuple[tuple[int, int], ...] = ()
    """Ascending pairs of a sample threshold and the size from there on."""

    def at(self, consumed: int) -> int:
        if self.steps:
            return next(size for threshold, size in reversed(self.steps) if threshold <= consumed)
        if self.ramp is None or consumed > self.ramp[2] or self.ramp[0] == self.final:
            return self.final
        first, increment, length = self.ramp
        return first + increment * int(consumed / (length / ((self.final - first) // increment)))

    def every_size(self) -> Sequence[int]:
        if self.steps:
            return [size for _, size in self.steps]
        return range(self.ramp[0], self.final + 1, self.ramp[1]) if self.ramp else [self.final]

    def samples(self, iterations: int, consumed: int = 0) -> int:
        """What has been consumed after more `iterations`, without a ramp."""
        for threshold, _ in self.steps:
            size = self.at(consumed)
            taken = min(iterations, max(0, -((consumed - threshold) // size)))
            iterations, consumed = iterations - taken, consumed + taken * size
        return consumed + iterations * self.final

    def iterations(self, samples: int) -> int:
        """The iterations of a run of `samples`."""
        iterations = consumed = 0
        if self.steps:
            ends = [min(threshold, samples) for threshold, _ in self.steps[1:]] + [samples]
            for (_, size), end in zip(self.steps, ends, strict=True):
                taken = max(0, -((consumed - end) // size))
                iterations, consumed = iterations + taken, consumed + taken * size
            return iterations
        while self.ramp and consumed <= self.ramp[2] and consumed + self.at(consumed) <= samples:
            first, increment, length = self.ramp
            size = self.at(consumed)
            grows_at = (size - first + increment) * length // max(self.final - first, increment)
            # One short of the next size, so that `at` alone decides where that starts.
            taken = max(1, (min(grows_at, samples) - consumed) // size - 1)
            iterations, consumed = iterations + taken, consumed + taken * size
        return iterations + (samples - consumed) // self.final
