"""What a run shows: Megatron's log lines, a progress bar, metrics.jsonl, TensorBoard and W&B."""
