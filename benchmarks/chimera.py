"""Chimera's chunked mixers against their recurrent forms, and its packed weights against float32.

python -m benchmarks.chimera [--size tiny] [--rows 2]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from pipeline.config.families import model_settings
from pipeline.config.tokenizers import tokenizer_settings
from pipeline.devices.runtime import Runtime
from pipeline.export.packed import write_packed
from pipeline.models.base import build_model
from pipeline.models.chimera.deltanet import delta_chunks, delta_steps
from pipeline.models.chimera.memory import Memory
from pipeline.models.chimera.mlstm import mlstm_chunks, mlstm_steps
from pipeline.models.chimera.network import MIXERS
from pipeline.models.chimera.span_knot import summary_chunks, summary_steps
from pipeline.models.folders import TrainingInfo, load_model, save_model
from pipeline.tokenization.base import Corpus, build_tokenizer

LENGTH, TURNS = 256, 7


def cores(settings, rows: int) -> dict[str, Callable[[bool], torch.Tensor]]:
    """Each mixer's equations alone, without the projections and the attention that both of its forms share."""
    heads, size, chunk = settings.heads, settings.head_dim, settings.gated_deltanet.chunk_size
    q, k, v = (F.normalize(torch.randn(rows, heads, LENGTH, size), dim=-1).requires_grad_() for _ in "qkv")
    share, log_share = (
        gate(torch.randn(rows, heads, LENGTH) + 2).requires_grad_() for gate in (F.sigmoid, F.logsigmoid)
    )
    start = [torch.randn(heads, size, size).mul(size**-0.5).requires_grad_() for _ in range(2)]
    zeros, outputs = torch.zeros(rows, heads, size, size), torch.randn(rows, LENGTH, settings.width, requires_grad=True)

    def form(steps: Callable, chunks: Callable, *inputs: torch.Tensor) -> Callable[[bool], Any]:
        return lambda recurrent: steps(*inputs) if recurrent else chunks(*inputs, chunk)

    def titans(recurrent: bool) -> torch.Tensor:
        memory = Memory.empty(start, rows)
        write, inputs = (
            memory.write_steps if recurrent else memory.write_chunks,
            (q, k, v, log_share, log_share, share / 64),
        )
        segments = zip(*(x.split(settings.titans.local_window_size, dim=2) for x in inputs), strict=True)
        return torch.cat([write(start, *segment) for segment in segments], dim=2)

    delta = form(delta_steps, delta_chunks, q, k, v, share, log_share, zeros)
    mlstm = form(mlstm_steps, mlstm_chunks, q, k, v, share, log_share, F.pad(zeros, (0, 1)), zeros[..., :1, :1])
    knot = form(
        summary_steps,
        summary_chunks,
        outputs,
        torch.randn(rows, LENGTH, requires_grad=True),
        torch.zeros(rows, 1, settings.width),
    )
    return {
        "GD": lambda recurrent: delta(recurrent)[0],
        "XM": lambda recurrent: mlstm(recurrent)[0],
        "TM": titans,
        "SK": lambda recurrent: delta(recurrent)[0].square().sum() + knot(recurrent).square().sum(),
    }


def race(label: str, forward: Callable[[bool], torch.Tensor]) -> None:
    times: dict[bool, list[float]] = {True: [], False: []}
    for _ in range(TURNS):
        for recurrent, own in times.items():
            started = time.perf_counter()
            forward(recurrent).square().sum().backward()
            own.append(1000 * (time.perf_counter() - started))
    slow, fast = map(statistics.median, times.values())
    print(f"{label}: recurrent {slow:.0f} ms, chunked {fast:.1f} ms: {slow / fast:.1f} times as fast")


def mixers(settings, rows: int) -> None:
    for kind, core in cores(settings, rows).items():
        mixer, x = MIXERS[kind](settings), torch.randn(rows, LENGTH, settings.width, requires_grad=True)
        race(kind, core)
        race(f"{kind}, whole layer", lambda recurrent, mixer=mixer, x=x: mixer(x, {}, recurrent=recurrent))


def packing(settings, folder: Path) -> None:
    tokenizer = build_tokenizer(tokenizer_settings({"kind": "bytes"}), Corpus(0, lambda _: iter([])))
    model = build_model(settings, tokenizer).eval()
    save_model(
        folder / "float", model, model.state_dict(), tokenizer, TrainingInfo("pretrain", 0, 0, 0.0, LENGTH, None)
    )
    write_packed(folder / "float", folder / "packed")
    packed = sum(tensor.nbytes for name, tensor in model.packed_weights().items() if name not in model.state_dict())
    whole, small = ((folder / name / "model.safetensors").stat().st_size / 1e6 for name in ("float", "packed"))
    row = torch.randint(256, (1, LENGTH))
    with torch.inference_mode():
        difference = float((load_model(folder / "packed").model.logits(row) - model.logits(row)).abs().max())
    print(f"ternary weights: {4 * model.parameter_counts()['ternary_parameters'] / packed:.1f} times as small")
    print(f"whole file: {whole:.1f} MB to {small:.1f} MB. Logits differ by at most {difference:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="tiny")
    parser.add_argument("--rows", type=int, default=2)
    options = parser.parse_args()
    Runtime.start("cpu", "fp32")
    torch.manual_seed(0)
    shape = model_settings({"arch": "chimera", "size": options.size})
    mixers(shape, options.rows)
    with tempfile.TemporaryDirectory() as name:
        packing(shape, Path(name))
