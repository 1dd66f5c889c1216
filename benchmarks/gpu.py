"""snakelm beside `transformers` on one GPU: pretraining at 124M parameters, packed fine-tuning and batched decoding.

python -m benchmarks.gpu [--device cuda] [--small]

It needs no network or data, and ends within 8 minutes. Each contender runs in a process of its own, on the same random
tokens, in the device's best precision; decoding is in float32. `--small` is a size for a CPU.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from benchmarks import gpu_tasks
from benchmarks.gpu_tasks import Size
from pipeline.errors import UserError

SECONDS = 450
LONGEST_TURN = 130
TASKS: dict[str, Callable[..., dict[str, float]]] = {
    "Pretraining": gpu_tasks.pretraining,
    "Packed fine-tuning": gpu_tasks.fine_tuning,
    "Batched decoding": gpu_tasks.decoding,
}
# The quick ones first, so that a slow compiler can cost only the last rows of the table.
CONTENDERS = [("transformers", False), ("snakelm", False), ("snakelm", True), ("transformers", True)]


def _turn(pipe: Connection, task: str, *arguments: object) -> None:
    try:
        pipe.send(TASKS[task](*arguments))
    except Exception as error:
        pipe.send(f"failed: {type(error).__name__}: {' '.join(str(error).split())[:200]}")


def _measured(seconds: float, task: str, size: Size, *arguments: object) -> dict[str, float] | str:
    # Forking saves the imports, and is unsafe once one of them has touched a GPU.
    context = multiprocessing.get_context("forkserver" if size.device == "cpu" else "spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_turn, args=(theirs, task, size, *arguments))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(seconds) else "out of time"
    except EOFError:
        return "failed: its process died"
    finally:
        process.join(1)
        process.kill()
        process.join()


def _row(found: dict[str, float] | str, first: dict[str, float] | str) -> str:
    if isinstance(found, str):
        return f"  {found}"
    ratio = "" if isinstance(first, str) else f"{found['speed'] / first['speed']:.2f}"
    return (
        f"{found['speed']:10,.0f}{ratio:>7}{found['share']:9.1%}{found['peak_memory'] / 1e6:9,.0f}"
        f"{found['first_step']:8.1f}{found['rate'] / 1e12:9.3g}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    end = time.monotonic() + SECONDS
    multiprocessing.set_forkserver_preload(["benchmarks.gpu_tasks"])
    try:
        size = Size.for_device(options.device, small=options.small)
    except UserError as error:
        parser.exit(1, f"{error}\n")
    print(size.describe(), flush=True)
    results: dict[str, dict[str, dict[str, float] | str]] = {task: {} for task in TASKS}
    for who, compiled in CONTENDERS:
        for task, own in results.items():
            if not (who == "snakelm" and compiled and TASKS[task] is gpu_tasks.decoding):  # It never compiles that.
                seconds = min(LONGEST_TURN, end - time.monotonic())
                found = _measured(seconds, task, size, who == "snakelm", compiled) if seconds > 0 else "out of time"
                own[who + ", compiled" * compiled] = found
    for task, own in results.items():
        print(f"\n{task:24}  tokens/s  ratio  of rate  peak MB  1st, s  TFLOP/s")
        for name, found in own.items():
            print(f"{name:24}{_row(found, own['transformers'])}")
    if any(isinstance(found, str) for own in results.values() for found in own.values()):
        parser.exit(1)


if __name__ == "__main__":
    main()
