"""Downloads a named tokenizer. It is a stage of its own so that a cluster can run it where there is a network."""

import sys

from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Stage
from pipeline.stages.data.tokenizer import TokenizerJobSettings, run

STAGE = Stage(name="fetch_tokenizer", title="Fetching a tokenizer", settings=TokenizerJobSettings, run=run, local=True)


if __name__ == "__main__":
    sys.exit(main(STAGE))
