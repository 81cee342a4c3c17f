"""Fused weights, whose shards hold a part of each block, and so their rows in another order."""
