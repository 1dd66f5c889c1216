"""Sources, cleaning, token files, packing and batches."""
