"""Shared memory among the CPU ranks of one host."""
