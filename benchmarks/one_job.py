"""A model for labels or JSON with default settings: its test scores and time, and then its speed in use.

python -m benchmarks.one_job TRAIN TEST PROMPT_COLUMN ANSWER_COLUMN [--seeds 3] [--sft '{"init": …}'] [--in-use]

The time is that of the whole command, from the data to the report. With --in-use, `snakelm predict` answers the test
prompts 10 and 100 times over. `snakelm serve` answers them to 1 and to 16 clients, which share its cores.
"""

import argparse
import csv
import json
import tempfile
from collections import defaultdict
from pathlib import Path
from random import Random

from benchmarks.running import SNAKELM, command, measure, result
from benchmarks.serving import request_for, time_server

SCORES = ("exact_match", "macro_f1", "field_f1", "valid_json", "calibration_error")
REQUESTS = 640


def sample_per_label(source: Path, column: str, count: int, folder: Path) -> Path:
    """Writes a seeded sample of a CSV file's rows, with so many of each label."""
    with source.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    Random(0).shuffle(rows)
    by_label = defaultdict(list)
    for row in rows:
        by_label[row[column]].append(row)
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / "sample.jsonl"
    target.write_text("".join(json.dumps(row) + "\n" for own in by_label.values() for row in own[:count]))
    return target


def time_predict(folder: Path, prompts: list[str]) -> None:
    for copies in (10, 100):
        source = folder / "inputs.jsonl"
        source.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts) * copies)
        arguments = ["predict", folder / "results/sft/model", source, "--output", folder / "out.csv", "--overwrite"]
        seconds, memory, _ = measure([*SNAKELM, *map(str, arguments)])
        rows = copies * len(prompts)
        print(f"predict, {rows:,} rows: {rows / seconds:,.0f} rows/s, {memory / 1e6:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "test"):
        parser.add_argument(name, type=Path)
    for name in ("prompt", "answer"):
        parser.add_argument(name)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sft", type=json.loads, default={})
    parser.add_argument("--per-label", type=int, help="train on only so many rows of each label")
    parser.add_argument("--in-use", action="store_true", help="also time predict and serve")
    parser.add_argument("--keep", type=Path, help="work in this folder, and reuse what it holds")
    options = parser.parse_args()
    columns = {"prompt": options.prompt, "answer": options.answer}
    with tempfile.TemporaryDirectory() as name:
        folder = (options.keep or Path(name)).absolute()
        files = {"chats": options.train, "chat_test": options.test}
        if options.per_label:
            files["chats"] = sample_per_label(options.train, options.answer, options.per_label, folder)
        data = {role: {"path": str(path.absolute()), "columns": columns} for role, path in files.items()}
        for seed in range(options.seeds):
            config = {"seed": seed, "data": data, "sft": options.sft}
            seconds = measure(command(folder, config, "results/report.html"), every=5)[0]
            scores = result(folder, "eval/metrics.json")["sft"]
            shown = {name: scores[name] for name in SCORES if name in scores} | scores["baselines"]
            figures = ", ".join(f"{name} {value:.4f}" for name, value in shown.items())
            print(f"seed {seed}, {seconds:.0f} s: {figures}", flush=True)
        if options.in_use:
            lines = (folder / "results/eval/predictions.jsonl").read_bytes().splitlines()
            prompts = [json.loads(line)["prompt"] for line in lines]
            time_predict(folder, prompts)
            time_server(str(folder / "results/sft/model"), list(map(request_for, prompts[:REQUESTS])))


if __name__ == "__main__":
    main()
