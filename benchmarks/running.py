"""Runs the real workflow for a benchmark."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[1]
SNAKELM = [sys.executable, "-m", "pipeline.cli"]


def command(
    folder: Path, config: dict[str, Any], target: str, cores: int | str = "all", root: Path = ROOT
) -> list[str]:
    """`root` is the checkout of snakelm to run."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(json.dumps(config))
    options = ["-s", root / "Snakefile", "-d", folder, "--cores", cores, "--configfile", folder / "config.yaml"]
    return [sys.executable, "-P", "-m", "snakemake", target, *map(str, options)]


def measure(arguments: list[str], every: float = 0.2) -> tuple[float, int, str]:
    """Seconds, the peak of the summed resident memory of all its processes (read so often), and its output."""
    with tempfile.TemporaryFile("w+") as output:
        started, peak = time.monotonic(), 0
        process = psutil.Popen(arguments, stdout=output, stderr=subprocess.STDOUT, cwd=ROOT)
        while process.poll() is None:
            try:
                peak = max(peak, sum(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
                process.wait(every)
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


def timed_pretraining(
    folder: Path, config: dict[str, Any], seconds: float, seed: int, root: Path = ROOT
) -> dict[str, float]:
    """With `size: auto`, from no results and an empty compile cache. It scores the last weights, not the best."""
    model = config.get("model", {}) | {"size": "auto"}
    config = config | {"device": "cpu", "seed": seed, "model": model, "pretrain": {"minutes": seconds / 60}}
    for made in ("results", ".snakemake"):
        shutil.rmtree(folder / made, ignore_errors=True)
    with tempfile.TemporaryDirectory() as cache:
        arguments = command(folder, config, "results/pretrain/model", root=root)
        measure(["env", f"XDG_CACHE_HOME={cache}", *arguments], every=30)
    manifest = result(folder, "pretrain/manifest.json")
    arguments = ["score", folder / "results/pretrain/ckpt_100", folder / "results/data/val.parquet"]
    scores = json.loads(measure([*SNAKELM, *map(str, arguments)])[2])
    jobs = [json.loads(path.read_text()) for path in (folder / ".snakemake" / "metadata").iterdir() if path.is_file()]
    ended, started = max((job["endtime"], job["starttime"]) for job in jobs if job["rule"] == "pretrain")
    resolved = manifest["resolved"]
    return {
        "bits_per_byte": scores["bits_per_byte"],
        "bytes": scores["bytes"],
        "seconds": round(ended - started, 1),
        "ids": result(folder, "tokenizer/manifest.json")["counts"]["vocab_size"],
        **{key: resolved["model"][key] for key in ("layers", "width")},
        **{key: resolved[key] for key in ("global_batch", "dropout")},
        **{key: manifest[key] for key in ("tokens", "epochs")},
    }


def figures_of(module: str, *arguments: object) -> dict[str, float]:
    """Run a benchmark module in a process of its own, and read the JSON that it prints."""
    text = measure([sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)])[2]
    return dict(json.loads(next(line for line in reversed(text.splitlines()) if line.startswith("{"))))
