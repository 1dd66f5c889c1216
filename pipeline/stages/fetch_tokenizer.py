"""Downloads a named tokenizer. It is a stage of its own so that a cluster can run it where there is a network."""

import sys

from pipeline.stages.tokenizer import run
from pipeline.store.runner import main

if __name__ == "__main__":
    sys.exit(main(run))
