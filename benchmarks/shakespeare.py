"""nanoGPT's character benchmark on half its 1,536,000 tokens, and the cost of ten times the steps.

python -m benchmarks.shakespeare tinyshakespeare.txt

The last 10% is held out, rows are 64 characters, and the loss is over the whole validation set.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.running import command, measure, result

TOKENS = 768_000


def main() -> None:
    text = Path(sys.argv[1]).read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as name:
        folder, cut = Path(name), int(0.9 * len(text))
        (folder / "train.txt").write_text(text[:cut])
        (folder / "val.txt").write_text(text[cut:])
        for tokens in (TOKENS // 10, TOKENS):
            # The shortcuts are off, so that both runs do the same work per step.
            pretrain = {"tokens": tokens, "seq_len": 64, "eval_tokens": "all", "eval_every": 10**6, "count_init": False}
            config = {
                "data": {"text": "train.txt", "validation": "val.txt"},
                "tokenizer": {"kind": "bytes"},
                "model": {"layers": 3, "width": 96, "heads": 3, "intermediate_size": 192, "rope_base": 300},
                "pretrain": pretrain,
            }
            measure(command(folder, config, "results/pretrain/model"))
            run = result(folder, "pretrain/manifest.json")
            print(
                f"{run['steps']} steps, {run['tokens']:,} tokens: {run['best_val_loss']:.3f} nats per character, "
                f"{run['seconds']:.1f} s, peak {run['peak_memory_bytes'] / 1e6:.0f} MB"
            )


if __name__ == "__main__":
    main()
