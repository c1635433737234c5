"""Finds training state, writes it durably and checks it at a resume."""
