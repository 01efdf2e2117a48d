"""Sharded weights (ZeRO 3): each rank keeps a slice, and a unit is whole only while it is used."""
