"""Tokens per second of snakelm and of `transformers`, at 4 layers of width 256 and 16 × 256 tokens a step.

python -m benchmarks.throughput CORPUS [--repeats 3] [--seconds 10]

They run in turn, each in a process of its own, in bf16 where the CPU has it and else in float32.
The compile cache starts empty, so a compiled contender's first round is cold and its others are warm.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from benchmarks.running import command, figures_of, measure

SHAPE = ("--layers", 4, "--width", 256, "--head-dim", 64, "--rows", 16)
CONTENDERS: dict[str, tuple[object, ...]] = {
    "transformers as shipped": ("baseline", *SHAPE),
    "transformers, compiled, allocator": ("baseline", *SHAPE, "--compile", "--allocator"),
    "snakelm": ("our_step",),
    "snakelm in PyTorch": ("our_step", "--kernels", "torch"),
    "snakelm in PyTorch, compiled": ("our_step", "--kernels", "torch", "--compile"),
    "snakelm, sampled softmax": ("our_step", "--sampled"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in CONTENDERS}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "compiled")
        config = {"data": {"text": str(options.corpus.absolute())}, "tokenizer": {"vocab_size": 4096}}
        measure(command(folder, config, "results/tokens/manifest.json"))
        for _ in range(options.repeats):
            for label, (module, *arguments) in CONTENDERS.items():
                runs[label].append(
                    figures_of(str(module), folder / "results", "--seconds", options.seconds, *arguments)
                )

    def median(label: str, key: str) -> float:
        return statistics.median(run[key] for run in runs[label])

    shipped, tuned = (median(label, "tokens_per_second") for label in list(CONTENDERS)[:2])
    rate, flops = median("snakelm", "matmul_flops"), median("snakelm", "flops_per_token")
    print(f"Matrix rate: {rate / 1e9:.0f} GFLOP/s. Medians of {options.repeats}:")
    print(f"{'':36}tokens/s  ÷ shipped  ÷ tuned  of rate  peak MB  first step cold, warm (s)")
    for label, own in runs.items():
        speed = median(label, "tokens_per_second")
        share = "" if "sampled" in label else f"{speed * flops / rate:.0%}"  # It does fewer FLOPs.
        print(
            f"{label:36}{speed:8,.0f}{speed / shipped:11.2f}{speed / tuned:9.2f}{share:>9}"
            f"{median(label, 'peak_memory') / 1e6:9.0f}  {own[0]['first_step']:.1f}, {own[-1]['first_step']:.1f}"
        )


if __name__ == "__main__":
    main()
