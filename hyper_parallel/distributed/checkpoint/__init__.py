"""Weights and training state on disk: transformers' folders, and checkpoints that resume on any mesh."""
