"""Checks this machine's devices."""

KEYED = False
