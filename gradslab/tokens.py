"""The mean over tokens, when ranks and micro-batches hold different counts."""

from collections.abc import Iterable

import torch
import torch.distributed as dist

from gradslab.errors import UsageError
from gradslab.runtime import all_gather_json


def token_mean_scale(
    counts: int | torch.Tensor | Iterable[int | torch.Tensor], process_group: dist.ProcessGroup | None = None
) -> float:
    """The factor for each micro-batch's *summed* loss that makes the gradient the mean over all tokens.

    `counts` are this rank's token counts for the whole step; any may be zero. Every rank calls it, once a
    step. With no tokens anywhere the factor is 0.
    """
    values = [counts] if isinstance(counts, int | float | torch.Tensor) else counts
    totals = all_gather_json(sum(torch.as_tensor(value).sum().item() for value in values), process_group)
    for rank, total in enumerate(totals):
        if not total >= 0:
            raise UsageError(
                f"Rank {rank} counted {total} tokens. Pass the number of tokens that have a loss."
            )
    return len(totals) / sum(totals) if sum(totals) else 0.0
