"""Pins a Hub data set to a commit, and lists its files. All jobs that read it follow this listing."""

import logging
import os
from typing import Any

from pipeline.config.jobs import HubJobSettings
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Stage, Task

log = logging.getLogger("pipeline.stages")


def run(task: Task[HubJobSettings]) -> dict[str, Any]:
    from pipeline.data.sources.hub_lookup import list_hub

    listing = list_hub(task.settings.source)
    listing.write(task.out)
    log.info(f"{task.settings.hub}: reads commit {listing.commit}")
    return {"remote": {"revision": listing.commit}}


STAGE = Stage(name="list_hub", title="Listing Hub files", settings=HubJobSettings, run=run, local=True)


if __name__ == "__main__":
    # Arrow's threads can hang or abort an ordinary exit when a Hub stream was left before its end.
    os._exit(main(STAGE))
