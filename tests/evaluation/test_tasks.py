import json
from functools import partial
from pathlib import Path

import datasets
import lm_eval.tasks
import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import snakelm
from pipeline.data.documents import Document
from pipeline.errors import MalformedError, UserError
from pipeline.evaluation.adapter import Adapter
from pipeline.evaluation.tasks import file_tasks, harness_tasks, run_tasks
from tests.data.sources import example
from tests.generation.test_chat import saved
from tests.models.families import ARCHS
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


def requests(*arguments):
    return [Instance("loglikelihood", {}, one, 0) for one in arguments]


def minimal_pairs(count=40):
    sentences = [story.partition(".")[0] for story in stories(count)]
    return [{"sentence_good": good, "sentence_bad": " ".join(reversed(good.split()))} for good in sentences]


@pytest.mark.parametrize("ours", [True, False])
def test_a_stock_model_scores_the_same_through_the_harness_s_own_class(finished_once, tmp_path, ours):
    folder = finished_once.results / "sft" / "model" if ours else foreign_folder(tmp_path)
    adapter, theirs = Adapter(snakelm.load(folder).saved), HFLM(str(folder), device="cpu", dtype="float32")
    long, opening = " ".join(stories(40)), requests(("Mia was", {"until": ["."], "max_gen_toks": 9}))
    (greedy,) = theirs.generate_until(opening)
    assert adapter.generate_until(opening) == [greedy]
    asked = requests(
        ("", " Mia was a fox."),
        ("Mia was ", "a fox"),
        ("Q: é?\nA:", " 🙂"),
        (long, " The end"),
        ("Mia was", greedy[:3] or "."),
    )
    scores, expected = adapter.loglikelihood(asked), theirs.loglikelihood(asked)
    assert [score for score, _ in scores] == pytest.approx([score for score, _ in expected], abs=1e-3)
    assert [flag for _, flag in scores] == [flag for _, flag in expected]
    texts = requests((long,), ("Mia",))
    assert adapter.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts), rel=1e-5)


@pytest.mark.parametrize("arch", ARCHS)
def test_the_adapter_serves_every_family(arch):
    model = saved(arch)
    adapter, expected = Adapter(model), snakelm.Model(model).score("Mia was a Fox.")
    (whole, _), (first, _) = adapter.loglikelihood(requests(("", "Mia was a Fox."), ("", "Mia was")))
    assert whole == pytest.approx(-expected["loss"] * expected["tokens"], rel=1e-4)
    assert whole < first < 0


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


def test_files_and_named_tasks_are_scored_with_errors_and_chance(finished, monkeypatch, few_tasks):
    write_jsonl(finished.folder / "tasks" / "order.jsonl", minimal_pairs())
    choices = [{"query": "{{ 1 / 0 }}", "choices": ["a", "b", "c", "d"], "gold": index % 4} for index in range(8)]
    write_jsonl(finished.folder / "tasks" / "guess.jsonl", choices)
    (finished.folder / "sums.csv").write_text("question,answer\n1+1?,2\n2+2?,4\n")
    downloads = []
    stand_in = datasets.DatasetDict(train=datasets.Dataset.from_list(minimal_pairs()))
    monkeypatch.setattr(datasets, "load_dataset", lambda **keys: downloads.append(keys["name"]) or stand_in)
    finished.configure(eval={"tasks": ["tasks", "sums.csv", "blimp_transitive"], "models": ["sft/ckpt_60"]}).build()
    scores = finished.json("eval/metrics.json")
    assert (list(scores), downloads) == (["pretrain", "sft", "sft/ckpt_60"], ["transitive"])
    tasks = scores["pretrain"]["tasks"]
    assert tasks["order"] == tasks["blimp_transitive"]
    assert (tasks["order"]["score"] > 0.85, tasks["order"]["chance"], tasks["order"]["items"]) == (True, 0.5, 40)
    assert (tasks["guess"]["score"], tasks["guess"]["chance"]) == (0.25, 0.25)
    assert tasks["guess"]["stderr"] == pytest.approx((0.25 * 0.75 / 7) ** 0.5)
    assert (tasks["sums"]["metric"], tasks["sums"]["score"]) == ("exact_match", 0)
    assert "no better than chance on: guess, sums" in (finished.results / "report.html").read_text()
    assert "Fine-tuning at 60%,guess,acc,0.25" in (finished.results / "tables" / "benchmarks.csv").read_text()


def test_an_unknown_task_is_named(tmp_path, few_tasks):
    with pytest.raises(UserError, match=r"'helaswag' is no file and no task of the harness. Did you mean 'hellaswag'"):
        harness_tasks(["helaswag"], tmp_path)


def test_a_model_that_cannot_tell_a_pair_apart_scores_chance():
    model = saved()
    model.model.lm_head.weight.data.zero_()
    item = item_of({"good": "1 2", "bad": "2 1"})
    tasks = file_tasks([[Document(json.dumps(item), "ties.jsonl:1", 0, True)] * 3])
    assert run_tasks(Adapter(model), {"tasks": tasks, "groups": {}})["ties"]["score"] == 0.5
