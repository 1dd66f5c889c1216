"""The speed of Moth, Luna and Chimera against another checkout of snakelm, with the same settings and batches.

python -m benchmarks.family_speed CORPUS OTHER_CHECKOUT [--only NAME ...]

Each run goes through the workflow. The speed is that of its steps after the first, on full rows with the exact softmax.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.running import ROOT, command, measure

PLAIN = {"log_every": 1, "eval_every": 10**6, "eval_tokens": 256, "short_rows": 0, "count_init": False}
CASES: dict[str, tuple[dict[str, str], dict[str, Any]]] = {
    "moth-small": ({"arch": "moth", "size": "small"}, {"steps": 10}),
    "luna-small": ({"arch": "luna", "size": "small"}, {"steps": 10}),
    "chimera-micro": ({"arch": "chimera", "size": "micro"}, {"steps": 12}),
    "chimera-tiny": ({"arch": "chimera", "size": "tiny"}, {"steps": 4}),
    "chimera-mezo": ({"arch": "chimera", "size": "tiny"}, {"steps": 24, "optimizer": "mezo"}),
}
DECODING = """
import sys, time, snakelm
model = snakelm.load(sys.argv[1])
prompts = [f"Once upon a time, {count} foxes" for count in range(int(sys.argv[2]))]
model.generate(prompts[0], max_tokens=2)
started = time.perf_counter()
texts = model.generate(prompts, max_tokens=64, temperature=1.0)
print(sum(len(model.saved.tokenizer.encode(text)) for text in texts) / (time.perf_counter() - started))
"""


def train(folder: Path, config: dict[str, Any], root: Path) -> tuple[float, list[float]]:
    """The tokens per second, and the loss of each step."""
    measure(command(folder, config, "results/pretrain/model", root=root), every=5)
    records = list(map(json.loads, (folder / "results/pretrain/metrics.jsonl").read_text().splitlines()))
    return statistics.harmonic_mean(one["tokens_per_second"] for one in records[2:]), [one["loss"] for one in records]


def decode(model: Path, prompts: int, root: Path) -> float:
    arguments = ["env", f"PYTHONPATH={root}", sys.executable, "-P", "-c", DECODING, str(model), str(prompts)]
    return float(measure(arguments, every=5)[2].splitlines()[-1])


def report(name: str, theirs: float, ours: float, remark: str = "") -> None:
    print(f"{name}: {theirs:,.0f} and {ours:,.0f} tokens/s ({ours / theirs:.2f}×){remark}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("other", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    roots = {"theirs": options.other.absolute(), "ours": ROOT}
    data = {"text": {"path": str(options.corpus.absolute()), "max_documents": 1500}}
    with tempfile.TemporaryDirectory() as name:
        for case in options.only:
            model, own = CASES[case]
            sampling = {} if "optimizer" in own else {"sampled_softmax": 0}
            config: dict[str, Any] = {"device": "cpu", "data": data, "model": model, "pretrain": PLAIN | sampling | own}
            config |= {} if model["arch"] == "luna" else {"tokenizer": {"vocab_size": 4096}}
            (theirs, their_losses), (ours, losses) = (train(Path(name, who), config, roots[who]) for who in roots)
            gap = max(abs(one - other) for one, other in zip(losses, their_losses, strict=True))
            report(case, theirs, ours, f". The losses differ by at most {gap:.1e}")
            if case == "chimera-tiny":
                measure(command(Path(name, "theirs"), config, "results/export/packed", root=roots["theirs"]))
                for prompts in (1, 8):
                    speeds = [
                        decode(Path(name, "theirs/results/export/packed"), prompts, one) for one in roots.values()
                    ]
                    report(f"decoding {prompts} at once", speeds[0], speeds[1])


if __name__ == "__main__":
    main()
