"""The code that runs inside each job's own process: around a stage's `run`, or to publish a result."""
