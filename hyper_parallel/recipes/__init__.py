"""Recipes: which modules of a model are split, and how."""
