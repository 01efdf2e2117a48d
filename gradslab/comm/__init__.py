"""Collectives behind one protocol, and the small messages that keep the ranks in step."""
