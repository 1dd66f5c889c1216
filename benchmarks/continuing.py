"""Bits per byte of a run that is continued or finished early, beside runs that had that length from the start.

python -m benchmarks.continuing TRAIN VALIDATION [--steps 100] [--seeds 3]
"""

import argparse
import json
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.running import SNAKELM, command, measure, result
from pipeline.store.jobs import STORE
from pipeline.store.runs import StoredRun, stored_runs

TARGET = "results/pretrain/model"


def _with(config: dict[str, Any], **keys: Any) -> dict[str, Any]:
    return config | {"pretrain": config["pretrain"] | keys}


def _last_run(folder: Path) -> StoredRun:
    return stored_runs(folder / STORE, ["pretrain"])[-1]


def _train(name: str, folder: Path, config: dict[str, Any]) -> float:
    measure(command(folder, config, TARGET))
    arguments = ["score", folder / TARGET, folder / "results/data/val.parquet"]
    bits = float(json.loads(measure([*SNAKELM, *map(str, arguments)])[2])["bits_per_byte"])
    manifest = result(folder, "pretrain/manifest.json")
    first = manifest.get("continued_from", {}).get("step", 0)
    print(f"seed {config['seed']}, {name}: {bits:.4f} bits per byte, steps {first} to {manifest['steps']}", flush=True)
    return bits


def _stopped(folder: Path, config: dict[str, Any], step: int) -> StoredRun:
    """Soon after this step."""
    saved = f"{STORE}/pretrain/*/work/checkpoints/step-{step:09d}-*"
    earlier = set(folder.glob(saved))
    process = subprocess.Popen(command(folder, config, TARGET), stderr=subprocess.DEVNULL)
    while process.poll() is None and set(folder.glob(saved)) <= earlier:
        time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    process.wait()
    return _last_run(folder)


def compare(folder: Path, config: dict[str, Any], steps: int) -> None:
    short = _train("short", folder, _with(config, steps=steps))
    first = _last_run(folder)
    start = shutil.copytree(folder / TARGET, folder / f"start-{config['seed']}")
    continued = _train("continued", folder, _with(config, steps=2 * steps, continue_from=first.id))
    _train("as many again from init", folder, _with(config, steps=steps, init=str(start)))
    long = _train("twice as long", folder, _with(config, steps=2 * steps))
    print(f"continuing gains {(short - continued) / (short - long):.0%} of what the long run gains")

    run = _stopped(folder, _with(config, steps=20 * steps, checkpoint_every=5 * steps), 5 * steps)
    _train("finished early", folder, _with(config, steps=run.steps_to_finish, continue_from=run.id))
    _train("that long from the start", folder, _with(config, steps=run.steps_to_finish))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("validation", type=Path)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    config = {
        "device": "cpu",
        "data": {"text": str(options.train.absolute()), "validation": str(options.validation.absolute())},
        "model": {"size": "micro"},
        "pretrain": {"batch_size": 8, "seq_len": 128},
    }
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(options.seeds):
            compare(Path(folder), config | {"seed": seed}, options.steps)


if __name__ == "__main__":
    main()
