"""Experts dealt over ranks, and tokens sent to them."""
