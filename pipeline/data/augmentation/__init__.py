"""Data augmentation for labels and JSON. It needs no dictionary: all that it adds comes from the training chats."""
