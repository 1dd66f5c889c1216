"""Kills a run with SIGKILL at seeded random moments, repeats the same command, and compares the final weights.

python -m benchmarks.kill_resume [--kills 20] [--runs 5] [--compile]

The kills are spread over several runs. They fall in pretraining and in fine-tuning, and every second one
waits for a checkpoint that is half written. Each run must end as the uninterrupted one did, bit for bit.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.running import command, measure

STEPS = 60
TARGET = "results/sft/model"


@dataclass
class Outcome:
    identical: bool = True
    kills: int = 0
    mid_save: int = 0
    resumes: int = 0


def _config(compiled: bool) -> dict[str, Any]:
    stage = {"steps": STEPS, "batch_size": 2, "grad_accum": 2, "checkpoint_every": 4, "log_every": 1}
    stage |= {"compile": compiled, "eval_tokens": 256}
    return {
        "device": "cpu",
        "data": {
            "text": {"synthetic": "stories", "max_documents": 100},
            "chats": {"synthetic": "questions", "max_documents": 60},
        },
        "model": {"size": "micro", "dropout": 0.1},
        "pretrain": stage | {"seq_len": 64},
        "sft": stage,
    }


def kill(process: "subprocess.Popen[Any]") -> None:
    """The process and all that it started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _final_state(folder: Path) -> list[Any]:
    state: list[Any] = [path.read_bytes() for path in sorted(folder.glob("results/[!.]*/*/model.safetensors"))]
    for path in sorted(folder.glob("results/[!.]*/metrics.jsonl")):
        state += [(record["step"], record["loss"]) for record in map(json.loads, path.read_text().splitlines())]
    return state


def _kill_at(process: "subprocess.Popen[Any]", folder: Path, moment: float, in_save: bool, outcome: Outcome) -> None:
    """`moment` counts the steps of both stages. Its fraction is the delay after that step, in units of 20 ms."""
    stage, step = ("pretrain", "sft")[int(moment // STEPS)], int(moment % STEPS)
    launched, store = time.time(), folder / "results" / ".store" / stage
    while process.poll() is None:
        with suppress(OSError):
            files = [path for path in store.glob("*/work/metrics.jsonl") if path.stat().st_mtime > launched]
            if any(path.read_bytes().count(b"\n") > step for path in files) or any(store.glob("*/done")):
                break
        time.sleep(0.005)
    time.sleep(0.02 * (moment % 1))
    while in_save and process.poll() is None and not any(store.glob("*/done")):
        if any(store.glob("*/work/checkpoints/*tmp*")):
            break
    outcome.kills += process.poll() is None
    kill(process)
    outcome.mid_save += any(store.glob("*/work/checkpoints/*tmp*"))


def trial(work: Path, kills: int, seed: int, cores: int, runs: int = 1, compiled: bool = False) -> Outcome:
    config, stream, outcome = _config(compiled), random.Random(seed), Outcome()
    measure(command(work / "data", config, "results/chats/manifest.json", cores))
    measure(command(shutil.copytree(work / "data", work / "straight"), config, TARGET, cores))
    for run in range(runs):
        folder = shutil.copytree(work / "data", work / f"killed-{run}")
        arguments = command(folder, config, TARGET, cores)
        moments = sorted(stream.uniform(1, 2 * STEPS - 5) for _ in range(kills // runs))
        with (folder / "output.txt").open("w") as output:
            for number, moment in enumerate(moments):
                process = subprocess.Popen(arguments, stdout=output, stderr=output, start_new_session=True)
                _kill_at(process, folder, moment, number % 2 == 1, outcome)
        text = measure(arguments)[2] + (folder / "output.txt").read_text()
        same = _final_state(folder) == _final_state(work / "straight") != []
        outcome.identical &= same
        outcome.resumes += text.count("resuming from the checkpoint")
        print(
            f"killed after steps {[int(moment) for moment in moments]}: {'identical' if same else 'DIFFERENT'}",
            flush=True,
        )
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("kills", 20), ("runs", 5), ("seed", 0), ("cores", 2)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        outcome = trial(Path(work), options.kills, options.seed, options.cores, options.runs, options.compile)
    print(outcome)
    sys.exit(not outcome.identical)


if __name__ == "__main__":
    main()
