"""One entry point per rule: `python -P -m pipeline.stages.<name> JOB.json`."""
