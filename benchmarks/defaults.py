"""Do the default rates hold at another size? Trains with them, with half and with twice as much.

python -m benchmarks.defaults CORPUS [--size 30m] [--steps 60] [--rows 8] [--scales 0.5 2]

It scores on documents that are split off CORPUS.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.running import command, measure, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--size", default="30m")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--scales", type=float, nargs="+", default=[0.5, 2])
    options = parser.parse_args()
    config = {"data": {"text": str(options.corpus.absolute())}, "tokenizer": {"vocab_size": 4096}}
    config |= {"model": {"size": options.size}}
    pretrain = {"steps": options.steps, "batch_size": options.rows, "eval_every": options.steps, "eval_tokens": 16_384}
    with tempfile.TemporaryDirectory() as name:
        folder, default = Path(name), 0.0
        for scale in (1, *options.scales):
            settings = pretrain | {"lr": default * scale or "auto"}
            measure(command(folder, config | {"pretrain": settings}, "results/pretrain/model"))
            manifest = result(folder, "pretrain/manifest.json")
            lr = manifest["resolved"]["optimizer"]["hidden"]["lr"]
            default = default or lr
            print(f"{manifest['parameters']:,} parameters, lr {lr:.4f}: {manifest['best_val_loss']:.4f}", flush=True)


if __name__ == "__main__":
    main()
