"""Ingests a URL or a Hub data set. It is a stage of its own so that a cluster can run it where there is a network."""

import os

from pipeline.stages.ingest import run
from pipeline.store.runner import main

if __name__ == "__main__":
    # Arrow's threads can hang or abort an ordinary exit when a Hub stream was left before its end.
    os._exit(main(run))
