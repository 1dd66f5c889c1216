"""Turns a config into jobs with keys, and finds those that have to run. Start reading at `declarations.py`."""
