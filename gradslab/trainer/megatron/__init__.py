"""Reads the checkpoints that Megatron and its descendants write. Nothing here writes a file."""
