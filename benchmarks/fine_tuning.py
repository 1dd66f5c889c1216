"""Trained tokens per second of fine-tuning a Hub model: snakelm against TRL's `SFTTrainer` or `DPOTrainer`, in turns.

python -m benchmarks.fine_tuning DATA [--lora] [--stage dpo] [--steps 4] [--source '{"columns": …}']

Both start from the same folder and train the answers of the same chats with AdamW, in bf16 if the CPU has it. TRL's
batch is as many chats as ours holds on average. The first step is not timed. In DPO, both also score the reference.
"""

import argparse
import json
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.hub_runs import ROLES, add_arguments, prepare, trainer_for
from benchmarks.running import figures_of

RANK = 16
OURS = {"snakelm in floats": "float", "snakelm in 8 bits": "int8"}
SHIPPED = "TRL as shipped"
TUNED = "TRL without checkpointing"
"""With LoRA on a CPU that has bf16, it also holds the frozen weights in that."""


def ours(options: argparse.Namespace, results: Path) -> dict[str, float]:
    keys: dict[str, Any] = {"batch_size": options.rows, "steps": 100}
    if options.lora:
        keys |= {"lora": {"rank": RANK}, "matmul": OURS[options.way]}
    run = trainer_for(results, options.stage, keys)
    batches = [run.batches.batch(step) for step in range(options.steps + 1)]
    ends = []
    for step, batch in enumerate(batches):
        if options.stage == "dpo":  # As much work as the stage `reference` does for these pairs.
            run.backend.evaluate([batch])
        float(run.backend.update(step, batch, 1.0)["loss"])
        ends.append(time.monotonic())
    trained = sum(batch.target_count for batch in batches[1:])
    return {"speed": trained / (ends[-1] - ends[0]), "per_step": trained / options.steps}


def theirs(options: argparse.Namespace, results: Path) -> dict[str, float]:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    from pipeline.data.documents import read_documents
    from pipeline.devices.runtime import has_bf16

    (path,) = results.glob(".store/ingest/*/out/documents.parquet")
    records = [json.loads(document.text) for document in read_documents(path)]
    counts = json.loads((results / ROLES[options.stage] / "manifest.json").read_text())["counts"]
    ends = []
    trained = []
    is_dpo = options.stage == "dpo"

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.monotonic())

    class Trainer(trl.DPOTrainer if is_dpo else trl.SFTTrainer):
        def training_step(self, model, inputs, *rest, **more):
            trained.append(int((inputs["completion_mask"] if is_dpo else inputs["labels"][:, 1:] != -100).sum()))
            return super().training_step(model, inputs, *rest, **more)

    bf16 = has_bf16(torch.device("cpu"))
    tuning: dict[str, Any] = {"gradient_checkpointing": False}
    if bf16 and options.lora:
        tuning["model_init_kwargs"] = {"dtype": "bfloat16"}
    config = (trl.DPOConfig if is_dpo else trl.SFTConfig)(
        output_dir=str(results / "trl"),
        per_device_train_batch_size=round(options.rows * (1 if is_dpo else counts["train_chats"] / counts["rows"])),
        max_steps=options.steps + 1,
        bf16=bf16,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **(tuning if options.way == TUNED else {}),
    )
    rows = [
        {"prompt": one["messages"][:-1], "chosen" if is_dpo else "completion": one["messages"][-1:]} for one in records
    ]
    if is_dpo:
        rows = [row | {"rejected": one["rejected"][-1:]} for row, one in zip(rows, records, strict=True)]
    lora = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear") if options.lora else None
    data = datasets.Dataset.from_list(rows)
    Trainer(
        str(results / "start/model"), args=config, train_dataset=data, peft_config=lora, callbacks=[Clock()]
    ).train()
    return {"speed": sum(trained[1:]) / (ends[-1] - ends[0]), "per_step": statistics.mean(trained[1:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    for name, default in (("rows", 8), ("steps", 4), ("repeats", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--stage", choices=ROLES, default="sft")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--way", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.way:
        figures = (ours if options.way in OURS else theirs)(options, options.data)
        print(json.dumps(figures | {"memory": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}))
        return
    runs: dict[str, list[dict[str, float]]] = {way: [] for way in (SHIPPED, TUNED, *list(OURS)[: 1 + options.lora])}
    flags = ["--stage", options.stage, "--rows", options.rows, "--steps", options.steps, *["--lora"] * options.lora]
    with tempfile.TemporaryDirectory() as name:
        results = prepare((options.keep or Path(name)).absolute(), options, options.stage)
        for _ in range(options.repeats):
            for way, own in runs.items():
                own.append(figures_of("fine_tuning", results, "--way", way, *flags))
    speeds = {way: statistics.median(run["speed"] for run in own) for way, own in runs.items()}
    for way, speed in speeds.items():
        print(
            f"{way}: {speed:.1f} trained tokens/s ({speed / speeds[SHIPPED]:.2f} × {SHIPPED}), "
            f"{runs[way][0]['per_step']:.0f} a step, peak {runs[way][0]['memory'] / 1e9:.2f} GB"
        )


if __name__ == "__main__":
    main()
