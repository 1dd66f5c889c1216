"""Every model family on one corpus, at 4 layers of width 256 and 400 steps of 16 × 256 tokens.

python -m benchmarks.families CORPUS VALIDATION [--only NAME ...] [--cores N]
python -m benchmarks.families CORPUS VALIDATION --speed

`--speed` times their steps instead, and Moth's at two sizes of its n-gram table.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.running import command, figures_of, measure, result

VARIANTS: dict[str, dict[str, Any]] = {
    "qwen3": {"model": {"size": "small"}, "tokenizer": {"vocab_size": 4096}},
    "moth": {"model": {"arch": "moth", "size": "small"}, "tokenizer": {"vocab_size": 4096}},
    "moth-without-engram": {
        "model": {"arch": "moth", "size": "small", "engram_layers": []},
        "tokenizer": {"vocab_size": 4096},
    },
    "luna": {"model": {"arch": "luna", "size": "small"}},
}


def speeds(folder: Path, shared: dict[str, Any]) -> None:
    """Each in turn, in PyTorch, with the exact loss on full rows. Speed doesn't depend on which text it is."""
    small = {"data": {"text": {"path": shared["data"]["text"], "max_documents": 1500}}}
    large = VARIANTS["moth"] | {"model": VARIANTS["moth"]["model"] | {"engram_rows_per_head": 262_144}}
    variants, found = VARIANTS | {"moth, 32 times the table": large}, dict[str, list[float]]()
    for _ in range(2):
        for label, variant in variants.items():
            own = folder / variant["model"].get("arch", "qwen3")
            if not own.exists():
                measure(command(own, small | variant, "results/tokens/manifest.json"))
            arguments = ("--model", json.dumps(variant["model"]), "--seconds", 6, "--kernels", "torch")
            figures = figures_of("our_step", own / "results", *arguments)
            found.setdefault(label, []).append(figures["tokens_per_second"])
    for label, rates in found.items():
        print(f"{label}: {statistics.mean(rates):,.0f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("validation", type=Path)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--cores", default="all")
    parser.add_argument("--speed", action="store_true")
    options = parser.parse_args()
    shared = {"data": {"text": str(options.corpus.absolute()), "validation": str(options.validation.absolute())}}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.speed:
            speeds(folder, shared)
            return
        for label in options.only:
            config = shared | VARIANTS[label] | {"pretrain": {"steps": 400}}
            measure(command(folder, config, "results/eval/metrics.json", options.cores))
            run, scores = result(folder, "pretrain/manifest.json"), result(folder, "eval/metrics.json")["pretrain"]
            print(
                f"{label}: {run['parameters']:,} parameters, {scores['bytes'] / scores['tokens']:.2f} bytes per token, "
                f"{scores['bits_per_byte']:.3f} bits per byte",
                flush=True,
            )


if __name__ == "__main__":
    main()
