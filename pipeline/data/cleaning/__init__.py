"""Deduplication, decontamination, the validation split, and keeping held-out prompts out of training."""
