"""Downloads one job's share of a Hub data set's files. After a failure, it resumes at the first unfinished file."""

import os
from typing import Any

from pipeline.config.jobs import HubShareSettings
from pipeline.data.sources.hub_listing import HubListing, shard_file
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Stage, Task
from pipeline.store.atomic import link


def run(task: Task[HubShareSettings]) -> dict[str, Any]:
    listing = HubListing.read(task.input("listing"))
    index, count = task.settings.share
    for shard in listing.shards[index::count]:
        path = shard_file(task.work, shard)
        if not path.exists():
            from pipeline.data.sources.hub import fetch_shard  # A slow import, which a job may not need.

            for _ in fetch_shard(task.settings.source, listing, shard, path):
                pass
        link(path, shard_file(task.out, shard))
    return {"remote": {"revision": listing.commit}}


STAGE = Stage(
    name="fetch_hub",
    title="Fetching Hub files",
    settings=HubShareSettings,
    run=run,
    reads=("list_hub",),
    local=True,
    intermediate=True,
)


if __name__ == "__main__":
    # Arrow's threads can hang or abort an ordinary exit when a Hub stream was left before its end.
    os._exit(main(STAGE))
