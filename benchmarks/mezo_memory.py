"""The peak memory of MeZO's steps, beside that of inference and of AdamW on the same batch.

python -m benchmarks.mezo_memory [--model '{"size": "103m"}'] [--rows 2]

Each runs in a process of its own. The figures leave out what the process held before it built the model.
"""

import argparse
import json

import numpy as np
import psutil

from benchmarks.running import figures_of

WAYS = {
    "inference": {"optimizer": "mezo"},
    "MeZO": {"optimizer": "mezo"},
    "MeZO with momentum": {"optimizer": "mezo", "mezo": {"momentum": 0.9}},
    "AdamW": {"optimizer": "adamw"},
}
IDS, LENGTH = 4096, 256


def run(options: argparse.Namespace) -> dict[str, float]:
    from pipeline.config.families import model_settings
    from pipeline.config.tokenizers import tokenizer_settings
    from pipeline.config.training import PretrainSettings
    from pipeline.data.batch import Batch
    from pipeline.devices.runtime import Runtime
    from pipeline.models.base import build_model
    from pipeline.tokenization.base import Corpus, build_tokenizer
    from pipeline.training.backends.mezo import MezoBackend
    from pipeline.training.backends.torch_backend import TorchBackend
    from pipeline.training.optim.param_groups import param_group_configs

    runtime, settings = Runtime.start("cpu", "fp32"), PretrainSettings(**WAYS[options.way])
    tokenizer = build_tokenizer(tokenizer_settings({"kind": "bytes"}), Corpus(0, lambda _: iter([])))
    tokenizer.vocab_size, rows = IDS, np.random.default_rng(0).integers(IDS, size=(options.rows, LENGTH + 1))
    before, shape = psutil.Process().memory_info().rss, model_settings(json.loads(options.model))
    kind = MezoBackend if settings.optimizer == "mezo" else TorchBackend
    rules, batch = param_group_configs(settings, shape.width, rows.size, 3, "random"), Batch(rows[:, :-1], rows[:, 1:])
    backend = kind(build_model(shape, tokenizer), rules, runtime, micro_tokens=rows.size, grad_clip=1, seed=0)
    for step in range(3):
        backend.evaluate([batch]) if options.way == "inference" else backend.update(step, batch, 1.0)
    return {"bytes": runtime.peak_memory() - before}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default='{"size": "103m"}', help="the model's keys, as JSON")
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--way", choices=WAYS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.way:
        print(json.dumps(run(given)))
    else:
        peaks = {
            way: figures_of("mezo_memory", "--model", given.model, "--rows", given.rows, "--way", way)["bytes"]
            for way in WAYS
        }
        for way, peak in peaks.items():
            print(f"{way}: {peak / 1e6:,.0f} MB, {peak / peaks['inference']:.2f} times inference")
