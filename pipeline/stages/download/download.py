"""Reads a URL or a Hub data set. It is a stage of its own so that a cluster can run it where there is a network.

It also downloads any file of a Hub data set that `fetch_hub` has not, when it reaches that file.
"""

import os

from pipeline.config.jobs import SourceJobSettings
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Stage
from pipeline.stages.data.ingest import run
from pipeline.stages.planning import estimates

STAGE = Stage(
    name="download",
    title="Downloading",
    settings=SourceJobSettings,
    run=run,
    reads=("list_hub", "fetch_hub"),
    side_edges=("fetched",),
    local=True,
    estimate=estimates.streaming,
    intermediate=True,
)


if __name__ == "__main__":
    # Arrow's threads can hang or abort an ordinary exit when a Hub stream was left before its end.
    os._exit(main(STAGE))
