"""The store, `results/.store/`, which keeps every job's outputs in a folder named by the job's key.

A key is a hash of everything that can change the outputs: settings, code, the user's files and the upstream jobs' keys.
So a job has to run exactly if its folder is missing, and results of earlier settings are never overwritten.
"""

KEYED = False
