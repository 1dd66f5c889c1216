"""Measurements of speed, memory and robustness. docs/benchmarks.md has the commands and the figures."""
