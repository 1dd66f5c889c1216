"""Runs the real workflow for a benchmark."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[1]


def command(folder: Path, config: dict[str, Any], target: str, cores: int | str = "all") -> list[str]:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(json.dumps(config))
    options = ["-s", ROOT / "Snakefile", "-d", folder, "--cores", cores, "--configfile", folder / "config.yaml"]
    return [sys.executable, "-m", "snakemake", target, *map(str, options)]


def measure(arguments: list[str]) -> tuple[float, int, str]:
    """Seconds, the peak of the summed resident memory of all its processes, and its output."""
    with tempfile.TemporaryFile("w+") as output:
        started, peak = time.monotonic(), 0
        process = psutil.Popen(arguments, stdout=output, stderr=subprocess.STDOUT, cwd=ROOT)
        while process.poll() is None:
            try:
                peak = max(peak, sum(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
                process.wait(0.2)
            except psutil.Error:
                continue
        seconds = time.monotonic() - started
        output.seek(0)
        text = output.read()
    if process.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{text[-3000:]}")
    return seconds, peak, text


def result(folder: Path, name: str) -> Any:
    return json.loads((folder / "results" / name).read_text())


def figures_of(module: str, *arguments: object) -> dict[str, float]:
    """Run a benchmark module in a process of its own, and read the JSON that it prints."""
    text = measure([sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)])[2]
    return dict(json.loads(next(line for line in reversed(text.splitlines()) if line.startswith("{"))))
