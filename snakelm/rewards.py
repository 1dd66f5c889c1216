"""The built-in rewards, for your own to build on. See docs/post-training.md."""

from pipeline.rl.matching import exact, number

__all__ = ["exact", "number"]
