"""Every model family on one corpus, at 4 layers of width 256 and 400 steps of 16 × 256 tokens.

python -m benchmarks.families CORPUS VALIDATION [--only NAME ...] [--cores N]
python -m benchmarks.families CORPUS VALIDATION --tables

`--tables` times Moth's step at two sizes of its n-gram table instead.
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("validation", type=Path)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--cores", default="all")
    parser.add_argument("--tables", action="store_true")
    options = parser.parse_args()
    shared = {"data": {"text": str(options.corpus.absolute()), "validation": str(options.validation.absolute())}}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.tables:
            measure(command(folder, shared | VARIANTS["moth"], "results/tokens/manifest.json"))
            for rows in (8192, 262_144):
                model = json.dumps(VARIANTS["moth"]["model"] | {"engram_rows_per_head": rows})
                figures = figures_of("our_step", folder / "results", "--model", model, "--seconds", 15)
                print(f"{rows:,} rows per head: {figures['tokens_per_second']:,.0f} tokens/s", flush=True)
            return
        for label in options.only:
            config = shared | VARIANTS[label] | {"pretrain": {"steps": 400}}
            measure(command(folder, config, "results/eval/metrics.json", options.cores))
            run, scores = result(folder, "pretrain/manifest.json"), result(folder, "eval/metrics.json")["pretrain"]
            records = map(json.loads, (folder / "results/pretrain/metrics.jsonl").read_text().splitlines()[1:])
            speed = statistics.median(record["tokens_per_second"] for record in records)
            print(
                f"{label}: {run['parameters']:,} parameters, {speed:,.0f} tokens/s, "
                f"{scores['bytes'] / scores['tokens']:.2f} bytes per token, {scores['bits_per_byte']:.3f} bits "
                "per byte",
                flush=True,
            )


if __name__ == "__main__":
    main()
