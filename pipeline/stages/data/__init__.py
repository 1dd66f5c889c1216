"""The stages of `rules/data.smk`, which turn sources into what training reads."""
