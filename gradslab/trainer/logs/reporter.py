"""Hands each event of a run to the console and to the files that want it."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from gradslab.trainer.config.schema import TrainConfig
from gradslab.trainer.logs.console import Console
from gradslab.trainer.logs.lines import Step, evaluation_lines, training_line
from gradslab.trainer.logs.metrics import FORMAT_VERSION, MetricsFile
from gradslab.trainer.logs.scalars import Scalars
from gradslab.trainer.logs.utilization import peak_tflops, utilization
from gradslab.trainer.plan.memory import peak_memory


class Reporter:
    """Writes only on the rank whose console speaks."""

    def __init__(self, config: TrainConfig, device: torch.device, console: Console) -> None:
        self._config, self._device, self._console = config, device, console
        run_dir = config.log.run_dir
        self._metrics = MetricsFile(run_dir, console.notice) if console.speaks and run_dir else None
        self._scalars = Scalars(config, device, console.notice) if console.speaks else None
        self._peak = peak_tflops(config, device)
        self._since_line: list[Step] = []
        self._first_iteration = 1

    def record(self, kind: str, **values: Any) -> None:
        if self._metrics:
            self._metrics.write(kind, **values)

    def start(self, iteration: int, hosts: int, collective: str, memory: dict[str, int]) -> None:
        config, batch, parallel = self._config, self._config.batch, self._config.parallel
        self._first_iteration = iteration + 1
        if config.log.log_throughput and not self._peak:
            self._console.notice("This device's peak is not known. For its utilisation, give --peak-tflops.")
        self.record(
            "run",
            version=FORMAT_VERSION,
            name=config.log.wandb_exp_name or Path(config.log.run_dir or "").resolve().name,
            time=time.time(),
            ranks=batch.ranks,
            hosts=hosts,
            device=self._device.type,
            parameters=config.model.parameters,
            train_iters=batch.train_iters,
            start_iteration=iteration,
            settings={
                "ddp_impl": parallel.ddp_impl,
                "collective": collective,
                "sharded": parallel.shard,
                "sharding_strategy": parallel.sharding_strategy,
                "overlap": parallel.overlap_grad_reduce,
                "compression": (config.diloco or parallel).compression,
                **({"diloco": asdict(config.diloco.schedule)} if config.diloco else {}),
                "dtype": config.compute.dtype,
                "micro_batch_size": batch.micro_batch_size,
                "global_batch_size": batch.sizes.final,
                "micro_batches": batch.micro_batches(batch.sizes.final),
                "seq_length": config.data.seq_length,
                "recompute": config.compute.recompute_granularity,
                "compile": config.compute.compile,
                "tf32": config.compute.tf32,
                "contiguous_buffers": parallel.contiguous,
            },
            memory=memory,
            peak_tflops=self._peak,
            **({} if self._device.type == "cpu" else {"clock": "device"}),
        )

    def line_is_due(self, iteration: int) -> bool:
        first = self._config.dialect.head and iteration == self._first_iteration
        return first or iteration % self._config.log.log_interval == 0

    def figures_are_due(self, iteration: int) -> bool:
        """Whether a line or scalars will show the iteration. The same on all ranks."""
        log = self._config.log
        scalars = bool(log.tensorboard_dir or log.wandb_project)
        return self.line_is_due(iteration) or (scalars and iteration % log.tensorboard_log_interval == 0)

    def step(self, step: Step) -> None:
        if not self._scalars:
            return
        tokens_per_s = step.batch_size * self._config.data.seq_length / step.step_ms * 1000
        mfu = utilization(self._config, tokens_per_s, self._peak)
        self.record(
            "train",
            iteration=step.iteration,
            loss=step.loss,
            lr=step.lr,
            grad_norm=step.grad_norm,
            loss_scale=step.loss_scale,
            skipped=step.skipped,
            step_ms=round(step.step_ms, 3),
            data_ms=round(step.data_ms, 3),
            optimizer_ms=round(step.optimizer_ms, 3),
            tokens_per_s=round(tokens_per_s, 1),
            consumed_samples=step.consumed_samples,
            mfu=mfu,
        )
        self._scalars.step(step, mfu)
        self._since_line.append(step)
        if self.line_is_due(step.iteration):
            self._console.say(training_line(self._config, self._since_line, self._peak))
            self._since_line.clear()
        self._console.advance_bar(step.iteration, step.loss, tokens_per_s)

    def evaluation(self, which: str, iteration: int, consumed_samples: int, loss: float, final: bool) -> None:
        if self._scalars:
            self.record(which, iteration=iteration, loss=loss)
            self._scalars.evaluation(which, iteration, consumed_samples, loss)
            self._console.say(evaluation_lines(self._config, which, iteration, loss, final))

    def end(self, iteration: int) -> None:
        self.record("end", iteration=iteration, peak_memory=peak_memory(self._device))

    def close(self) -> None:
        for sink in (self._scalars, self._metrics):
            if sink:
                sink.close()
