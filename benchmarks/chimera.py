"""Chimera's chunked mixers against their recurrent forms, and its packed weights against float32.

python -m benchmarks.chimera [--size tiny] [--rows 2]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

from pipeline.config.models import model_settings
from pipeline.config.tokenizers import tokenizer_settings
from pipeline.export.packed import write_packed
from pipeline.models.base import build_model
from pipeline.models.chimera.network import MIXERS
from pipeline.models.folders import Training, load_model, save_model
from pipeline.runtime import Runtime
from pipeline.tokenization.base import Corpus, build_tokenizer

LENGTH, TURNS = 256, 7


def mixers(settings, rows: int) -> None:
    for kind, build in MIXERS.items():
        mixer, x = build(settings), torch.randn(rows, LENGTH, settings.width, requires_grad=True)
        times: dict[bool, list[float]] = {True: [], False: []}
        for _ in range(TURNS):
            for recurrent, own in times.items():
                started = time.perf_counter()
                mixer(x, {}, recurrent=recurrent).square().sum().backward()
                own.append(1000 * (time.perf_counter() - started))
        slow, fast = map(statistics.median, times.values())
        print(f"{kind}: recurrent {slow:.0f} ms, chunked {fast:.1f} ms: {slow / fast:.1f} times as fast")


def packing(settings, folder: Path) -> None:
    tokenizer = build_tokenizer(tokenizer_settings({"kind": "bytes"}), Corpus(0, lambda _: iter([])))
    model = build_model(settings, tokenizer).eval()
    save_model(folder / "float", model, model.state_dict(), tokenizer, Training("pretrain", 0, 0, 0.0, LENGTH, None))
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
