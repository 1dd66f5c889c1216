"""What a run prints: a line per stage, progress bars, and a summary."""
