"""Chimera: a looped model with ternary weights, four kinds of sequence mixer and a mixture of experts.

More shapes in names: N chunks, C positions in a chunk.
"""
