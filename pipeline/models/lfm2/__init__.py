"""A decoder whose layers mostly have a short convolution in place of attention, saved as stock LFM2."""
