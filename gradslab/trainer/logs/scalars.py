"""TensorBoard and Weights & Biases, under Megatron's scalar names."""

import os
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from gradslab.errors import UsageError
from gradslab.optional import require
from gradslab.trainer.config.schema import TrainConfig
from gradslab.trainer.logs.lines import Step, perplexity, tflops_per_rank
from gradslab.trainer.plan.memory import memory_scalars


class Scalars:
    def __init__(self, config: TrainConfig, device: torch.device, notify: Callable[[str], None]) -> None:
        self._config, self._device = config, device
        self._board = _open_tensorboard(config.log.tensorboard_dir) if config.log.tensorboard_dir else None
        self._wandb = _open_wandb(config, notify) if config.log.wandb_project else None

    def step(self, step: Step, mfu: float | None) -> None:
        config, log = self._config, self._config.log
        if not (self._board or self._wandb) or step.iteration % log.tensorboard_log_interval:
            return
        twinned = {
            "lm loss": step.loss,
            "learning-rate": step.lr,
            "loss-scale": step.loss_scale if log.log_loss_scale_to_tensorboard else None,
            "grad-norm": None if step.skipped else step.grad_norm,
            "batch-size": step.batch_size
            if config.dialect.head or log.log_batch_size_to_tensorboard
            else None,
            "world-size": config.batch.ranks if log.log_world_size_to_tensorboard else None,
            "num-zeros": step.zero_gradients,
            "params-norm": step.params_norm,
        }
        single: dict[str, float] = {"mfu": mfu} if mfu else {}
        if log.log_timers_to_tensorboard:
            (twinned if config.dialect.grouped_scalars else single)["iteration-time"] = step.step_ms / 1000
        if log.log_throughput:
            single["throughput"] = tflops_per_rank(config, step.batch_size, step.step_ms / 1000)
        if log.log_memory_to_tensorboard:
            single |= memory_scalars(self._device)
        present = {name: value for name, value in twinned.items() if value is not None}
        self._write(present, single, step.iteration, step.consumed_samples)

    def evaluation(self, which: str, iteration: int, consumed_samples: int, loss: float) -> None:
        if which == "test" and not self._config.dialect.grouped_scalars:
            return  # Megatron has no name for it but the validation's.
        name = "lm loss validation" if which == "valid" else "lm loss test"
        values = {name: loss}
        if self._config.log.log_validation_ppl_to_tensorboard:
            values[f"{name} ppl"] = perplexity(loss)
        self._write(values, {}, iteration, consumed_samples)

    def _write(
        self, twinned: dict[str, float], single: dict[str, float], iteration: int, samples: int
    ) -> None:
        if self._wandb:
            self._wandb.log({**twinned, **single, "samples vs steps": samples}, step=iteration)
        if not self._board:
            return
        grouped = self._config.dialect.grouped_scalars
        for name, value in single.items():
            self._board.add_scalar(name, value, iteration)
        for name, value in twinned.items():
            tag = f"{_group(name)}/{name}" if grouped else name
            self._board.add_scalar(tag, value, iteration)
            self._board.add_scalar(f"{tag} vs samples", value, samples)
            if grouped and name != "batch-size":
                self._board.add_scalar(f"{tag} vs tokens", value, samples * self._config.data.seq_length)

    def close(self) -> None:
        if self._board:
            self._board.close()
        if self._wandb:
            self._wandb.finish()


def _group(name: str) -> str:
    return "lm-loss-training" if name == "lm loss" else "lm-loss-validation" if "lm loss" in name else name


def _open_tensorboard(folder: str) -> Any:
    tensorboard = require("torch.utils.tensorboard", "--tensorboard-dir", "tensorboard")
    try:
        os.makedirs(folder, exist_ok=True)
        return tensorboard.SummaryWriter(folder, max_queue=1000, flush_secs=10)
    except OSError as error:
        raise UsageError(
            f"Cannot write --tensorboard-dir {folder}: {error.strerror}. Choose another."
        ) from None


def _open_wandb(config: TrainConfig, notify: Callable[[str], None]) -> Any:
    log = config.log
    try:
        import wandb
    except ImportError:
        notify("Nothing is sent to Weights & Biases, because its package is missing: pip install wandb")
        return None
    try:
        return wandb.init(
            project=log.wandb_project,
            name=log.wandb_exp_name,
            entity=log.wandb_entity,
            dir=log.wandb_save_dir or log.run_dir,
            config=asdict(config),
        )
    except wandb.Error as error:
        raise UsageError(f"Weights & Biases did not start: {error} Or remove --wandb-project.") from None
