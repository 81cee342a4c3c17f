"""Splits a model over a mesh. Start at `order.py`, which lists the steps."""
