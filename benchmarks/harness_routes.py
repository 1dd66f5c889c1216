"""A stock model's scores on task files, through our adapter and through the harness's own `hf` model.

python -m benchmarks.harness_routes MODEL FILE... [--limit N]
"""

import argparse
import json
from pathlib import Path

from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM

import snakelm
from pipeline.data.documents import Document
from pipeline.data.schemas.parser import RecordParser
from pipeline.evaluation.adapter import Adapter
from pipeline.evaluation.tasks import file_tasks, run_tasks


def documents(path: Path) -> list[Document]:
    return [
        Document(json.dumps(*RecordParser("task", {}).read(json.loads(line))), path.name, 0, True)
        for line in path.read_bytes().splitlines()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("files", type=Path, nargs="+", help="JSONL")
    parser.add_argument("--limit", type=int)
    options = parser.parse_args()
    files = [documents(path)[: options.limit] for path in options.files]
    adapter = Adapter(snakelm.load(options.model, "cpu").saved)
    ours = run_tasks(adapter, {"tasks": file_tasks(files), "groups": {}})
    stock = HFLM(options.model, device="cpu", dtype="float32", batch_size=32)
    tasks = list(file_tasks(files).values())
    theirs = simple_evaluate(stock, tasks=tasks)["results"]
    for name, own in ours.items():
        print(f"{name}: {own['score']:.4f} through the adapter, {theirs[name][own['metric'] + ',none']:.4f} through hf")
