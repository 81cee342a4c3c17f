"""Shares a vision tower's work among the ranks that see the same images."""
