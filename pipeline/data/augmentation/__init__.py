"""Data augmentation. It needs no dictionary: all that it adds comes from the training data."""
