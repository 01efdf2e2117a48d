"""The part of a save that touches only the disk, and so can run behind the training."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gradslab.checkpoint import folder, pruning
from gradslab.checkpoint.chunks import Chunk
from gradslab.checkpoint.manifest import MANIFEST, Json, combine, data_file, seal
from gradslab.checkpoint.storage import write_chunks
from gradslab.errors import CheckpointError

_CLAIMED = "claimed.receipt"


@dataclass
class SaveJob:
    """Each rank leaves a receipt beside its data. The last to finish turns them into the manifest."""

    staging: Path
    retention: pruning.Retention
    rank: int
    size: int
    chunks: list[Chunk]
    receipt: Json

    @property
    def final(self) -> Path:
        return self.staging.with_name(folder.iteration_name(self.retention.iteration))

    def write(self) -> None:
        with self._reporting():
            chunks, self.chunks = self.chunks, []
            totals, self.receipt["chunks"] = write_chunks(self.staging / data_file(self.rank), chunks)
            self.receipt["rank"].update(totals)
            self.receipt["parts"] = {chunk.key: chunk.part_of for chunk in chunks if chunk.part_of}
            self.receipt["vouched"] = pruning.vouch(self.staging.parent, self.retention, self.rank, self.size)
            draft = self.staging / f"{self.rank}.draft"
            draft.write_text(json.dumps(self.receipt))
            draft.rename(self._receipt(self.rank))

    def publish_if_last(self) -> bool:
        """Whether this rank published the checkpoint. Needs no collective, and waits for nobody."""
        with self._reporting():
            try:
                if sum(name.endswith(".receipt") for name in os.listdir(self.staging)) < self.size:
                    return False
                self._receipt(0).rename(self.staging / _CLAIMED)  # Succeeds for one rank only.
            except FileNotFoundError:
                return False
            receipts = [self.staging / _CLAIMED, *map(self._receipt, range(1, self.size))]
            accounts = [json.loads(path.read_bytes()) for path in receipts]
            manifest = combine(accounts)
            for path in receipts:
                path.unlink()
            folder.write_durably(self.staging / MANIFEST, seal(manifest))
            folder.publish(self.staging, self.retention.iteration)
        with suppress(OSError):
            vouched = [account["vouched"] for account in accounts]
            pruning.prune(self.staging.parent, self.retention, vouched)
        return True

    def _receipt(self, rank: int) -> Path:
        return self.staging / f"{rank}.receipt"

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with suppress(OSError):
                (self.staging / data_file(self.rank)).unlink()
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "Free some space, keep fewer checkpoints" if full else "Check the disk"
            raise CheckpointError(
                f"Cannot save {self.final}: {error.strerror or error}. The earlier checkpoints are intact. "
                f"{remedy} or save into another folder."
            ) from error
