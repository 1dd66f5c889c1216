"""Decides which jobs to run, runs them through Snakemake, and shows their progress. It names no stage."""

KEYED = False
