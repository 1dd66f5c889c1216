"""Connects the plan to Snakemake: the functions that the Snakefile and `rules/` call."""
