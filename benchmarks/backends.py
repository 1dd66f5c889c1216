"""Tokens per second of the PyTorch and the JAX back end on a CPU, in turns, with the exact loss on full rows.

python -m benchmarks.backends CORPUS [--seconds 8] [--repeats 3]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.running import command, figures_of, measure

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    config = {
        "data": {"text": {"path": str(options.corpus.absolute()), "max_documents": 1500}},
        "tokenizer": {"vocab_size": 4096},
    }
    runs: dict[str, list[dict[str, float]]] = {"cpu": [], "jax:cpu": []}
    with tempfile.TemporaryDirectory() as name:
        measure(command(Path(name), config, "results/tokens/manifest.json"))
        for _ in range(options.repeats):
            for device, own in runs.items():
                arguments = ("--seconds", options.seconds, "--device", device, "--kernels", "torch")
                own.append(figures_of("our_step", Path(name, "results"), *arguments))
    for device, own in runs.items():
        speed, first, peak = (
            statistics.median(run[key] for run in own) for key in ("tokens_per_second", "first_step", "peak_memory")
        )
        print(f"{device}: {speed:,.0f} tokens/s, first step {first:.1f} s, {peak / 1e6:,.0f} MB")
