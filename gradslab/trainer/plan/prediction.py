"""Predicts a step on other hosts and links, from the speed of a small model on this device."""

import statistics
import time
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any

import torch

from gradslab import predict_step
from gradslab.trainer.config.architecture import ModelConfig
from gradslab.trainer.config.schema import TrainConfig
from gradslab.trainer.model.gpt import build_model, initialize
from gradslab.trainer.model.loss import Targets
from gradslab.trainer.model.precision import tf32_products
from gradslab.trainer.plan.summary import row, size_text

_PROBE_PARAMETERS = 60e6
_PROBE_FLOPS = {"cpu": 4e10}
_ACCELERATOR_PROBE_FLOPS = 2e12


def _probe(config: TrainConfig, device: torch.device) -> tuple[ModelConfig, int, int]:
    """The model, micro-batch size and sequence length, cut down until a step takes about a second."""
    model, samples, length = config.model, config.batch.micro_batch_size, config.data.seq_length
    while model.parameters > _PROBE_PARAMETERS:
        if model.num_layers > 2:
            model = replace(model, num_layers=model.num_layers // 2)
            continue
        halved = ("hidden_size", "ffn_hidden_size", "padded_vocab_size", "num_heads")
        model = replace(
            model, **{name: -(-getattr(model, name) // 2) for name in halved}, max_positions=length
        )
        model = replace(model, num_kv_heads=model.num_heads)
    while samples * model.forward_flops(length) > _PROBE_FLOPS.get(device.type, _ACCELERATOR_PROBE_FLOPS):
        samples, length = (samples // 2, length) if samples > 1 else (1, length // 2)
    return model, samples, length


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def measure_compute(config: TrainConfig, device: torch.device) -> tuple[float, float, float]:
    """Seconds for one micro-batch's forward and backward, and for an unsharded update."""
    small, samples, length = _probe(config, device)
    model = build_model(small, replace(config.compute, compile=False), device)
    initialize(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(small.padded_vocab_size, (samples, length), device=device)
    rounds = []
    for _ in range(4):
        optimizer.zero_grad()
        start = _now(device)
        loss = model(tokens, targets=Targets(tokens))
        forward = _now(device)
        loss.backward()
        backward = _now(device)
        optimizer.step()
        rounds.append((forward - start, backward - forward, _now(device) - backward))
    forward, backward, update = (statistics.median(times) for times in zip(*rounds[1:], strict=True))
    work = _forward_flops(config) / (samples * small.forward_flops(length))
    return forward * work, backward * work, update * config.model.parameters / small.parameters


def _forward_flops(config: TrainConfig) -> int:
    return config.batch.micro_batch_size * config.model.forward_flops(config.data.seq_length)


def _diloco_arguments(config: TrainConfig) -> dict[str, Any]:
    if config.diloco is None:
        return {}
    settings = asdict(config.diloco.schedule) | {"replica_size": config.diloco.replica_size}
    return {f"diloco_{name}": value for name, value in settings.items()}


def describe_prediction(
    config: TrainConfig,
    device: torch.device,
    hosts: int,
    bandwidth_gbit: float,
    latency_ms: float,
    tflops: float | None,
) -> str:
    model, batch, parallel = config.model, config.batch, config.parallel
    if tflops:
        forward = _forward_flops(config) / (tflops * 1e12)
        backward, update = (3 if config.compute.recompute_granularity == "full" else 2) * forward, 0.0
    else:
        with tf32_products() if config.compute.tf32 else nullcontext():
            forward, backward, update = measure_compute(config, device)
    prediction = predict_step(
        parameters=model.parameters,
        gradient_bytes_per_parameter=4 if parallel.fp32_gradients or config.compute.dtype == "fp32" else 2,
        forward_s=forward,
        backward_s=backward,
        optimizer_s=update,
        hosts=hosts,
        ranks_per_host=batch.ranks // hosts,
        bandwidth_gbit=bandwidth_gbit,
        latency_ms=latency_ms,
        sharded=parallel.shard,
        compression=(config.diloco or parallel).compression,
        micro_batches=batch.micro_batches(batch.sizes.final),
        weight_bytes_per_parameter=4 if config.compute.dtype == "fp32" else 2,
        edge_share=model.padded_vocab_size * model.hidden_size / model.parameters,
        accelerator=device.type != "cpu",
        sharding_strategy=parallel.sharding_strategy,
        shard_group_size=config.shard_group_size,
        **_diloco_arguments(config),
    )
    source = f"at {tflops:g} TFLOP/s" if tflops else f"scaled from a short timing on this {device.type}"
    return "\n".join(
        [
            row("link", f"{hosts} host(s), {bandwidth_gbit:g} Gbit/s, {latency_ms:g} ms"),
            row(
                "compute", f"forward {forward * 1000:,.0f} ms, backward {backward * 1000:,.0f} ms ({source})"
            ),
            row(
                "prediction",
                f"{prediction.step_s * 1000:,.0f} ms a step, of which {prediction.exposed_s * 1000:,.0f} ms"
                f" is exposed communication; each host sends {size_text(prediction.bytes_per_host)}",
            ),
        ]
    )
