"""The settings class of each model family."""
