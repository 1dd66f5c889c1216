"""The version of snakelm. Each stored job records it, which tells an upgrade from an edit of the code."""

VERSION = "0.3.0"
