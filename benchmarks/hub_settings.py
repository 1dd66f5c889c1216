"""The held-out loss after fine-tuning a Hub model, for each of some settings of `sft`.

python -m benchmarks.hub_settings CHATS '{"lora": true, "matmul": "float"}' '{"lora": true, "matmul": "int8"}' …

A fifth of the prompts is held out. The loss is that of the last weights, computed in float32.
`--text FILE` also gives the loss on 2,048 tokens from the middle of a text, which shows what the model has forgotten.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.hub_runs import add_arguments, prepare, trainer_for


def losses(run: Any, text: Path | None) -> str:
    from pipeline.data.batches import validation_batches
    from pipeline.models.native.step import NativeStep, Rows
    from pipeline.models.native.weights import Matmul
    from pipeline.training.backends.native import step_library

    step = NativeStep(run.model.native_network(), step_library(), Matmul(), threads=run.runtime.threads)
    batches = list(validation_batches(run.spec.validation, len(run.spec.validation), 64))
    total = sum(float(step.score(Rows(one.inputs, one.documents, one.targets)).total) for one in batches)
    line = f"held-out loss {total / sum(batch.count for batch in batches):.4f}"
    if text:
        whole = text.read_text(encoding="utf-8")
        tokens = run.spec.tokenizer.encode(whole[len(whole) // 2 :][:50_000])[: 8 * 257].reshape(8, 257)
        line += f", text loss {step.score(Rows(tokens[:, :-1], None, tokens[:, 1:].astype(int))).nll_BT.mean():.3f}"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("settings", type=json.loads, nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--text", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        results = prepare((options.keep or Path(name)).absolute(), options, chat_validation_fraction=0.2)
        for keys in options.settings:
            run = trainer_for(results, "sft", keys, options.seed)
            started = time.monotonic()
            for step in range(run.schedule.steps):
                run.backend.update(step, run.batches.batch(step), run.schedule.lr_scale(step))
            seconds = time.monotonic() - started
            found = losses(run, options.text)
            print(f"{json.dumps(keys)}: {run.schedule.steps} steps, {seconds:.0f} s, {found}", flush=True)
            del run


if __name__ == "__main__":
    main()
