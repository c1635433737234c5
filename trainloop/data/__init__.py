"""Turns any loader into a source of batches that can be continued from any position."""
