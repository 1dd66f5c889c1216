"""Trained tokens per second of fine-tuning a Hub model: snakelm against TRL's `SFTTrainer`, in turns.

python -m benchmarks.fine_tuning CHATS [--model HuggingFaceTB/SmolLM2-135M] [--rows 8] [--steps 4] [--lora]

Both start from the same folder and train the answers of the same chats, in the same precision, with AdamW. TRL's batch
is as many chats as ours holds on average. The first step is not timed.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.running import command, figures_of, measure, result

WAYS = {
    "TRL as shipped": {},
    "TRL without recomputation": {"gradient_checkpointing": False},
    "snakelm": None,
}


def ours(options: argparse.Namespace, results: Path) -> dict[str, float]:
    from pipeline.config.training import LoraSettings, SftSettings
    from pipeline.data.batches import PackedChats
    from pipeline.devices.runtime import Runtime
    from pipeline.models.folders import load_model
    from pipeline.models.hub.lora import load_with_lora
    from pipeline.tokenization.base import ChatStyle
    from pipeline.training.budget import resolve_settings
    from pipeline.training.spec import TrainingSpec
    from pipeline.training.trainer import Trainer

    runtime, rows, folder = (
        Runtime.start("cpu"),
        PackedChats.of(results / "chats", "train"),
        results / "start" / "model",
    )
    start = load_with_lora(folder, {}, LoraSettings(), 0, None) if options.lora else load_model(folder)
    settings = SftSettings(optimizer="adamw", lr=2e-5, batch_size=options.rows)
    spec = TrainingSpec("sft", settings, start.model.settings, start.tokenizer, rows, rows, 0, start, ChatStyle())
    run = Trainer(spec, resolve_settings(spec, runtime), runtime)
    ends = []
    for step in range(options.steps + 1):
        float(run.backend.update(step, run.batches.batch(step), 1.0)["loss"])
        ends.append(time.monotonic())
    trained = sum(run.batches.batch(step).count for step in range(1, options.steps + 1))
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
    chats = [json.loads(document.text)["messages"] for document in read_documents(path)]
    counts, ends, trained = result(results.parent, "chats/manifest.json")["counts"], [], []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.monotonic())

    class Trainer(trl.SFTTrainer):
        def training_step(self, model, inputs, *rest, **more):
            trained.append(int((inputs["labels"][:, 1:] != -100).sum()))
            return super().training_step(model, inputs, *rest, **more)

    config = trl.SFTConfig(
        output_dir=str(results / "trl"),
        per_device_train_batch_size=round(options.rows * counts["train_chats"] / counts["rows"]),
        max_steps=options.steps + 1,
        max_length=counts["seq_len"] + 1,
        bf16=has_bf16(torch.device("cpu")),
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **WAYS[options.way],
    )
    data = datasets.Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats])
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if options.lora else None
    Trainer(str(results / "start" / "model"), config, train_dataset=data, peft_config=lora, callbacks=[Clock()]).train()
    return {"speed": sum(trained[1:]) / (ends[-1] - ends[0]), "per_step": statistics.mean(trained[1:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    for name, default in (("rows", 8), ("steps", 4), ("repeats", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--way", choices=WAYS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.way:
        print(json.dumps((ours if WAYS[options.way] is None else theirs)(options, options.chats)))
        return
    runs: dict[str, list[dict[str, float]]] = {way: [] for way in WAYS}
    flags = ["--rows", options.rows, "--steps", options.steps, *["--lora"] * options.lora]
    with tempfile.TemporaryDirectory() as name:
        config = {"data": {"chats": str(options.chats.absolute())}, "sft": {"init": options.model}}
        measure(command(Path(name), config, "results/chats/manifest.json"))
        for _ in range(options.repeats):
            for way, own in runs.items():
                own.append(figures_of("fine_tuning", Path(name, "results"), "--way", way, *flags))
    speeds = {way: statistics.median(run["speed"] for run in own) for way, own in runs.items()}
    for way, speed in speeds.items():
        print(
            f"{way}: {speed:.1f} trained tokens/s, {runs[way][0]['per_step']:.0f} a step; snakelm is "
            f"{speeds['snakelm'] / speed:.2f} times as fast"
        )


if __name__ == "__main__":
    main()
