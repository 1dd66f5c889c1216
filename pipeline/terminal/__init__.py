"""What a run prints: a line per stage, progress bars, and a summary. docs/terminal.md shows it."""

KEYED = False
