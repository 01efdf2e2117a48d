"""Streaming DiLoCo: replicas that train apart, and an outer optimizer that joins their changes."""
