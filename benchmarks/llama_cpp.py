"""Greedy decoding of a Hub model in 8 bits: snakelm against `llama-server` with q8_0, in turns.

python -m benchmarks.llama_cpp REQUESTS.csv [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--repeats 3]

The first column of REQUESTS has short questions. Both get the same token ids, and may reuse a prefix that they share.
It also times `snakelm generate` from its start to its first token.
"""

import argparse
import csv
import os
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import requests

import snakelm
from benchmarks.hub_runs import MODEL
from benchmarks.running import SNAKELM, command, measure
from pipeline.export.serving import write_served
from pipeline.generation.batching import continuations
from pipeline.generation.sampling import Sampling
from pipeline.generation.text import chat_prompt

LONG_ANSWER = 128
SHORT_ANSWER = 16
REQUESTS = 256
THREADS = len(os.sched_getaffinity(0))


@contextmanager
def llama_server(gguf: Path, slots: int) -> Iterator[Callable[[list[Any], int], None]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--model", gguf, "--port", port, "--threads", THREADS, "--parallel", slots, "--ctx-size", 256 * slots]
    session = requests.Session()
    session.trust_env = False
    session.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=slots))

    def complete(prompts: list[Any], tokens: int) -> None:
        def ask(prompt: Any) -> None:
            body = {"prompt": prompt.tolist(), "n_predict": tokens, "temperature": 0, "top_k": 1, "ignore_eos": True}
            session.post(f"http://127.0.0.1:{port}/completion", json=body, timeout=600).raise_for_status()

        with ThreadPoolExecutor(slots) as pool:
            list(pool.map(ask, prompts))

    with subprocess.Popen(["llama-server", *map(str, options)], stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(requests.ConnectionError):
                    if session.get(f"http://127.0.0.1:{port}/health", timeout=10).ok:
                        break
                time.sleep(0.1)
            yield complete
        finally:
            server.kill()


def seconds_of(work: Callable[..., Any], *arguments: Any) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def first_token_seconds(folder: Path, *options: str) -> float:
    arguments = [*SNAKELM, "generate", str(folder), "--chat", "--prompt", "Hello", *options]
    started = time.perf_counter()
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read()
    return seconds


def race(folder: Path, gguf: Path, questions: list[str], options: argparse.Namespace) -> dict[str, list[float]]:
    models = {"snakelm": snakelm.load(folder, "cpu"), "snakelm in 8 bits": snakelm.load(folder, "cpu", quantize="int8")}
    prompts = [
        chat_prompt(models["snakelm"].saved, {"messages": [{"role": "user", "content": one}]}) for one in questions
    ]
    tasks = {
        "one prompt, tokens/s": (prompts[:1], LONG_ANSWER, LONG_ANSWER, [1]),
        f"{REQUESTS} requests, requests/s": (prompts, SHORT_ANSWER, REQUESTS, options.slots),
    }
    found: dict[str, list[float]] = {}
    for _ in range(options.repeats):
        for task, (own, tokens, work, slot_counts) in tasks.items():
            for slots in slot_counts:
                with llama_server(gguf, slots) as complete:
                    complete(own[:1], 2)
                    found.setdefault(f"{task}: llama-server, {slots} slots", []).append(
                        work / seconds_of(complete, own, tokens)
                    )
            for name, model in models.items():
                continuations(model.saved.model, own[:1], Sampling(2))
                seconds = seconds_of(continuations, model.saved.model, own, Sampling(tokens))
                found.setdefault(f"{task}: {name}", []).append(work / seconds)
        found.setdefault("seconds to the first token", []).append(first_token_seconds(folder))
        found.setdefault("the same in 8 bits", []).append(first_token_seconds(folder, "--quantize", "int8"))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--slots", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--keep", type=Path, help="work in this folder, and reuse what it holds")
    options = parser.parse_args()
    with options.requests.open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))[1:]
    questions = [row[0] for row in rows[:: len(rows) // REQUESTS][:REQUESTS]]
    with tempfile.TemporaryDirectory() as name:
        work = (options.keep or Path(name)).absolute()
        config = {"data": {"chats": {"synthetic": "sorting"}}, "sft": {"init": options.model}}
        measure(command(work, config, "results/start/model"))
        write_served(work / "results/start/model", work / "model.gguf", work / "Modelfile", "q8_0")
        for label, figures in race(work / "results/start/model", work / "model.gguf", questions, options).items():
            print(f"{label}: {statistics.median(figures):.2f}")


if __name__ == "__main__":
    main()
