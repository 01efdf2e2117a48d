"""DataLoader's workers."""

from collections.abc import Callable
from typing import Any

import torch


def on_loader_failure(react: Callable[[], None]) -> Callable[[], None]:
    """Call `react` when a DataLoader cannot get a batch from its workers. Returns the undo."""
    iterator: Any = getattr(torch.utils.data.dataloader, "_MultiProcessingDataLoaderIter", None)
    if (fetch := getattr(iterator, "_try_get_data", None)) is None:
        return lambda: None

    def watched(*args: Any, **kwargs: Any) -> Any:
        try:
            return fetch(*args, **kwargs)
        except Exception:
            react()
            raise

    iterator._try_get_data = watched
    return lambda: setattr(iterator, "_try_get_data", fetch)
