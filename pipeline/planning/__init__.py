"""What runs while the Snakefile is read: from a config to keyed jobs."""
