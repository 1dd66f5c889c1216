"""Runs a model on a CPU in C++ kernels. A family lists its model's `operations`, and the rest is shared.

`step.py` trains and scores with such a list, and `decoding.py` generates. docs/development.md has the design.
"""
