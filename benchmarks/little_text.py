"""Nats per character on the last 10% of a small text, with `size: auto` and a time budget.

python -m benchmarks.little_text TEXT [--minutes 5] [--seeds 3]
"""

import argparse
import math
import tempfile
from pathlib import Path

from benchmarks.running import timed_pretraining


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--minutes", type=float, nargs="+", default=[5])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8")
    cut = int(0.9 * len(text))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.txt").write_text(text[:cut], encoding="utf-8")
        (folder / "val.txt").write_text(text[cut:], encoding="utf-8")
        config = {"data": {"text": "train.txt", "validation": "val.txt"}}
        for minutes in options.minutes:
            for seed in range(options.seeds):
                run = timed_pretraining(folder, config, 60 * minutes, seed)
                nats = run["bits_per_byte"] * math.log(2) * run["bytes"] / len(text[cut:])
                print(f"{minutes:g} minutes, seed {seed}: {nats:.4f} nats per character", run, flush=True)


if __name__ == "__main__":
    main()
