"""One module per stage: its settings, its `plan`, its `run` and its declaration, `STAGE`.

Reading the Snakefile imports them all, so each imports heavy libraries inside `run`.
"""
