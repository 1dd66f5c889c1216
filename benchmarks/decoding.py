"""Greedy decoding of a dense model folder, one prompt at a time and many at once: snakelm against `transformers`.

python -m benchmarks.decoding MODEL [--tokens 128] [--prompts 64] [--repeats 5]
"""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM

import snakelm
from benchmarks.gpu_tasks import stock_continuations
from pipeline.data.sources.synthetic import generate
from pipeline.generation.batching import continuations
from pipeline.generation.sampling import Sampling
from pipeline.generation.text import text_prompt

TIMED_ALONE = 4

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name, default in (("tokens", 128), ("prompts", 64), ("repeats", 5)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    saved = snakelm.load(options.model, "cpu").saved
    theirs = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    stories = [record.value["text"].split() for record in generate("stories", options.prompts)]
    prompts = [text_prompt(saved, " ".join(words[: 4 + 7 * index % 25])) for index, words in enumerate(stories)]

    def ours(some: list) -> list[list[int]]:
        return [made.tolist() for made in continuations(saved.model, some, Sampling(options.tokens))]

    def stock(some: list) -> list[list[int]]:
        return stock_continuations(theirs, some, options.tokens)

    ways = {
        "transformers, one by one": lambda: [stock([prompt])[0] for prompt in prompts[:TIMED_ALONE]],
        "snakelm, one by one": lambda: [ours([prompt])[0] for prompt in prompts[:TIMED_ALONE]],
        "transformers, in a batch": lambda: stock(prompts),
        "snakelm, in a batch": lambda: ours(prompts),
    }
    expected = [ours([prompt])[0] for prompt in prompts]
    same = {name: [one == other for one, other in zip(way(), expected, strict=False)] for name, way in ways.items()}
    speeds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(options.repeats):
        for name, way in ways.items():
            started = time.perf_counter()
            speeds[name].append(sum(map(len, way())) / (time.perf_counter() - started))
    for name, own in speeds.items():
        agreeing = f"{sum(same[name])} of {len(same[name])}"
        print(f"{name:26}{statistics.median(own):8,.0f} tokens/s; {agreeing} prompts get snakelm's tokens alone")
