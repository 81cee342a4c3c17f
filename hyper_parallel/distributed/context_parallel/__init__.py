"""Attention over a sequence that is cut across ranks."""
