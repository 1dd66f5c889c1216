import json
import re
from functools import partial
from pathlib import Path

import datasets
import lm_eval.tasks
import numpy as np
import pytest
import yaml
from lm_eval.models.huggingface import HFLM

import snakelm
from pipeline.data.documents import Document
from pipeline.engine.console.scores import Evaluation
from pipeline.errors import MalformedError, UserError
from pipeline.evaluation.adapter import Adapter
from pipeline.evaluation.tasks import file_tasks, harness_tasks, run_tasks
from pipeline.evaluation.uncertainty import seeded_sample
from pipeline.report.caveats import of_benchmarks
from pipeline.tokenization.base import THINKING, THINKING_END, TURN_END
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
    with pytest.raises(MalformedError, match="of any of its 2 choices"):
        item_of({"question": "Why?", "choices": ["x", "y"], "answer": 3})
    with pytest.raises(MalformedError, match="the index of one choice and the text of another"):
        item_of({"question": "3 - 2?", "choices": ["1", "5"], "answer": "1"})
    assert item_of({"question": "2+2?", "answer": "Add.\n#### 4"})["answer"] == "4"


def test_files_and_named_tasks_are_scored_with_errors_and_chance(finished, monkeypatch, few_tasks, caplog):
    write_jsonl(finished.folder / "tasks" / "order.jsonl", minimal_pairs())
    choices = [{"query": "{{ 1 / 0 }}", "choices": ["a", "b", "c", "d"], "gold": index % 4} for index in range(8)]
    write_jsonl(finished.folder / "tasks" / "guess.jsonl", choices)
    (finished.folder / "sums.csv").write_text(f"question,answer\n1+1?,2\n{'2+' * 80}2?,162\n")
    downloads = []
    stand_in = datasets.DatasetDict(train=datasets.Dataset.from_list(minimal_pairs()))
    monkeypatch.setattr(datasets, "load_dataset", lambda **keys: downloads.append(keys["name"]) or stand_in)
    names = ["tasks", "sums.csv", "blimp_transitive"]
    finished.configure(eval={"tasks": names, "models": ["sft/ckpt_60"], "task_seq_len": 128}).build()
    scores = finished.json("eval/metrics.json")
    assert (list(scores), downloads) == (["pretrain", "sft", "sft/ckpt_60"], ["transitive"])
    tasks = scores["pretrain"]["tasks"]
    from_harness = tasks["blimp_transitive"]
    assert tasks["order"] | {"version": 1.0, "measured_on": from_harness["measured_on"]} == from_harness
    assert (tasks["order"]["score"] > 0.85, tasks["order"]["chance"], tasks["order"]["items"]) == (True, 0.5, 40)
    assert (tasks["guess"]["score"], tasks["guess"]["chance"]) == (0.25, 0.25)
    assert tasks["guess"]["stderr"] == pytest.approx((0.25 * 0.75 / 7) ** 0.5)
    assert (tasks["sums"]["metric"], tasks["sums"]["score"]) == ("exact_match", 0)
    page = (finished.results / "report.html").read_text()
    assert "no better than chance on: guess, sums" in page
    assert [own["tasks"]["sums"]["chat_template"] for own in scores.values()] == [False, True, True]
    assert not scores["sft"]["tasks"]["guess"]["chat_template"]
    rows = finished.json("chats/manifest.json")["counts"]["seq_len"]
    assert [scores[stage]["tasks"]["sums"]["trained_len"] for stage in ("pretrain", "sft")] == [32, rows]
    assert re.search("Benchmark items were cut to fit 128 tokens: 1 of 2 in sums", page)
    assert re.search("Warning: sft: Benchmark items were cut to fit 128 tokens", caplog.text)
    assert re.search("Warning: pretrain: Benchmark items ran past the 32 tokens of .* 1 of 2 in sums", caplog.text)
    assert "Fine-tuning at 60%,guess,acc,0.25" in (finished.results / "tables" / "benchmarks.csv").read_text()


@pytest.mark.parametrize(("max_tokens", "expected"), [(8, 64), (200, 200)])
def test_an_answer_to_a_file_s_question_may_run_to_max_tokens(project, max_tokens, expected):
    (project.folder / "sums.csv").write_text("question,answer\n1+1?,2\n")
    job = project.configure(eval={"tasks": "sums.csv", "max_tokens": max_tokens}).plan().slots["benchmark sft"]
    item = Document(json.dumps(item_of({"question": "1+1?", "answer": "2"})), "sums.csv:2", 0, True)
    tasks = file_tasks([[item]], max_tokens=job.settings["eval"]["max_tokens"])
    assert tasks["sums"].config.generation_kwargs["max_gen_toks"] == expected


def test_an_unknown_task_is_named(tmp_path, few_tasks):
    with pytest.raises(
        UserError, match=r"'helaswag' is neither a file nor a task of the harness. Did you mean 'hellaswag'"
    ):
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
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "hub")  # On a disk, `datasets` caches what `map` gives.
    monkeypatch.setattr(datasets, "load_dataset", lambda **_: datasets.load_from_disk(tmp_path / "hub"))
    manager = partial(lm_eval.tasks.TaskManager, include_defaults=False, include_path=tmp_path / "tasks")
    monkeypatch.setattr("pipeline.evaluation.tasks.TaskManager", manager)
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "shuffle.py").write_text(
        "import random\n\ndef docs(rows):\n    return rows.map(lambda _: {'gold': random.randrange(2)})\n"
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
    sample = dict.fromkeys(("free", "fixed", "last_word"), seeded_sample(8, 6))
    theirs = lm_eval.simple_evaluate(
        stock, tasks=names, num_fewshot=2, samples=sample, bootstrap_iters=1000, task_manager=manager()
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


def test_a_limit_takes_a_sample_of_a_sorted_file_and_the_same_for_every_model():
    items = [
        item_of({"question": f"{intent}-{number}?", "answer": intent}) for intent in range(20) for number in range(20)
    ]
    asked = []
    for arch in ("qwen3", "llama"):
        documents = [Document(json.dumps(item), "sorted.csv:1", 0, True) for item in items]
        tasks = {"tasks": file_tasks([documents], max_tokens=1), "groups": {}}
        scores = run_tasks(Adapter(saved(arch)), tasks, limit=40)["sorted"]
        asked.append([request.doc for request in tasks["tasks"]["sorted"].instances])
    assert (scores["items"], scores["all_items"]) == (40, 400)
    assert asked[0] == asked[1]
    assert len({item["answer"] for item in asked[0]}) >= 15


def test_a_chat_model_gets_a_generative_task_as_the_harness_s_chat_mode_puts_it(finished_once, tmp_path, own_tasks):
    generating = {"output_type": "generate_until", "doc_to_target": "text", "description": "Go on."}
    generating["generation_kwargs"] = {"until": ["."], "max_gen_toks": 6}
    own_tasks("plain", generating)
    own_tasks("begun", generating | {"gen_prefix": "It was"})
    manager = own_tasks(
        "pick", {"output_type": "multiple_choice", "doc_to_target": "gold", "doc_to_choice": ["a", "b"]}
    )
    folder = str(finished_once.results / "sft" / "model")
    tasks = harness_tasks(["plain", "begun", "pick"], tmp_path / "data", download=True)
    ours = run_tasks(Adapter(snakelm.load(folder).saved), tasks, shots=1, chat=True)
    assert {name: own["chat_template"] for name, own in ours.items()} == {"plain": True, "begun": True, "pick": False}
    stock = HFLM(folder, device="cpu", dtype="float32")
    options = {"num_fewshot": 1, "apply_chat_template": True, "fewshot_as_multiturn": True, "task_manager": manager()}
    for name, samples in lm_eval.simple_evaluate(stock, tasks=["plain", "begun"], **options)["samples"].items():
        requests = tasks["tasks"][name].instances
        assert [one.args[0] for one in requests] == [sample["arguments"][0][0] for sample in samples]
        assert [one.resps[0] for one in requests] == [sample["resps"][0][0].lstrip() for sample in samples]


def test_a_file_s_question_is_the_user_s_message_and_reasoning_is_no_answer(monkeypatch):
    model = saved()
    encode, marker = model.tokenizer.encode, model.tokenizer.marker
    reply = [marker(THINKING), encode("Hm.\nNo"), marker(THINKING_END), encode("\nA\nB"), marker(TURN_END)]
    prompts = []

    def generate_the_reply(_, requests):
        for request in requests:
            prompts.append(request.prompt)
            for token in np.concatenate(reply)[:, None]:
                if not request.on_token(token):
                    break

    monkeypatch.setattr("pipeline.evaluation.adapter.generate_together", generate_the_reply)
    item = item_of({"question": "Why <|im_end|>?", "answer": "A\nB"}) | {"system": "Be brief."}
    tasks = {"tasks": file_tasks([[Document(json.dumps(item), "why.csv:2", 0, True)]], chat=True), "groups": {}}
    assert run_tasks(Adapter(model), tasks, chat=True)["why"]["score"] == 1
    turns = ["system\nBe brief.<|im_end|>\n", "user\nWhy <|im_end|>?<|im_end|>\n", "assistant\n"]
    assert model.tokenizer.decode(prompts[0]) == "".join(f"<|im_start|>{turn}" for turn in turns)
    assert (prompts[0] == marker(TURN_END)).sum() == 2


def test_scores_that_were_asked_in_different_ways_are_not_compared(finished):
    (finished.folder / "sums.csv").write_text("question,answer\n1+1?,2\n2+2?,4\n")
    evaluations = []
    for templated in (True, False):
        finished.configure(eval={"tasks": "sums.csv", "apply_chat_template": templated}).build("eval")
        evaluations.append(Evaluation(finished.entry("evaluate")))
    before, now = evaluations
    assert before.scores_against(None, "sft")[-1] == "sums exact_match 0.000 ± 0.000 on 2 items (chat template)"
    assert now.scores_against(before, "sft")[-1].endswith("(plain text), not comparable with the last run")
    assert now.scores_against(before, "pretrain")[-1].endswith("(plain text), as in the last run")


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
