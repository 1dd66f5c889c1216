"""The stages of `rules/evaluate.smk`, which score, report and export the models."""
