"""The built-in rewards, for your own to build on. See docs/rl.md."""

from pipeline.rl.matching import exact, number

__all__ = ["exact", "number"]
