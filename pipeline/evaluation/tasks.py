"""Loads and runs benchmark tasks with lm-evaluation-harness: its own tasks, and one for each of the user's files."""

import json
import logging
import math
import numbers
import os
import random
import re
import statistics
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import numpy as np

from pipeline.config.base import suggestion
from pipeline.config.outputs import LEAST_ANSWER_TOKENS
from pipeline.data.documents import Document
from pipeline.errors import UserError, needing_extra
from pipeline.evaluation.adapter import Adapter, ChatPrompt, generation_options
from pipeline.evaluation.scoring import identify
from pipeline.evaluation.uncertainty import seeded_sample
from pipeline.store.hashing import hash_value

with needing_extra("eval", "eval.tasks"):
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
    from lm_eval.evaluator import evaluate
    from lm_eval.tasks import TaskManager

log = logging.getLogger(__name__)

Tasks = dict[str, dict[str, Any]]
"""`tasks` and `groups`, as the harness loads them."""
POSITION_SUFFIX = re.compile(r"(:| row | item )\d+$")


def _check_can_run(name: str, task: Any) -> None:
    if getattr(task, "UNSAFE_CODE", False):
        raise UserError(f"eval.tasks: {name} runs the code that the model writes, which snakelm doesn't. Remove it.")
    if getattr(task, "MULTIMODAL", False):
        raise UserError(f"eval.tasks: {name} has images or sound, and the model reads only text. Remove it.")
    if task.config.output_type == "generate_until":
        generation_options(name, task.config.generation_kwargs or {})


def _freeze_items(task: Any) -> None:
    """Prepares a task's items once. The harness does so at each read, and relies on the cache of `datasets`.

    Data in memory has no cache. A task that shuffles its choices would be asked in one order and scored in another.
    """
    items = task.task_docs
    setattr(task, "test_docs" if task.has_test_docs() else "validation_docs", lambda: items)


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
            f"eval.tasks: '{name}' is neither a file nor a task of the harness. {near if len(near) < 200 else ''}"
        )
    # As the harness does. Some tasks shuffle their choices with these generators.
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    try:
        with patch.object(datasets, "load_dataset", stored):
            tasks = dict(manager.load(list(names)))
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"eval.tasks: cannot get the data of {', '.join(names)}: {str(error)[:300]}") from None
    for name, task in tasks["tasks"].items():
        _check_can_run(name, task)
        _freeze_items(task)
    return tasks


def _good_is_likelier(_: dict[str, Any], both: Sequence[tuple[float, bool]]) -> dict[str, float]:
    """A tie counts half. The harness would give it to the first choice, which in a pair is always the right one."""
    good, bad = (score for score, _ in both)
    return {"acc": ((good > bad) + (good >= bad)) / 2}


def _as_messages(max_tokens: int) -> dict[str, Any]:
    """Task settings for a chat model: the question is the user's message, unchanged, and the answer ends at EOS."""
    return {
        "description": "system",  # The harness looks this up in the item.
        "doc_to_text": lambda item: item["question"],
        "generation_kwargs": {"until": [], "max_gen_toks": max_tokens, "do_sample": False},
    }


def _file_task(name: str, items: list[dict[str, Any]], max_tokens: int, *, chat: bool) -> Any:
    """The fields are functions, since the harness would treat a string with the user's text as a Jinja template."""
    if len(kinds := {item["kind"] for item in items}) > 1:
        raise UserError(f"eval.tasks: {name} mixes items of the kinds {' and '.join(sorted(kinds))}")
    kind = items[0]["kind"]
    if kind == "questions":  # A token has at least one byte, so every right answer fits.
        max_tokens = max(max_tokens, *(len(item["answer"].encode()) + 1 for item in items))
    metrics = {"pairs": ["acc"], "choices": ["acc", "acc_norm"], "questions": ["exact_match"]}[kind]
    config: dict[str, Any] = {
        "task": name,
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list([{"system": ""} | item for item in items])},
        "test_split": "test",
        "fewshot_split": "test",  # Only if it is named does the harness keep an item out of its own shots.
        "output_type": "generate_until" if kind == "questions" else "multiple_choice",
        "doc_to_text": lambda item: item["question"] and f"Question: {item['question']}\nAnswer:",
        "doc_to_target": lambda item: item["answer"],
        "metric_list": [{"metric": metric, "aggregation": "mean", "higher_is_better": True} for metric in metrics],
    }
    if kind == "questions":
        config["generation_kwargs"] = {"until": ["\n"], "max_gen_toks": max_tokens, "do_sample": False}
        config["process_results"] = lambda item, given: {"exact_match": float(_is_right(given[0], item))}
    else:
        config["doc_to_choice"] = lambda item: item["choices"]
    if kind == "questions" and chat:
        config |= _as_messages(max_tokens)
    if kind == "pairs":
        config |= {"process_results": _good_is_likelier, "num_fewshot": 0}
    return ConfigurableTask(config=config)


def _normalized(answer: str) -> str:
    return " ".join(answer.casefold().split()).rstrip(".!")


def _is_right(given: str, item: dict[str, Any]) -> bool:
    """The whole answer counts, or its first line, or what follows its `####`. An item of format 1 has one answer."""
    readings = (given, given.partition("\n")[0], given.rpartition("####")[2])
    return not set(map(_normalized, readings)).isdisjoint(map(_normalized, item.get("answers") or [item["answer"]]))


def file_tasks(
    sources: Iterable[Iterable[Document]],
    taken: Collection[str] = (),
    max_tokens: int = LEAST_ANSWER_TOKENS,
    *,
    chat: bool = False,
) -> dict[str, Any]:
    """One task per file, named after it and unlike the names in `taken`. `chat` words them for a chat template."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    tasks: dict[str, Any] = {}
    for documents in sources:
        files: dict[str, list[dict[str, Any]]] = {}
        for document in documents:
            files.setdefault(POSITION_SUFFIX.sub("", document.origin), []).append(json.loads(document.text))
        for file, items in files.items():
            name = re.sub(r"(\.\w+){1,2}$", "", file)
            while name in tasks or name in taken:
                name += "+"
            tasks[name] = _file_task(name, items, max_tokens, chat=chat)
    return tasks


def _has_own_scoring(task: Any) -> bool:
    return type(task) is not ConfigurableTask or task.config.process_results not in (None, _good_is_likelier)


def _asks_if_greedy(task: Any) -> bool:
    if task.config.output_type == "multiple_choice":
        return _has_own_scoring(task) or "exact_match" in str(task.config.metric_list)
    return task.config.output_type == "loglikelihood" or type(task) is not ConfigurableTask


def _chance(task: Any, metric: str, sample: list[int] | None) -> float | None:
    """The score of a random guess. For multiple choice it is known only where exactly one choice is right."""
    if metric == "exact_match":
        return 0.0
    if task is None or task.config.output_type != "multiple_choice" or not metric.startswith("acc"):
        return None
    if _has_own_scoring(task) or task.multiple_target:
        return None
    return statistics.fmean(1 / len(task.doc_to_choice(doc)) for _, doc in task.doc_iterator(samples=sample))


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None


def _set_shots(name: str, task: Any, shots: int | None) -> None:
    """As in the harness, a task that is fixed at 0 shots stays at 0."""
    own = task.config.num_fewshot
    if own == 0 and shots:
        log.info(f"{name} is fixed at 0 shots, so eval.shots does not apply to it")
    count = (own or 0) if shots is None or own == 0 else shots
    among_its_items = task.config.fewshot_split == task.config.test_split
    if count and among_its_items and task.config.test_split and count >= (items := len(task.fewshot_docs())):
        raise UserError(f"eval.shots: {name} has {items} items, too few for {count} examples before each. Lower it.")
    task.set_config("num_fewshot", count)
    task.set_fewshot_seed(DEFAULT_OTHER_SEED)


def _ask_through_template(task: Any, model: Adapter) -> None:
    """The harness's own switch holds for all tasks, and would put choices and likelihoods into the template too."""
    build = task.build_all_requests
    chat = {"apply_chat_template": True, "fewshot_as_multiturn": True, "chat_template": model.apply_chat_template}
    task.build_all_requests = lambda **options: build(**options | chat)


def _was_templated(task: Any) -> bool:
    """Whether the chat template was applied. Only the prompts show that, since a task's own code may build them."""
    return isinstance(task.instances[0].args[0], ChatPrompt)


def _conditions(name: str, model: Adapter, tasks: Tasks, found: dict[str, Any]) -> dict[str, Any]:
    """What a published score must state. A group's counts are the sums over its tasks."""
    group = tasks["groups"].get(name)
    members = [task.task_name for task in group.get_all_tasks()] if group else [name]
    items, all_items = (sum(found["n-samples"][member][key] for member in members) for key in ("effective", "original"))
    return {
        "items": items,
        "all_items": all_items,
        "sampled": items < all_items,
        "chat_template": any(_was_templated(tasks["tasks"][member]) for member in members),
        "cut": sum(task in members for task, _ in model.cut),
        "unended": sum(task in members for task, _ in model.unended),
        "past_trained": sum(task in members for task, _ in model.past_trained),
        "seq_len": model.seq_len,
        "trained_len": model.trained_len,
        "shots": found["n-shot"].get(name),
        "version": found["versions"].get(name),
    } | ({"members": members} if group else {})


def _measured_on(name: str, tasks: Tasks, entry: dict[str, Any]) -> str:
    """Hashes the scored items and how they were asked. The window counts only where it cut an item."""
    members = (tasks["tasks"][member] for member in entry.get("members", [name]))
    items = [list({request.doc_id: request.doc for request in task.instances}.values()) for task in members]
    asked = [entry[key] for key in ("metric", "shots", "version", "chat_template")]
    return identify(json.dumps(items, sort_keys=True, default=str), asked, entry["cut"] and entry["seq_len"])


def run_tasks(
    model: Adapter, tasks: Tasks, limit: int | None = None, shots: int | None = None, *, chat: bool = False
) -> dict[str, dict[str, Any]]:
    """For each task and group: its first metric as `score`, with `stderr` and `chance`, and all `metrics`.

    `limit` takes a seeded sample of each task. With `chat`, generative tasks go through the model's chat template.
    """
    os.environ.setdefault("DISABLE_MULTIPROC", "1")  # Else each bootstrap forks once per core of the machine.
    own = tasks["tasks"]
    for name, task in own.items():
        _set_shots(name, task, shots)
        if chat and task.config.output_type == "generate_until":
            _ask_through_template(task, model)
    sizes = {name: len(task.eval_docs) for name, task in own.items()}
    samples = {name: seeded_sample(size, limit) for name, size in sizes.items() if limit and limit < size}
    model.checks_greedy = any(map(_asks_if_greedy, own.values()))
    found = evaluate(model, tasks, samples=samples, bootstrap_iters=1000, log_samples=False)
    scores = {}
    for name, results in found["results"].items():
        values = {key.removesuffix(",none"): _number(value) for key, value in results.items() if "," in key}
        if metric := next((key for key, value in values.items() if "_stderr" not in key and value is not None), None):
            first, comma, rest = metric.partition(",")
            scores[name] = {
                "metric": metric,
                "score": values[metric],
                "stderr": values.get(f"{first}_stderr{comma}{rest}"),
                "chance": _chance(own.get(name), first, samples.get(name)),
                **_conditions(name, model, tasks, found),
                "metrics": values,
            }
            scores[name]["measured_on"] = _measured_on(name, tasks, scores[name])
        elif name in own:
            log.warning(f"Warning: {name} is left out, since none of its metrics is a finite number")
    return scores
