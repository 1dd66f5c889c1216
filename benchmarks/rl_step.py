"""Seconds per step of reinforcement learning: snakelm against TRL's `GRPOTrainer`, in turns.

python -m benchmarks.rl_step MODEL PROBLEMS [--steps 20] [--prompts 16] [--max-tokens 160] [--lora] [--bf16]

Both start from the same model, take the same prompts with 8 answers each, and use AdamW, in float32 or bf16.
Each has the reward `exact`. The first step and the validations are not timed.
PROBLEMS has `prompt` and `completion`.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.running import command, figures_of, measure

GROUP = 8
LR = 1e-4
WAYS: dict[str, dict[str, Any]] = {"TRL as shipped": {}, "TRL without recomputation": {"gradient_checkpointing": False}}


def ours(options: argparse.Namespace, records: list[dict[str, str]]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))
        (folder / "val.jsonl").write_text(json.dumps({"prompt": "None of them", "completion": "?"}))
        rl = {"init": options.model, "lora": options.lora, "optimizer": "adamw", "lr": LR}
        rl["precision"] = "bf16" if options.bf16 else "fp32"
        rl |= {"steps": options.steps + 1, "batch_size": options.prompts, "max_tokens": options.max_tokens}
        data = {"problems": "train.jsonl", "problem_validation": "val.jsonl"}
        measure(command(folder, {"device": "cpu", "data": data, "rl": rl | {"log_every": 1}}, "results/rl/model"))
        steps = list(map(json.loads, (folder / "results/rl/metrics.jsonl").read_text().splitlines()))[1:]
    tokens = steps[0]["tokens"]
    return {
        "seconds": statistics.fmean(tokens / one["tokens_per_second"] for one in steps[1:]),
        "answer_tokens": statistics.fmean(one["answer_tokens"] for one in steps[1:]),
    }


def theirs(options: argparse.Namespace, records: list[dict[str, str]]) -> dict[str, float]:
    import datasets
    import peft
    import transformers
    import trl

    ends = []
    lengths = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.monotonic())

    def exact(completions: list[Any], completion_ids: list[Any], expected: list[str], **_: Any) -> list[float]:
        lengths.append(statistics.fmean(map(len, completion_ids)))
        return [float(one[0]["content"].strip() == right) for one, right in zip(completions, expected, strict=True)]

    rows = [{"prompt": [{"role": "user", "content": one["prompt"]}], "expected": one["completion"]} for one in records]
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if options.lora else None
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            output_dir=folder,
            per_device_train_batch_size=options.prompts * GROUP,
            num_generations=GROUP,
            max_completion_length=options.max_tokens,
            max_steps=options.steps + 1,
            learning_rate=LR,
            bf16=options.bf16,
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **WAYS[options.way],
        )
        data = datasets.Dataset.from_list(rows)
        trl.GRPOTrainer(options.model, exact, config, data, peft_config=lora, callbacks=[Clock()]).train()
    return {"seconds": (ends[-1] - ends[0]) / options.steps, "answer_tokens": statistics.fmean(lengths[1:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hub name, or the absolute path of a folder")
    parser.add_argument("problems", type=Path)
    for name, default in (("steps", 20), ("prompts", 16), ("max-tokens", 160), ("repeats", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--way", choices=WAYS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    lines = options.problems.read_bytes().splitlines()[: (options.steps + 1) * options.prompts]
    records = list(map(json.loads, lines))
    if options.way:
        print(json.dumps(theirs(options, records)))
        return
    flags = ["--steps", options.steps, "--prompts", options.prompts, "--max-tokens", options.max_tokens]
    flags += ["--lora"] * options.lora + ["--bf16"] * options.bf16
    runs: dict[str, list[dict[str, float]]] = {way: [] for way in ("snakelm", *WAYS)}
    for _ in range(options.repeats):
        runs["snakelm"].append(ours(options, records))
        for way in WAYS:
            runs[way].append(figures_of("rl_step", options.model, options.problems.absolute(), "--way", way, *flags))
    seconds = {way: statistics.median(run["seconds"] for run in own) for way, own in runs.items()}
    for way, each in seconds.items():
        print(
            f"{way}: {each:.3f} s a step, {runs[way][0]['answer_tokens']:.1f} tokens an answer; "
            f"snakelm is {each / seconds['snakelm']:.2f} times as fast"
        )


if __name__ == "__main__":
    main()
