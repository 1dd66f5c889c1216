"""The code that runs inside each job's own process, around its stage's `run`."""
