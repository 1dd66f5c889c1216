"""Exact match on SCAN after fine-tuning, after reinforcement learning, and after fine-tuning on the same answers.

python -m benchmarks.scan TRAIN TEST [--seeds 3] [--keep FOLDER] [--tuning]

The first 1,000 examples of TRAIN fine-tune a model, and the others are the problems. No run sees TEST.
--tuning compares settings of RL instead, on problems that are held out of TRAIN.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import snakelm
from benchmarks.running import command, measure, result

EXAMPLES = 1000
FINE_TUNING = {"optimizer": "adamw", "lr": 0.003, "weight_decay": 0.3}
CONFIG: dict[str, Any] = {
    "device": "cpu",
    "data": {"text": "examples.jsonl", "chats": "examples.jsonl", "problems": "problems.jsonl"},
    "model": {"layers": 2, "width": 96, "heads": 3, "kv_heads": 3},
    "pretrain": {"steps": 50, "seq_len": 128},
    "sft": FINE_TUNING | {"steps": 1500},
}
TRIALS: dict[str, dict[str, Any]] = {
    "default": {},
    "unscaled": {"scale_advantages": False},
    "hot": {"temperature": 1.5},
    "fast": {"lr": 0.002},
    "adamw": {"optimizer": "adamw"},
    "adamw-3e-4": {"optimizer": "adamw", "lr": 3e-4},
}


def write_data(train: Path, folder: Path) -> None:
    lines = train.read_bytes().splitlines(keepends=True)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "examples.jsonl").write_bytes(b"".join(lines[:EXAMPLES]))
    (folder / "problems.jsonl").write_bytes(b"".join(lines[EXAMPLES:]))


def exact_match(model: Path, test: Path) -> float:
    records = list(map(json.loads, test.read_bytes().splitlines()))
    answers = snakelm.load(model, "cpu").generate([one["prompt"] for one in records], chat=True, max_tokens=200)
    return sum(answer == one["completion"] for answer, one in zip(answers, records, strict=True)) / len(records)


def compare(folder: Path, test: Path, seed: int) -> None:
    measure(command(folder, CONFIG | {"seed": seed}, "results/sft/model"))
    start = shutil.copytree(folder / "results/sft/model", folder / f"start-{seed}", dirs_exist_ok=True)
    seconds = measure(command(folder, CONFIG | {"seed": seed}, "results/rl/model"))[0]
    scores = f"seed {seed}: fine-tuned {exact_match(start, test):.3f}"
    scores += f", after RL {exact_match(folder / 'results/rl/model', test):.3f} in {seconds:.0f} s"

    # As many problems as RL saw, with their answers.
    tuning = FINE_TUNING | {"init": str(start), "epochs": result(folder, "rl/manifest.json")["epochs"]}
    config = {"device": "cpu", "seed": seed, "data": {"chats": "problems.jsonl"}, "sft": tuning}
    seconds = measure(command(folder, config, "results/sft/model"))[0]
    print(
        f"{scores}, on the answers {exact_match(folder / 'results/sft/model', test):.3f} in {seconds:.0f} s", flush=True
    )


def tune(folder: Path, seed: int) -> None:
    config = CONFIG | {"seed": seed}
    for name, keys in TRIALS.items():
        measure(command(folder, config | {"rl": {"steps": 300, "eval_tokens": "all"} | keys}, "results/rl/model"))
        start = json.loads((folder / "results/rl/metrics.jsonl").read_text().partition("\n")[0])["val_reward"]
        best = result(folder, "rl/manifest.json")["best_val_reward"]
        print(f"seed {seed}, {name}: from {start:.3f} to {best:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="work there. Its start-0 suits benchmarks.rl_step")
    parser.add_argument("--tuning", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = (options.keep or Path(name)).absolute()
        write_data(options.train, folder)
        for seed in range(options.seeds):
            if options.tuning:
                tune(folder, seed)
            else:
                compare(folder, options.test, seed)


if __name__ == "__main__":
    main()
