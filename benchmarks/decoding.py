"""Greedy decoding of a dense model folder: snakelm against `transformers`' `generate`, in turns.

python -m benchmarks.decoding MODEL [--tokens 128] [--repeats 7]
"""

import argparse
import statistics
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import snakelm
from pipeline.generation.decoding import generate
from pipeline.generation.sampling import Sampling
from pipeline.generation.text import text_prompt

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    saved, theirs = (
        snakelm.load(options.model, "cpu").saved,
        AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
    )
    prompt, count = text_prompt(saved, "Once upon a time there was a little girl who"), options.tokens
    theirs.generation_config.eos_token_id = None  # Both make the same number of tokens.

    def stock() -> list[int]:
        row = torch.tensor(prompt)[None]
        made = theirs.generate(row, attention_mask=torch.ones_like(row), max_new_tokens=count, do_sample=False)
        return made[0, len(prompt) :].tolist()

    def ours() -> list[int]:
        return np.concatenate(list(generate(saved.model, prompt, (), Sampling(count)))).tolist()

    ways = {"transformers": stock, "snakelm": ours}
    speeds: dict[str, list[float]] = {name: [] for name in ways}
    outputs = [way() for way in ways.values()]
    for _ in range(options.repeats):
        for name, way in ways.items():
            started = time.perf_counter()
            way()
            speeds[name].append(count / (time.perf_counter() - started))
    slow, fast = map(statistics.median, speeds.values())
    print(
        f"transformers {slow:.0f} tokens/s, snakelm {fast:.0f}: {fast / slow:.2f} times. Same tokens: "
        f"{outputs[0] == outputs[1]}"
    )
