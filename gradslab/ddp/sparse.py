"""Averages the sparse gradients of embeddings. They have no bucket, and travel as rows and their indices."""

import torch

from gradslab.comm.channel import Channel
from gradslab.comm.control import Control
from gradslab.tensors import round_up

_DENSE = -1


def sparse_means(
    parameters: list[torch.nn.Parameter], control: Control, channel: Channel
) -> list[torch.Tensor]:
    """Called by all ranks. As in one process, a mean is dense if any rank's gradient is."""
    gradients = [g.coalesce() if (g := p.grad) is not None and g.is_sparse else g for p in parameters]
    counts = [0 if g is None else len(g.values()) if _has_rows(g) else _DENSE for g in gradients]
    all_counts = zip(*control.gather_json(counts), strict=True)
    means = []
    for parameter, gradient, rows in zip(parameters, gradients, all_counts, strict=True):
        if _DENSE in rows:
            total = parameter.new_zeros(parameter.shape)
            if gradient is not None:
                total.add_(gradient)
            control.wait(channel.all_reduce(total).wait)
        else:
            total = _sum_of_rows(parameter, gradient, rows, control, channel)
        means.append(total.div_(control.size))
    return means


def _has_rows(gradient: torch.Tensor) -> bool:
    return gradient.is_sparse and gradient.sparse_dim() == 1


def _sum_of_rows(
    table: torch.Tensor,
    gradient: torch.Tensor | None,
    counts: tuple[int, ...],
    control: Control,
    channel: Channel,
) -> torch.Tensor:
    """Every rank adds the same rows in the same order, so all get the same bits."""

    def gathered(own: torch.Tensor) -> torch.Tensor:
        part = own.new_zeros(round_up(max(counts), 2), *own.shape[1:])  # whole 32-bit words
        part[: len(own)] = own
        whole = part.new_empty(control.size, *part.shape)
        if part.numel():
            control.wait(channel.all_gather(whole.view(-1), part.view(-1)).wait)
        return torch.cat([rows[:count] for rows, count in zip(whole, counts, strict=True)])

    if gradient is None:
        indices, values = table.new_empty(0, dtype=torch.long), table.new_empty(0, *table.shape[1:])
    else:
        indices, values = gradient.indices()[0], gradient.values().to(table.dtype)
    parts = gathered(indices)[None], gathered(values)
    return torch.sparse_coo_tensor(*parts, table.shape, check_invariants=False).coalesce()
