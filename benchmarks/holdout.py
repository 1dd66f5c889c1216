"""CPU time of holding out prompts at several numbers of chats, to show that it is linear.

python -m benchmarks.holdout [--sizes 20000 200000]

One file is both the chats and the pretraining text, so every held-out chat is found in the text. The chats are the
demo's, which come from a few templates and so share most of their wording: the hard case for the search.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path

from pipeline.config.loading import RawConfig
from pipeline.data.sources.synthetic import generate
from pipeline.engine.jobs.runner import execute
from pipeline.engine.planning.plan import Plan
from pipeline.stages.planning.registry import the_pipeline
from pipeline.store.entries import Entry
from pipeline.store.jobs import STORE

CONFIG = {"data": {"text": "chats.jsonl", "chats": "chats.jsonl"}}


def measure(chats: int) -> dict[str, float]:
    """Runs the stages up to `scan` in this process and in the current folder."""
    with Path("chats.jsonl").open("w") as file:
        file.writelines(json.dumps(record.value) + "\n" for record in generate("questions", chats))
    plan = Plan(the_pipeline(), RawConfig(CONFIG, {}))
    scans = plan.main.jobs("scan")
    needed = plan.graph.ancestors(job.key for job in scans)
    microseconds: Counter[str] = Counter()
    for job in plan.graph.jobs.values():
        if job.key in needed:
            started = time.process_time()
            execute(plan.pipeline.stages[job.stage], job, Entry.of(STORE.absolute(), job), 1)
            microseconds[job.stage] += round(1e6 * (time.process_time() - started))
    return {
        "chats": chats,
        "megabytes": round(Path("chats.jsonl").stat().st_size / 1e6, 1),
        "found_in_text": sum(Entry.of(STORE, job).manifest()["counts"]["documents_with_examples"] for job in scans),
        **{f"{stage}_seconds": round(microseconds[stage] / 1e6, 2) for stage in ("holdout", "scan")},
        **{f"{stage}_microseconds_per_chat": microseconds[stage] // chats for stage in ("holdout", "scan")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[20_000, 200_000])
    for chats in parser.parse_args().sizes:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            print(json.dumps(measure(chats)), flush=True)


if __name__ == "__main__":
    main()
