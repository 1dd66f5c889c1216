"""Downloads a named tokenizer. It is a stage of its own so that a cluster can run it where there is a network."""

import sys

from pipeline.stages.tokenizer import TokenizerJobSettings, run
from pipeline.workflow.declarations import Stage
from pipeline.workflow.runner import main

STAGE = Stage(name="fetch_tokenizer", title="Fetching a tokenizer", settings=TokenizerJobSettings, run=run, local=True)


if __name__ == "__main__":
    sys.exit(main(STAGE))
