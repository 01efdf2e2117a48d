"""The sizes that the wrapper cuts a model by, and that the trainer's estimate of memory counts."""

DEVICE_BUCKET_MB = 32.0
"""The least on an accelerator, where each bucket costs four launches that no link timing shows."""
UNIT_PARTS = 8
"""No unit of sharded weights is more than this part of the model, unless one layer's own parameters are."""


def untimed_bucket_mb(device_type: str, shards_gradients: bool, shards_weights: bool = False) -> float:
    """Where no link is timed. The buckets of sharded gradients take turns in a pool, so size is memory."""
    if device_type != "cpu":
        return DEVICE_BUCKET_MB
    return 4.0 if shards_weights else 8.0 if shards_gradients else 16.0
