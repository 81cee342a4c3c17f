"""Infers a recipe for a model that has none, and proves it on a small copy before it is used."""
