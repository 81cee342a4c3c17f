"""Layers dealt over stages."""
