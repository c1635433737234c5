"""Checkpoints on disk: their format, writing them durably, and the folder that holds them."""
