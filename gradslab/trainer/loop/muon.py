"""Muon as Megatron applies it: to the blocks' matrices, with queries, keys and values apart."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch

from gradslab.trainer.config.schema import OptimizerConfig
from gradslab.trainer.model.gpt import GPT

COEFFICIENTS = {
    "simple": [(3.4445, -4.7750, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "polar_express": [
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.8750, -1.2500, 0.3750),
    ],
    "cans": [
        (8.4703, -25.1081, 18.6293),
        (4.1828, -3.1087, 0.5806),
        (3.9619, -2.9541, 0.5630),
        (3.2866, -2.4647, 0.5074),
        (2.2737, -1.6447, 0.4162),
    ],
    "deepseekv4": [*[(3.4445, -4.7750, 2.0315)] * 8, (2.0, -1.5, 0.5)],
    "aol": [
        (4.0098, -7.0585, 2.4635),
        (3.4585, -5.5479, 2.5959),
        (2.7573, -3.2939, 1.4254),
        (2.7215, -3.0494, 1.3169),
    ],
}
"""Of x, x^3 and x^5 in each iteration."""
_CYCLIC = "quintic", "aol"
"""With these, further iterations start over. The others repeat their last."""

_SQUARED_SCALES: dict[str, Callable[[int, int], float]] = {
    "spectral": max,
    "unit_rms_norm": lambda rows, columns: rows / columns,
    "shape_scaling": lambda rows, columns: max(1, rows / columns),
}


def orthogonalized(
    matrix: torch.Tensor, steps: int, coefficient_type: str, dtype: torch.dtype
) -> torch.Tensor:
    """With its singular values brought near 1 by Newton-Schulz iteration."""
    tall, table = matrix.shape[0] > matrix.shape[1], COEFFICIENTS[coefficient_type]
    wide = (matrix / matrix.norm().clamp(min=1e-7)).to(dtype)
    wide = wide.T if tall else wide
    for step in range(steps):
        row = step % len(table) if coefficient_type in _CYCLIC else min(step, len(table) - 1)
        first, third, fifth = table[row]
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=third, alpha=fifth), wide, beta=first)
    return wide.T if tall else wide


class Muon(torch.optim.Optimizer):
    """`row_blocks` cuts each matrix, in those proportions, into blocks that are orthogonalised apart.

    With `bf16`, an accelerator iterates in that type. A CPU never does, since most only emulate it.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        momentum: float = 0.9,
        nesterov: bool = False,
        scale_mode: str = "spectral",
        extra_scale_factor: float = 1.0,
        ns_steps: int = 5,
        coefficient_type: str = "quintic",
        bf16: bool = True,
        row_blocks: Sequence[int] = (1,),
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "scale_mode": scale_mode,
            "extra_scale_factor": extra_scale_factor,
            "ns_steps": ns_steps,
            "coefficient_type": coefficient_type,
            "bf16": bf16,
            "row_blocks": tuple(row_blocks),
        }
        super().__init__(params, defaults)
        if any(parameter.dim() != 2 for group in self.param_groups for parameter in group["params"]):
            raise ValueError("Muon takes matrices only")

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                self._update(weight, group)
        return loss

    def _update(self, weight: Any, group: dict[str, Any]) -> None:
        """The rate may be a tensor on the device."""
        state, rate, momentum = self.state[weight], group["lr"], group["momentum"]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        average = state["momentum_buffer"].lerp_(weight.grad, 1 - momentum)
        direction = weight.grad.lerp(average, momentum) if group["nesterov"] else average
        if group["weight_decay"]:
            weight.mul_(1 - rate * group["weight_decay"])
        dtype = torch.bfloat16 if group["bf16"] and not weight.is_cpu else weight.dtype
        *ends, total = accumulate(group["row_blocks"])
        cuts = [end * len(weight) // total for end in ends]
        for rows, block in zip(weight.tensor_split(cuts), direction.tensor_split(cuts), strict=True):
            scale = _SQUARED_SCALES[group["scale_mode"]](*block.shape) ** 0.5 * group["extra_scale_factor"]
            update = orthogonalized(block, group["ns_steps"], group["coefficient_type"], dtype)
            rows.sub_(update.to(rows.dtype).mul_(rate), alpha=scale)


def muon_groups(module: GPT, options: OptimizerConfig) -> list[dict[str, Any]]:
    """Groups of the matrices that Muon takes, which are all but the embeddings and the output layer."""
    settings = {
        "optimizer": Muon,
        "momentum": options.muon_momentum,
        "nesterov": options.muon_nesterov,
        "scale_mode": options.muon_scale_mode,
        "extra_scale_factor": options.muon_extra_scale_factor,
        "ns_steps": options.muon_num_ns_steps,
        "coefficient_type": options.muon_coefficient_type,
        "bf16": options.muon_fp32_matmul_prec != "high",
    }
    groups: dict[tuple[int, ...], list[torch.nn.Parameter]] = {}
    for name, parameter in module.blocks.named_parameters():
        if parameter.dim() == 2:
            split = options.muon_split_qkv and name.endswith("qkv.weight")
            groups.setdefault(tuple(module.config.qkv_sizes) if split else (1,), []).append(parameter)
    return [settings | {"params": members, "row_blocks": blocks} for blocks, members in groups.items()]
