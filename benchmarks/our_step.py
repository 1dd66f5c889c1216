"""snakelm's side of `benchmarks.throughput`: its real back end and batches, timed as the baseline is."""

import argparse
import json
import time
from pathlib import Path

from pipeline.config.families import model_settings
from pipeline.config.training import PretrainSettings
from pipeline.data.batches import TokenWindows
from pipeline.data.token_files import TokenStream
from pipeline.machine import available_cpus
from pipeline.tokenization.base import load_tokenizer
from pipeline.training.budget import resolve_settings
from pipeline.training.spec import TrainingSpec
from pipeline.training.trainer import Trainer


def run(options: argparse.Namespace) -> dict[str, float]:
    tokenizer = load_tokenizer(options.results / "tokenizer")
    rows = TokenWindows([TokenStream(sorted(options.results.glob("tokens/train*")), tokenizer)], [1], 256)
    shortcuts = {"count_init": False, "short_rows": 0, "sampled_softmax": int(options.sampled)}
    code = {"kernels": options.kernels, "compile": options.compile, "precision": options.precision}
    settings = PretrainSettings(steps=1000, batch_size=options.rows, **shortcuts, **code)
    model = model_settings(json.loads(options.model))
    spec = TrainingSpec("pretrain", settings, model, tokenizer, rows, rows, 0, device=options.device)
    runtime = spec.backend.start(options.device, options.precision, available_cpus(), spec.distributed)
    parts = Trainer(spec, resolve_settings(spec, runtime), runtime)

    def update(step: int) -> None:
        float(parts.backend.update(step, parts.batches.batch(step), parts.schedule.lr_scale(step))["loss"])

    started = time.monotonic()
    update(0)
    first, steps = time.monotonic() - started, 0
    update(1)
    rate, started = runtime.matmul_flops(0.5), time.monotonic()
    while time.monotonic() - started < options.seconds:
        update(2 + steps)
        steps += 1
    speed = parts.batches.tokens(steps) / (time.monotonic() - started)
    flops = model.flops_per_token(tokenizer.vocab_size, rows.length)
    figures = {"tokens_per_second": speed, "first_step": first, "peak_memory": runtime.peak_memory()}
    return figures | {"flops_per_token": flops, "matmul_flops": max(rate, runtime.matmul_flops(0.5))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--model", default='{"layers": 4, "width": 256}', help="the model's keys, as JSON")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, default=16)
    for name in ("kernels", "precision"):
        parser.add_argument(f"--{name}", default="auto")
    for flag in ("compile", "sampled"):
        parser.add_argument(f"--{flag}", action="store_true")
    print(json.dumps(run(parser.parse_args())))
