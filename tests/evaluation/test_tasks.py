import json
import re
from functools import partial
from pathlib import Path

import datasets
import lm_eval.tasks
import pytest
import yaml
from lm_eval.models.huggingface import HFLM

import snakelm
from pipeline.data.documents import Document
from pipeline.errors import MalformedError, UserError
from pipeline.evaluation.adapter import Adapter
from pipeline.evaluation.tasks import file_tasks, harness_tasks, run_tasks
from pipeline.report.caveats import of_benchmarks
from tests.data.sources import example
from tests.generation.test_chat import saved
from tests.models.foreign import foreign_folder
from tests.projects import stories, write_jsonl

item_of = partial(example, role="task")
# Importing the harness alone takes seconds.
pytestmark = pytest.mark.slow


@pytest.fixture
def few_tasks(monkeypatch):
    """The harness takes half a minute to read all its thousands of tasks."""
    folders = [Path(lm_eval.tasks.__file__).with_name(name) for name in ("blimp", "hellaswag")]
    manager = partial(lm_eval.tasks.TaskManager, include_defaults=False, include_path=folders)
    monkeypatch.setattr("pipeline.evaluation.tasks.TaskManager", manager)


def minimal_pairs(count=40):
    sentences = [story.partition(".")[0] for story in stories(count)]
    return [{"sentence_good": good, "sentence_bad": " ".join(reversed(good.split()))} for good in sentences]


@pytest.mark.parametrize(
    "record",
    [
        {"query": "Why?", "choices": ["x", "y"], "gold": 1},
        {"Question": "Why?", "Options": '["x", "y"]', "Answer": "B"},
        {"question": "Why?", "choices": ["x", "y"], "answer": "y"},
        {"question": "Why?", "choices": ["x", "y"], "label": "1.0"},
        {"question": "Why?", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"},
    ],
)
def test_every_form_of_a_choice_reads_alike(record):
    assert item_of(record) == {"kind": "choices", "question": "Why?", "choices": ["x", "y"], "answer": 1}


def test_an_answer_outside_the_choices_is_refused():
    with pytest.raises(MalformedError, match="none of its 2 choices"):
        item_of({"question": "Why?", "choices": ["x", "y"], "answer": 2})
    with pytest.raises(MalformedError, match="one choice's place and another's text"):
        item_of({"question": "3 - 2?", "choices": ["1", "5"], "answer": "1"})
    assert item_of({"question": "2+2?", "answer": "Add.\n#### 4"})["answer"] == "4"


def test_files_and_named_tasks_are_scored_with_errors_and_chance(finished, monkeypatch, few_tasks, caplog):
    write_jsonl(finished.folder / "tasks" / "order.jsonl", minimal_pairs())
    choices = [{"query": "{{ 1 / 0 }}", "choices": ["a", "b", "c", "d"], "gold": index % 4} for index in range(8)]
    write_jsonl(finished.folder / "tasks" / "guess.jsonl", choices)
    (finished.folder / "sums.csv").write_text(f"question,answer\n1+1?,2\n{'2+' * 40}2?,82\n")
    downloads = []
    stand_in = datasets.DatasetDict(train=datasets.Dataset.from_list(minimal_pairs()))
    monkeypatch.setattr(datasets, "load_dataset", lambda **keys: downloads.append(keys["name"]) or stand_in)
    names = ["tasks", "sums.csv", "blimp_transitive"]
    finished.configure(eval={"tasks": names, "models": ["sft/ckpt_60"], "task_seq_len": 128}).build()
    scores = finished.json("eval/metrics.json")
    assert (list(scores), downloads) == (["pretrain", "sft", "sft/ckpt_60"], ["transitive"])
    tasks = scores["pretrain"]["tasks"]
    assert tasks["order"] | {"version": 1.0} == tasks["blimp_transitive"]
    assert (tasks["order"]["score"] > 0.85, tasks["order"]["chance"], tasks["order"]["items"]) == (True, 0.5, 40)
    assert (tasks["guess"]["score"], tasks["guess"]["chance"]) == (0.25, 0.25)
    assert tasks["guess"]["stderr"] == pytest.approx((0.25 * 0.75 / 7) ** 0.5)
    assert (tasks["sums"]["metric"], tasks["sums"]["score"]) == ("exact_match", 0)
    page = (finished.results / "report.html").read_text()
    assert "no better than chance on: guess, sums" in page
    for caveat in ("were cut to fit 128 tokens: 1 of 2 in sums", "ran past the 32 tokens of .* 1 of 2 in sums"):
        assert re.search(caveat, page)
        assert re.search(f"Warning: sft: Benchmark items {caveat}", caplog.text)
    assert "Fine-tuning at 60%,guess,acc,0.25" in (finished.results / "tables" / "benchmarks.csv").read_text()


@pytest.mark.parametrize(("max_tokens", "expected"), [(8, 64), (200, 200)])
def test_an_answer_to_a_file_s_question_may_run_to_max_tokens(project, max_tokens, expected):
    (project.folder / "sums.csv").write_text("question,answer\n1+1?,2\n")
    job = project.configure(eval={"tasks": "sums.csv", "max_tokens": max_tokens}).plan().slots["benchmark sft"]
    item = Document(json.dumps(item_of({"question": "1+1?", "answer": "2"})), "sums.csv:2", 0, True)
    tasks = file_tasks([[item]], max_tokens=job.settings["eval"]["max_tokens"])
    assert tasks["sums"].config.generation_kwargs["max_gen_toks"] == expected


def test_an_unknown_task_is_named(tmp_path, few_tasks):
    with pytest.raises(UserError, match=r"'helaswag' is no file and no task of the harness. Did you mean 'hellaswag'"):
        harness_tasks(["helaswag"], tmp_path)


def test_a_model_that_cannot_tell_a_pair_apart_scores_chance():
    model = saved()
    model.model.lm_head.weight.data.zero_()
    item = item_of({"good": "1 2", "bad": "2 1"})
    tasks = file_tasks([[Document(json.dumps(item), "ties.jsonl:1", 0, True)] * 3])
    assert run_tasks(Adapter(model), {"tasks": tasks, "groups": {}})["ties"]["score"] == 0.5


def sums(count):
    items = [item_of({"question": f"{number}+1?", "answer": f"is {number + 1}"}) for number in range(count)]
    return {"tasks": file_tasks([[Document(json.dumps(one), "sums.csv:1", 0, True) for one in items]]), "groups": {}}


def test_an_item_of_a_file_is_never_among_its_own_shots():
    tasks = sums(4)
    assert run_tasks(Adapter(saved(), 8), tasks, shots=3)["sums"]["shots"] == 3
    for request in tasks["tasks"]["sums"].instances:
        assert (request.args[0].count("Answer: is"), request.doc["answer"] in request.args[0]) == (3, False)
    with pytest.raises(UserError, match=r"eval\.shots: sums has 3 items, too few for 3"):
        run_tasks(Adapter(saved()), sums(3), shots=3)


@pytest.fixture
def own_tasks(tmp_path, monkeypatch):
    """Writes tasks as the harness has them, over stand-in data, and returns what finds them."""
    rows = [{"text": " ".join(story.split()[: 2 + 3 * n]), "gold": n % 2} for n, story in enumerate(stories(8))]
    splits = {name: datasets.Dataset.from_list(rows) for name in ("train", "test")}
    monkeypatch.setattr(datasets, "load_dataset", lambda **_: datasets.DatasetDict(splits))
    manager = partial(lm_eval.tasks.TaskManager, include_defaults=False, include_path=tmp_path / "tasks")
    monkeypatch.setattr("pipeline.evaluation.tasks.TaskManager", manager)
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "shuffle.py").write_text(
        "import random\n\ndef docs(rows):\n    return rows.select(random.sample(range(8), 8))\n"
    )
    usual = {"dataset_path": "none", "test_split": "test", "training_split": "train", "doc_to_text": "text"}

    def write(name, keys, further=""):
        keys = {"group": name} | keys if "task" in keys else {"task": name} | usual | keys
        (tmp_path / "tasks" / f"{name}.yaml").write_text(yaml.safe_dump(keys) + further)
        return manager

    return write


def test_tasks_and_groups_score_as_the_harness_s_own_command_scores_them(tmp_path, own_tasks):
    choosing = {"output_type": "multiple_choice", "doc_to_target": "gold", "doc_to_choice": ["the fox", "a little"]}
    own_tasks("free", choosing, "process_docs: !function shuffle.docs\n")
    own_tasks("fixed", choosing | {"num_fewshot": 0})
    own_tasks("last_word", {"output_type": "loglikelihood", "doc_to_target": " fox"})
    names = ["both", "last_word"]
    manager = own_tasks("both", {"task": ["free", "fixed"], "aggregate_metric_list": [{"metric": "acc"}]})
    folder = str(foreign_folder(tmp_path / "model"))
    stock = HFLM(folder, device="cpu", dtype="float32", max_length=64)
    adapter = Adapter(snakelm.load(folder).saved, 64)
    tasks = harness_tasks(names, tmp_path / "data", download=True)
    ours = run_tasks(adapter, tasks, limit=6, shots=2)
    theirs = lm_eval.simple_evaluate(
        stock, tasks=names, num_fewshot=2, limit=6, bootstrap_iters=1000, task_manager=manager()
    )
    assert {name: own["shots"] for name, own in ours.items()} == {"free": 2, "fixed": 0, "last_word": 2, "both": None}
    for name, own in ours.items():
        expected = {key: theirs["results"][name][f"{key},none"] for key in own["metrics"]}
        assert own["metrics"] == pytest.approx(expected, rel=1e-3)
    for name, samples in theirs["samples"].items():
        asked = [[tuple(pair) for pair in sample["arguments"]] for sample in samples]
        assert [request.args for request in tasks["tasks"][name].instances] == [one for item in asked for one in item]
        longest = [max(len(stock.tok_encode("".join(pair))) for pair in item) for item in asked]
        assert (ours[name]["cut"], ours[name]["past_trained"]) == (sum(length > 65 for length in longest), 0)
    assert ours["both"]["cut"] == ours["free"]["cut"] + ours["fixed"]["cut"] > 0
    assert (ours["both"]["items"], ours["both"]["all_items"]) == (12, 16)
    (caveat,) = of_benchmarks({"tasks": ours})
    assert (f"{ours['both']['cut']} of 12 in both" in caveat, "free" in caveat) == (True, False)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"generation_kwargs": {"num_beams": 10}}, "odd generates with num_beams: 10"),
        ({"unsafe_code": True}, "odd runs the code that the model writes"),
    ],
)
def test_a_task_that_cannot_be_run_as_it_is_written_is_refused_when_it_is_fetched(tmp_path, own_tasks, keys, message):
    own_tasks("odd", {"output_type": "generate_until", "doc_to_target": "text"} | keys)
    with pytest.raises(UserError, match=message):
        harness_tasks(["odd"], tmp_path / "data", download=True)
