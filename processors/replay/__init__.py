"""Rebuilding accounts from the log, and the snapshots that this starts from."""
