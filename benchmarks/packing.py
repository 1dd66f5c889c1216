"""What the length of packed rows costs: the same chats as 8 rows of 1,024 tokens and as one of 8,192.

python -m benchmarks.packing CHATS [--repeats 3]

A step is two passes and the optimiser. The dense models have 4 layers of width 256.
Each length runs in a process of its own.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.running import command, figures_of, measure

SHORT, LONG = 1024, 8192
MODELS = {
    "qwen3, native step": ({}, "native"),
    "qwen3 in PyTorch": ({}, "torch"),
    "moth": ({"arch": "moth", "size": "small"}, "torch"),
    "qwen3 of transformers": ({}, "transformers"),
}


def step(results: Path, name: str, length: int) -> dict[str, object]:
    import numpy as np
    import torch

    from pipeline.config.families import model_settings
    from pipeline.config.training import SftSettings
    from pipeline.data.batch import Batch
    from pipeline.data.batches import PackedChats
    from pipeline.devices.runtime import Runtime
    from pipeline.models.base import ForwardOptions, build_model
    from pipeline.tokenization.base import load_tokenizer
    from pipeline.training.backends.native import NativeBackend
    from pipeline.training.backends.torch_backend import TorchBackend
    from pipeline.training.optim.param_groups import param_group_configs

    keys, code = MODELS[name]
    runtime = Runtime.start("cpu", "fp32")
    torch.manual_seed(0)
    settings = model_settings(keys | {"max_seq_len": LONG})
    model = build_model(settings, load_tokenizer(results / "tokenizer"))
    if code == "transformers":
        from transformers import Qwen3Config, Qwen3ForCausalLM

        from pipeline.models.hub.network import HubModel

        model = HubModel(settings, Qwen3ForCausalLM(Qwen3Config.from_dict(model.saved_config())), plain_head=True)
    count = LONG // SHORT
    rows = PackedChats.of(results / "chats", "train").fetch(range(count), [0] * count, count)
    chats = np.where(rows.documents > 0, rows.documents + SHORT * np.arange(count)[:, None], 0)
    batch = Batch(*(ids.reshape(-1, length) for ids in (rows.inputs, rows.targets, chats)))
    rules = param_group_configs(SftSettings(), settings.width, LONG, 100, "pretrained")
    kind = NativeBackend if code == "native" else TorchBackend
    backend = kind(model, rules, runtime, micro_tokens=LONG, grad_clip=1, seed=0)
    times = []
    for number in range(3):
        started = time.perf_counter()
        backend.update(number, batch, 0.1)
        times.append(time.perf_counter() - started)
    peak = runtime.peak_memory()
    with torch.no_grad():
        tensors = (torch.from_numpy(ids) for ids in (batch.inputs, batch.documents, batch.targets))
        losses = np.bincount(chats.ravel(), model.eval()(*tensors, ForwardOptions("fused")).nll_BT.ravel().numpy())
    return {"seconds": min(times), "peak_memory": peak, "losses": losses[losses > 0].tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        print(json.dumps(step(options.chats, options.step[0], int(options.step[1]))))
        return
    with tempfile.TemporaryDirectory() as folder:
        data = dict.fromkeys(("text", "chats"), str(options.chats.absolute()))
        config = {"data": data, "tokenizer": {"vocab_size": 2048}, "sft": {"seq_len": SHORT}}
        measure(command(Path(folder), config, "results/chats/manifest.json"))
        for name in MODELS:
            turns = [
                [figures_of("packing", Path(folder, "results"), "--step", name, length) for length in (SHORT, LONG)]
                for _ in range(options.repeats)
            ]
            seconds, memory = (
                [statistics.median(turn[side][key] for turn in turns) for side in (0, 1)]
                for key in ("seconds", "peak_memory")
            )
            losses = list(zip(*(run["losses"] for run in turns[0]), strict=True))
            print(
                f"{name}: {seconds[0]:.2f} and {seconds[1]:.2f} s ({seconds[1] / seconds[0]:.2f} times), "
                f"{memory[0] / 1e6:,.0f} and {memory[1] / 1e6:,.0f} MB ({memory[1] / memory[0]:.2f} times); the losses "
                f"of {len(losses)} chats differ by at most {max(abs(long / short - 1) for short, long in losses):.0e}",
                flush=True,
            )


if __name__ == "__main__":
    main()
