"""The stages of `rules/train.smk`."""
