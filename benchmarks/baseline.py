"""The baseline: `transformers`' Qwen3 with fused AdamW, on the token files of a snakelm run.

python -m benchmarks.baseline RESULTS --seconds 480 [--layers 2 --width 128 --rows 8 --lr 2e-3 ...]

It prints JSON. The clock starts after two warm-up steps, so it doesn't pay for imports or compilation.
"""

import argparse
import json
import math
import resource
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import Qwen3Config, Qwen3ForCausalLM

from pipeline.data.batches import Batches, TokenWindows
from pipeline.data.documents import read_documents
from pipeline.data.token_files import TokenStream
from pipeline.devices.allocator import keep_freed_memory
from pipeline.devices.runtime import has_bf16
from pipeline.tokenization.base import Tokenizer, load_tokenizer

LENGTH = 256
WARMUP = 0.05


@torch.no_grad()
def bits_per_byte(model: Qwen3ForCausalLM, tokenizer: Tokenizer, documents: Path) -> float:
    nats = size = 0.0
    for document in read_documents(documents):
        ids = torch.tensor([tokenizer.end_of_text, *tokenizer.encode(document.text).tolist()])
        for inputs, targets in zip(ids[:-1].split(LENGTH), ids[1:].split(LENGTH), strict=True):
            nats += float(F.cross_entropy(model(inputs[None]).logits[0], targets, reduction="sum"))
        size += document.size
    return nats / math.log(2) / size


def run(options: argparse.Namespace) -> dict[str, float]:
    if options.allocator:
        keep_freed_memory()
    torch.manual_seed(0)
    tokenizer, heads = load_tokenizer(options.results / "tokenizer"), options.width // options.head_dim
    stream = TokenStream(sorted(options.results.glob("tokens/train*.bin")), tokenizer)
    batches = Batches(TokenWindows([stream], [1], LENGTH), options.rows, seed=0)
    config = Qwen3Config(
        vocab_size=tokenizer.vocab_size,
        hidden_size=options.width,
        intermediate_size=3 * options.width,
        num_hidden_layers=options.layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=options.head_dim,
        use_cache=False,
    )
    model = Qwen3ForCausalLM(config)
    forward, weights = torch.compile(model) if options.compile else model, list(model.parameters())
    groups = [
        {"params": [w for w in weights if (w.ndim > 1) == decays], "weight_decay": 0.1 * decays} for decays in (0, 1)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, options.beta2), fused=True)

    def update(step: int, lr: float) -> None:
        batch = batches.batch(step)
        inputs, targets = torch.from_numpy(batch.inputs), torch.from_numpy(batch.targets)
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bf16(torch.device("cpu"))):
            loss = forward(inputs, labels=inputs, shift_labels=targets).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()

    started = time.monotonic()
    update(0, 0.0)
    first, steps = time.monotonic() - started, 0
    update(0, 0.0)
    started = time.monotonic()
    while (done := (time.monotonic() - started) / options.seconds) < 1:
        update(steps, options.lr * min((done + 1e-3) / WARMUP, (1 - done) / (1 - WARMUP)))
        steps += 1
    figures = {
        "tokens_per_second": batches.tokens(steps) / (time.monotonic() - started),
        "tokens": batches.tokens(steps),
    }
    figures |= {"first_step": first, "peak_memory": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}
    if options.score:
        figures["bits_per_byte"] = bits_per_byte(model.eval(), tokenizer, options.results / "data" / "val.parquet")
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    defaults = {"seconds": 480.0, "layers": 2, "width": 128, "head-dim": 32, "rows": 8, "lr": 2e-3, "beta2": 0.95}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    for flag in ("compile", "allocator", "score"):
        parser.add_argument(f"--{flag}", action="store_true")
    print(json.dumps(run(parser.parse_args())))
