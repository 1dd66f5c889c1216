"""Benchmark tasks for lm-evaluation-harness: its own by name, and one for each of the user's files."""

import json
import logging
import math
import os
import re
import statistics
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets

from pipeline.config.base import suggestion
from pipeline.data.documents import Document
from pipeline.errors import UserError, needing_extra
from pipeline.store.hashing import hash_value

with needing_extra("eval", "eval.tasks"):
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.evaluator import evaluate
    from lm_eval.tasks import TaskManager

Tasks = dict[str, dict[str, Any]]
"""`tasks` and `groups`, as the harness loads them."""
PLACE = re.compile(r"(:| row | item )\d+$")


def harness_tasks(names: Sequence[str], folder: Path, *, download: bool = False) -> Tasks:
    """The harness has no hook for where a task's data comes from, so its one call to `datasets` is replaced."""
    fetch = datasets.load_dataset

    def stored(*arguments: Any, **options: Any) -> Any:
        path = folder / hash_value([arguments, options])[:16]
        if download and not path.exists():
            fetch(*arguments, **options).save_to_disk(path)
        return datasets.load_from_disk(path, keep_in_memory=True)

    datasets.disable_progress_bars()
    manager = TaskManager()
    for name in set(names) - set(manager.all_tasks):
        near = suggestion(name, manager.all_tasks)
        raise UserError(
            f"eval.tasks: '{name}' is no file and no task of the harness. {near if len(near) < 200 else ''}"
        )
    try:
        with patch.object(datasets, "load_dataset", stored):
            return dict(manager.load(list(names)))
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"eval.tasks: cannot get the data of {', '.join(names)}: {str(error)[:300]}") from None


def _file_task(name: str, items: list[dict[str, Any]]) -> Any:
    """The fields are functions, since the harness would take a user's text in a string for a template."""
    if len(kinds := {item["kind"] for item in items}) > 1:
        raise UserError(f"eval.tasks: {name} mixes items of the kinds {' and '.join(sorted(kinds))}")
    kind = items[0]["kind"]
    metrics = {"pairs": ["acc"], "choices": ["acc", "acc_norm"], "questions": ["exact_match"]}[kind]
    config: dict[str, Any] = {
        "task": name,
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(items)},
        "test_split": "test",
        "output_type": "generate_until" if kind == "questions" else "multiple_choice",
        "doc_to_text": lambda item: item["question"] and f"Question: {item['question']}\nAnswer:",
        "doc_to_target": lambda item: item["answer"],
        "metric_list": [{"metric": metric, "aggregation": "mean", "higher_is_better": True} for metric in metrics],
    }
    if kind == "questions":
        config["generation_kwargs"] = {"until": ["\n"], "max_gen_toks": 64, "do_sample": False}
        config["process_results"] = lambda item, given: {"exact_match": float(_is_right(given[0], item))}
    else:
        config["doc_to_choice"] = lambda item: item["choices"]
    if kind == "pairs":  # The harness gives a tie to the first choice, which here is always the right one.
        config["process_results"] = lambda _, both: {
            "acc": ((both[0][0] > both[1][0]) + (both[0][0] >= both[1][0])) / 2
        }
    return ConfigurableTask(config=config)


def _bare(answer: str) -> str:
    return " ".join(answer.casefold().split()).rstrip(".!")


def _is_right(given: str, item: dict[str, Any]) -> bool:
    """An item that format 1 stored has one answer."""
    return _bare(given) in map(_bare, item.get("answers") or [item["answer"]])


def file_tasks(sources: Iterable[Iterable[Document]], taken: Collection[str] = ()) -> dict[str, Any]:
    """Each is named after its file."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    tasks: dict[str, Any] = {}
    for documents in sources:
        files: dict[str, list[dict[str, Any]]] = {}
        for document in documents:
            files.setdefault(PLACE.sub("", document.origin), []).append(json.loads(document.text))
        for file, items in files.items():
            name = re.sub(r"(\.\w+){1,2}$", "", file)
            while name in tasks or name in taken:
                name += "+"
            tasks[name] = _file_task(name, items)
    return tasks


def _chance(task: Any, limit: int | None) -> float | None:
    """Of a guess among the choices."""
    if task is None or task.config.output_type != "multiple_choice":
        return None
    return statistics.fmean(1 / len(task.doc_to_choice(doc)) for _, doc in task.doc_iterator(limit=limit))


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def run_tasks(
    model: Any, tasks: Tasks, limit: int | None = None, shots: int | None = None
) -> dict[str, dict[str, Any]]:
    """For each task and group: its first metric as `score`, with `stderr`, `chance` and `items`, and all `metrics`."""
    os.environ.setdefault("TQDM_DISABLE", "1")
    own = tasks["tasks"]
    for task in own.values():
        task.set_config("num_fewshot", (task.config.num_fewshot or 0) if shots is None else shots)
        task.set_fewshot_seed(1234)
    model.checks_greedy = any(
        task.config.output_type == "loglikelihood" or "exact_match" in str(task.config.metric_list)
        for task in own.values()
    )
    found, scores = evaluate(model, tasks, limit=limit, bootstrap_iters=1000, log_samples=False), {}
    for name, results in found["results"].items():
        values = {key.removesuffix(",none"): _number(value) for key, value in results.items() if "," in key}
        if metric := next((key for key, value in values.items() if "_stderr" not in key and value is not None), None):
            first, comma, rest = metric.partition(",")
            scores[name] = {
                "metric": metric,
                "score": values[metric],
                "stderr": values.get(f"{first}_stderr{comma}{rest}"),
                "chance": _chance(own.get(name), limit)
                if first.startswith("acc")
                else 0.0
                if first == "exact_match"
                else None,
                "items": found["n-samples"].get(name, {}).get("effective"),
                "metrics": values,
            }
    return scores
