"""Warm gloo processes. Knows nothing of models.

A `Server` imports torch once and computes nothing. Every `Worker` is forked from it, and a `RankPool` is
a set of workers in one process group. Under torchrun, a `Cluster` finds the workers on its nodes.
"""
