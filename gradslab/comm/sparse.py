"""Leaves blocks that are zero on every rank out of a reduction. A step uses few rows of a large embedding."""

import torch

# The codecs' own blocks, so that leaving some out does not change how the rest are rounded.
from gradslab.comm.codecs import BLOCK


def _split(chunk: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The whole blocks, as rows, and the elements after them."""
    whole = len(chunk) // BLOCK * BLOCK
    return chunk[:whole].view(-1, BLOCK), chunk[whole:]


def blocks_in_use(chunks: list[torch.Tensor]) -> torch.Tensor:
    """For each whole block, 1 if any bit is set, as in a NaN or -0.0. fp32, so that ranks can add them."""
    flags = [_split(chunk)[0].view(torch.uint8).amax(1) != 0 for chunk in chunks]
    return torch.cat(flags).float() if flags else torch.zeros(0, dtype=torch.float32, device="cpu")


class Packed:
    """A dense copy of the blocks in use. The elements after a chunk's last block stay where they are."""

    def __init__(self, chunks: list[torch.Tensor], in_use: torch.Tensor) -> None:
        self._rows = [_split(chunk)[0] for chunk in chunks]
        self._kept = [flags.nonzero()[:, 0] for flags in in_use.split([len(rows) for rows in self._rows])]
        copies = [rows.index_select(0, kept) for rows, kept in zip(self._rows, self._kept, strict=True)]
        self._copy = torch.cat(copies) if copies else in_use.view(0, BLOCK)
        self.tensors = [self._copy.view(-1), *(_split(chunk)[1] for chunk in chunks)]

    def put_back(self) -> None:
        copies = self._copy.split([len(kept) for kept in self._kept])
        for rows, kept, copy in zip(self._rows, self._kept, copies, strict=True):
            rows.index_copy_(0, kept, copy)
