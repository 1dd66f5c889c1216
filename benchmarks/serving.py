"""`snakelm serve` with 1 and with 16 clients, which share its cores. Each sends a request when its last is answered.

python -m benchmarks.serving MODEL PROMPTS.csv COLUMN [--requests 64]

The answers are greedy, and their limits range from 10 to 90 tokens, so that they end at different times.
"""

import argparse
import csv
import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.running import SNAKELM

Body = dict[str, Any]


def request_for(prompt: str, **options: Any) -> Body:
    return {"messages": [{"role": "user", "content": prompt}], **options}


def answers(port: int, requests: list[Body]) -> list[str]:
    """One client, on one connection."""
    connection = HTTPConnection("127.0.0.1", port)
    found = []
    for body in requests:
        connection.request(
            "POST", "/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        found.append(json.load(connection.getresponse())["choices"][0]["message"]["content"])
    return found


def time_server(model: str, requests: list[Body]) -> None:
    with subprocess.Popen([*SNAKELM, "serve", model, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(next(found[1] for line in server.stderr if (found := re.search(r":(\d+)/v1", line))))
            answers(port, requests[: len(requests) // 16])
            alone: list[str] = []
            for clients in (1, 16):
                started = time.perf_counter()
                with ThreadPoolExecutor(clients) as pool:
                    found = list(pool.map(answers, [port] * clients, [requests[at::clients] for at in range(clients)]))
                speed = len(requests) / (time.perf_counter() - started)
                alone = alone or found[0]
                are_same = found == [alone[at::clients] for at in range(clients)]
                print(f"serve, {clients} clients: {speed:,.2f} requests/s, the same answers: {are_same}", flush=True)
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("column")
    parser.add_argument("--requests", type=int, default=64)
    options = parser.parse_args()
    random = Random(0)
    with options.prompts.open(encoding="utf-8", newline="") as file:
        rows = random.sample(list(csv.DictReader(file)), options.requests)
    requests = [request_for(row[options.column], temperature=0, max_tokens=random.randint(10, 90)) for row in rows]
    time_server(options.model, requests)


if __name__ == "__main__":
    main()
