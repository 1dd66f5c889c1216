"""Duplicates, contamination and the validation split."""
