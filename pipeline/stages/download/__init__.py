"""The stages of `rules/download.smk`, which need a network."""
