"""The held-out loss after fine-tuning a Hub model, for each of some settings of `sft`.

python -m benchmarks.hub_settings CHATS '{"lora": true, "matmul": "float"}' '{"lora": true, "matmul": "int8"}' …

A fifth of the prompts is held out. The loss is that of the last weights, computed in float32.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.hub_runs import add_arguments, prepare, trainer_for


def held_out_loss(run: Any) -> float:
    from pipeline.data.batches import validation_batches
    from pipeline.models.native.step import NativeStep, Rows
    from pipeline.models.native.weights import Matmul
    from pipeline.training.backends.native import step_library

    step = NativeStep(run.model.native_network(), step_library(), Matmul(), threads=run.runtime.threads)
    batches = list(validation_batches(run.spec.validation, len(run.spec.validation), 64))
    total = sum(float(step.score(Rows(one.inputs, one.documents, one.targets)).sum()) for one in batches)
    return total / sum(batch.count for batch in batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("settings", type=json.loads, nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        results = prepare((options.keep or Path(name)).absolute(), options, chat_validation_fraction=0.2)
        for keys in options.settings:
            run = trainer_for(results, "sft", keys, options.seed)
            started = time.monotonic()
            for step in range(run.schedule.steps):
                run.backend.update(step, run.batches.batch(step), run.schedule.lr_scale(step))
            seconds = time.monotonic() - started
            print(
                f"{json.dumps(keys)}: {held_out_loss(run):.4f} after {run.schedule.steps} steps, {seconds:.0f} s",
                flush=True,
            )
            del run


if __name__ == "__main__":
    main()
