"""Held-out and benchmark prompts stay out of the training records of every role."""

import shutil
import unicodedata
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.data.cleaning.prompts import asks_any, held_out_hashes, normal_form
from pipeline.data.cleaning.verdicts import Verdict
from pipeline.engine.jobs.runner import execute
from pipeline.errors import UserError
from pipeline.stages.planning.registry import the_pipeline
from pipeline.store.entries import Entry
from pipeline.store.jobs import STORE
from tests.projects import Project, write_jsonl

INPUTS = Path(__file__).with_name("misread")
RESPELLINGS = [
    str.upper,
    lambda text: unicodedata.normalize("NFD", text),
    lambda text: text.replace("'", "’"),
    lambda text: text.rstrip("?"),
    lambda text: text.replace(" ", "\u00a0 ").replace("+", " + "),
    lambda text: f"“{text}”\n",
    lambda text: text.replace("1", "１").replace(",", ""),
    lambda text: text.replace("well-known", "well known"),
]


def chat(*turns, system=None):
    messages = [{"role": "system", "content": system}] * bool(system)
    for turn in turns:
        messages += [{"role": "user", "content": turn}, {"role": "assistant", "content": "Yes."}]
    return {"messages": messages}


def verdicts(project, role):
    """Of the role's first source, from the holdout stage alone."""

    plan = project.plan()
    holdout = plan.slots["holdout"]
    with chdir(project.folder):
        for job in [*map(plan.graph.jobs.get, (ref.key for ref in holdout.inputs.values())), holdout]:
            execute(the_pipeline().stages[job.stage], job, Entry.of(STORE.absolute(), job), 1)
    return np.load(project.entry("holdout").out / role / "0.npy").tolist()


@pytest.mark.parametrize(
    "texts",
    [
        ("2+3", "2-3", "2*3", "23", "2 3", "2.3", "2,3", "2/3", "2:3", "2³", "-23", "2!3"),
        ("(2+3)*4", "2+3*4", "2+(3*4)"),
        ("x-y", "x y", "x != y", "x = y"),
        ("Is it 5%?", "Is it $5?", "Is it 5?", "Is it .5?"),
        ("🙂", "🙁", "?", "..."),
        ("किताब", "कताब"),
    ],
)
def test_different_problems_stay_apart(texts):
    assert len(set(map(normal_form, texts))) == len(texts)


def test_contexts_greetings_and_later_turns():
    held_out = held_out_hashes(
        [chat("A fox ran.\n\nWho ran?"), chat("Hi", "Name a red fruit"), chat("Where is my key?")]
    )
    asked = {
        "other context": chat("An owl ran.\n\nWho ran?"),
        "same": chat("a fox ran. who ran", system="Be brief."),
        "same after a greeting": chat("Hi!", "Name a red fruit.", system="Be brief."),
        "same, but later": chat("Good day", "Where is my key"),
    }
    asked |= {number: chat("Hi", f"Name {number} fruits") for number in range(9)}
    found = [name for name, is_held_out in zip(asked, asks_any(asked.values(), held_out), strict=True) if is_held_out]
    assert found == ["same", "same after a greeting", "same, but later"]


@pytest.mark.slow
@settings(max_examples=20)
@given(
    st.sampled_from(["chats", "preferences", "problems"]),
    st.sampled_from(["chat_validation", "problem_validation", "tasks"]),
    st.lists(st.sampled_from(RESPELLINGS), min_size=1, max_size=3),
)
def test_no_spelling_of_a_scored_prompt_is_trained_on_in_any_role(tmp_path_factory, role, scored, respellings):
    project = Project.create(tmp_path_factory.mktemp("holdout"))
    prompts = [f"What's {number}+1, at the well-known café?" for number in range(12)]
    write_jsonl(project.folder / "scored.jsonl", [{"question": prompt, "answer": "a"} for prompt in prompts[:4]])
    for respell in respellings:
        prompts = list(map(respell, prompts))
    answers = {"chosen": "b", "rejected": "c"} if role == "preferences" else {"answer": "b"}
    write_jsonl(project.folder / "train.jsonl", [{"system": "Hm.", "prompt": prompt, **answers} for prompt in prompts])
    project.configure(data={"problems": "chats.jsonl"} | {role: "train.jsonl"})
    project.configure(**{"eval" if scored == "tasks" else "data": {scored: "scored.jsonl"}})
    found = verdicts(project, role)
    assert Verdict.TRAIN not in found[:4]
    assert set(found[4:]) <= {Verdict.TRAIN, Verdict.VALIDATION}


@pytest.mark.slow
def test_twins_never_land_on_both_sides(project):
    shutil.copy(INPUTS / "leak-punctuation.jsonl", project.folder / "chats.jsonl")
    found = verdicts(project.configure(data={"chat_validation_fraction": 0.3}), "chats")
    twins = [set(pair) for pair in zip(found[::2], found[1::2], strict=True)]
    assert {Verdict.TRAIN, Verdict.VALIDATION} not in twins and {Verdict.TRAIN} in twins


@pytest.mark.slow
def test_what_is_dropped_is_counted_and_a_file_that_is_all_scored_is_refused(project):
    names = {name: str(INPUTS / f"leak-{name}.jsonl") for name in ("named-train", "named-val", "benchmark")}
    data = {"chats": [names["named-train"], names["benchmark"]], "chat_validation": names["named-val"]}
    project.configure(data=data, eval={"tasks": names["benchmark"]}).build("chats")
    counts = project.json("chats/manifest.json")["counts"]
    assert (counts["train_chats"], counts["dropped"]) == (30, {"prompt held out": 10, "benchmark prompt": 60})
    with pytest.raises(UserError, match=r"data\.chats: nothing is left to train on, since 60 records"):
        project.configure(data={"chats": names["benchmark"]}).build("chats")
