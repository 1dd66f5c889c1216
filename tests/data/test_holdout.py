"""Held-out and benchmark prompts stay out of every training role, and an edit to them reruns only what it must."""

import itertools
import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from pipeline.data.cleaning.passages import PassageFinder
from pipeline.data.cleaning.prompts import HeldOutPrompts, PromptHashes
from pipeline.data.cleaning.verdicts import Verdict
from pipeline.data.documents import read_documents
from pipeline.errors import UserError
from tests.data.test_holdout_passages import BOOK, LAYOUTS, RESPELLINGS
from tests.projects import questions, stories, write_jsonl

INPUTS = Path(__file__).with_name("misread")
PRETRAINING = {"clean", "tokenizer", "tokens", "pretrain"}
NEW_CHAT = {"question": "Which of the lockers in the long hall holds the key to the gym?", "answer": "Locker 7"}


def chat(*turns, system=None):
    messages = [{"role": "system", "content": system}] * bool(system)
    for turn in turns:
        messages += [{"role": "user", "content": turn}, {"role": "assistant", "content": "Yes."}]
    return {"messages": messages}


def verdicts(project, role):
    """Those of the role's first source, once the holdout stage has run."""
    return np.load(project.entry("holdout").out / role / "0.npy").tolist()


def texts(project, side):
    paths = sorted(project.results.glob(f"data/{side}*.parquet"))
    return [document.text for path in paths for document in read_documents(path)]


def append(path, *records):
    with path.open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def test_prompts_are_compared_with_their_context_and_past_a_greeting():
    held_out = HeldOutPrompts()
    held_out.add_chats([chat("A fox ran.\n\nWho ran?"), chat("Hi", "Name a red fruit"), chat("Where is my key?")])
    asked = {
        "other context": chat("An owl ran.\n\nWho ran?"),
        "same": chat("a fox ran. who ran", system="Be brief."),
        "same after a greeting": chat("Hi!", "Name a red fruit.", system="Be brief."),
        "same, but later": chat("Good day", "Where is my key"),
    }
    asked |= {number: chat("Hi", f"Name {number} fruits") for number in range(9)}
    found = list(itertools.compress(asked, PromptHashes(asked.values()).asks_any(held_out)))
    assert found == ["same", "same after a greeting", "same, but later"]


@pytest.mark.parametrize(
    "spellings",
    [
        ("Is the U.S. big?", "is the US big"),
        ("Send an e-mail", "Send an email", "Send an e mail"),
        ("What's a 5-year plan?", "what s a 5 year plan"),
        ("Name a fruit - a red one", "Name a fruit—a red one", "Name a fruit, a red one"),
        ("What does `ls` **really** do?", "What does 'ls' really do?"),
        ("İstanbul'da ışık", "ISTANBUL’DA IŞIK"),
        ("I ❤️ ½ of it", "I ❤ 1/2 of it"),
        ("“Go to room 5!”", "Go to room 5."),
        ("Where is Paris (France)?", "Where is Paris, France?"),
        ("Halve $1,250,000.50", "Halve $1250000.50"),
        ("Find f'(x)", "Find f’(x)", "Find f′(x)"),
    ],
)
def test_each_spelling_of_a_prompt_is_found_by_each_other_in_chats_and_in_text(spellings):
    for one, other in itertools.permutations(spellings, 2):
        held_out = HeldOutPrompts()
        held_out.add_chats([chat(one)])
        assert PromptHashes([chat(other)]).asks_any(held_out).all()
        text = f"{BOOK}\n\nuser: {other}\n\nassistant: Yes."
        assert list(PassageFinder(held_out.examples(())).find([text])), (one, other)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_no_spelling_of_a_scored_prompt_of_any_role_is_trained_on_in_any_role(project, seed):
    """One run covers all pairs of roles, since each scored role has prompts of its own, and each trained role all."""
    rng = random.Random(seed)
    scored = ["chat_validation", "problem_validation", "tasks", "clean", "chat_clean", "validation"]
    records = {
        role: [{"question": f"What's {index}{n}+1, at the well-known café?", "answer": f"{n}00"} for n in range(6)]
        for index, role in enumerate([*scored, "not scored"], 1)
    }
    for role in scored:
        write_jsonl(project.folder / f"{role}.jsonl", records[role])
    pages = [{"text": rng.choice(LAYOUTS)(*record.values())} for record in records["validation"]]
    write_jsonl(project.folder / "validation.jsonl", pages)

    def respelled():
        for record in itertools.chain.from_iterable(records.values()):
            prompt = record["question"]
            for respell in rng.sample(RESPELLINGS, 3):
                prompt = respell(prompt)
            yield prompt, record["answer"]

    for role, key in {"chats": "answer", "problems": "answer", "preferences": "chosen"}.items():
        rejected = {"rejected": "No."} if role == "preferences" else {}
        train = [{"system": "Hm.", "prompt": prompt, key: answer, **rejected} for prompt, answer in respelled()]
        write_jsonl(project.folder / f"{role}.jsonl", train + [train[0] | {"prompt": f"{role} {n}"} for n in range(9)])
    passages = [rng.choice(LAYOUTS)(*example) for example in respelled()]
    del passages[30:36]  # The validation text is kept out of the training text by deduplication, not by its prompts.
    write_jsonl(project.folder / "corpus" / "b.jsonl", [{"text": f"\n\n{BOOK[:300]}\n\n".join(passages)}])
    data = {role: f"{role}.jsonl" for role in ["chats", "problems", "preferences", *scored[:2], "validation"]}
    data |= {section: {"benchmarks": f"{section}.jsonl"} for section in ("clean", "chat_clean")}
    data["clean"] |= {"ngram": 40}  # So that no n-gram of these benchmarks drops the whole document.
    project.configure(data=data, eval={"tasks": "tasks.jsonl"}).prepare("clean 0")

    for role in ("chats", "problems", "preferences"):
        found = verdicts(project, role)
        assert Verdict.TRAIN not in found[:36]
        assert found[36:42].count(Verdict.TRAIN) >= 4  # A pair may be held out, and then takes its prompt with it.
    ((_, cuts),) = json.loads(next(project.entry("scan 0").out.iterdir()).read_text())
    document = json.loads((project.folder / "corpus" / "b.jsonl").read_text())["text"]
    kept = np.ones(len(document), dtype=bool)
    for start, end in cuts:
        kept[start:end] = False
    is_intact = [kept[document.index(passage) :][: len(passage)].all() for passage in passages]
    assert not any(is_intact[:30])
    assert sum(is_intact[30:]) >= 4


@pytest.mark.slow
def test_twins_never_land_on_both_sides(project):
    shutil.copy(INPUTS / "leak-punctuation.jsonl", project.folder / "chats.jsonl")
    found = verdicts(project.configure(data={"chat_validation_fraction": 0.3}).prepare("scan 0"), "chats")
    twins = [set(pair) for pair in zip(found[::2], found[1::2], strict=True)]
    assert {Verdict.TRAIN, Verdict.VALIDATION} not in twins
    assert {Verdict.TRAIN} in twins


@pytest.mark.slow
def test_dropped_chats_are_counted_and_a_file_that_is_all_scored_is_refused(project):
    names = {name: str(INPUTS / f"leak-{name}.jsonl") for name in ("named-train", "named-val", "benchmark")}
    data = {"chats": [names["named-train"], names["benchmark"]], "chat_validation": names["named-val"]}
    project.configure(data=data, eval={"tasks": names["benchmark"]}).build("chats")
    counts = project.json("chats/manifest.json")["counts"]
    assert (counts["train_chats"], counts["dropped"]) == (30, {"prompt held out": 10, "benchmark prompt": 60})
    with pytest.raises(UserError, match=r"data\.chats: nothing is left to train on, since 60 records"):
        project.configure(data={"chats": names["benchmark"]}).build("chats")


@pytest.mark.slow
def test_one_file_as_text_and_as_chats_leaks_in_neither_direction(project):
    fractions = {"validation_fraction": 0.1, "chat_validation_fraction": 0.2}
    project.configure(data={"text": "chats.jsonl", **fractions}).build("data", "chats")
    train, validation = ("\n".join(texts(project, side)) for side in ("train", "val"))
    prompts = [record["question"] for record in questions(60)]
    found = dict(zip(prompts, verdicts(project, "chats"), strict=True))
    held_out = [prompt for prompt in prompts if found[prompt] == Verdict.VALIDATION]
    trained = [prompt for prompt in prompts if found[prompt] == Verdict.TRAIN]
    assert not any(prompt in train for prompt in held_out)
    assert all(prompt in train and prompt not in validation for prompt in trained)

    only_in_chats = sum(prompt not in validation for prompt in held_out)
    only_in_text = sum(prompt in validation for prompt in prompts if prompt not in held_out)
    assert project.json("data/manifest.json")["counts"]["dropped"] == {"prompt held out": only_in_chats}
    assert project.json("chats/manifest.json")["counts"]["dropped"] == {"in validation text": only_in_text}
    assert f"dropped {only_in_chats} (prompt held out)" in project.output


@pytest.mark.slow
def test_chats_that_only_share_a_stock_answer_with_the_validation_text_stay(project):
    answer = (
        "Open the settings of your account, choose the card that you lost, and press the red button to block it. "
        "We will then send a new one to your home within five working days, and it will cost you nothing at all."
    )
    chats = [{"question": f"I lost card {number}", "answer": answer} for number in range(40)]
    write_jsonl(project.folder / "support.jsonl", chats)
    write_jsonl(project.folder / "validation.jsonl", [{"text": f"user: I lost card 7\nassistant: {answer}"}])
    write_jsonl(project.folder / "held-out.jsonl", [NEW_CHAT])
    data = {"chats": "support.jsonl", "chat_validation": "held-out.jsonl", "validation": "validation.jsonl"}
    project.configure(data=data).build("chats")
    assert [number for number, verdict in enumerate(verdicts(project, "chats")) if verdict != Verdict.TRAIN] == [7]


@pytest.mark.slow
def test_a_task_file_alone_is_cut_out_of_a_book(project):
    book = "\n\n".join(stories(230)[200:])
    write_jsonl(project.folder / "corpus" / "b.jsonl", [{"text": f"{book} {NEW_CHAT['question']} Locker 7. {book}"}])
    write_jsonl(project.folder / "task.jsonl", [NEW_CHAT])
    project.configure(data={"chats": None}, sft=None, eval={"tasks": "task.jsonl"}).build("data")
    assert f"{book}  {book}" in texts(project, "train")
    assert project.json("data/manifest.json")["counts"]["cut_passages"] == 1
    assert "passages cut for their held-out prompts: 1" in project.output
    assert not {"holdout", "scan"} & {job.stage for job in project.configure(eval=None).plan().graph.jobs.values()}


@pytest.mark.slow
def test_an_experiment_s_chats_stay_out_of_the_text_that_it_is_ranked_on(project):
    project.configure(data={"validation_fraction": 0.05}).build("data")
    ranked_on = texts(project, "val")
    retold = [{"question": f"Tell story {number}", "answer": text} for number, text in enumerate(ranked_on)]
    write_jsonl(project.folder / "retold.jsonl", retold + questions(20))
    own = {"chats": "retold.jsonl", "seed": 5, "clean": {"decontaminate": False}}
    project.configure(experiments={"own": {"data": own}}).prepare("own scan 0")
    found = np.load(project.entry("own holdout").out / "chats" / "0.npy")
    assert Verdict.IN_VALIDATION_TEXT in found[: len(retold)]
    assert Verdict.TRAIN not in found[: len(retold)]


@pytest.mark.slow
def test_pretraining_reruns_only_when_other_examples_are_found_in_its_text(project):
    held_out = project.folder / "held-out.jsonl"
    in_text = [{"question": text[:100].rpartition(" ")[0], "answer": "Yes"} for text in stories(2)]
    write_jsonl(held_out, in_text[:1])
    project.configure(data={"chat_validation": held_out.name}, pretrain={"steps": 2}).build("pretrain")
    first = project.weights("pretrain")

    append(held_out, NEW_CHAT)
    project.configure(experiments={"fewer": {"data": {"chats": {"path": "chats.jsonl", "max_documents": 30}}}})
    assert project.pending("pretrain", "experiments/fewer/pretrain") == {"ingest", "holdout", "scan"}
    assert "pretrain" not in project.notices()
    assert not project.build("pretrain", "experiments/fewer/pretrain").computed & PRETRAINING

    append(held_out, in_text[1])
    project.configure(experiments=None, keep="pretrain").build("pretrain")
    assert project.weights("pretrain") == first
    assert "warning: keep: the pretraining text contains held-out examples" in project.notices()
    assert "clean: out of date because other held-out examples" in project.configure(keep=None).notices()
    assert project.build("pretrain").computed == PRETRAINING
    assert stories(2)[1] not in texts(project, "train")


@pytest.mark.slow
def test_with_keep_an_edited_task_file_is_read_again_and_a_trained_question_in_it_is_warned_of(project):
    task = project.folder / "task.jsonl"
    write_jsonl(task, [NEW_CHAT])
    project.configure(pretrain={"steps": 2}, sft={"steps": 2}, eval={"tasks": task.name}).build("sft")
    append(task, *questions(20))
    assert project.configure(keep="sft").build("sft", "data").computed == {"ingest", "holdout", "scan"}
    assert "keep: the kept model may have been trained on chats whose prompts are held out now" in project.notices()


@pytest.mark.end_to_end
def test_snakemake_plans_again_after_the_scan(project):
    """The plan assumes that nothing is found. Later it assumes the last findings, and the user's rule stays done."""
    write_jsonl(project.folder / "task.jsonl", [NEW_CHAT])
    append(project.folder / "corpus" / "b.jsonl", {"text": " ".join(NEW_CHAT.values())})
    project.configure(data={"chats": None, "seed": 1}, sft=None, eval={"tasks": "task.jsonl"})
    (project.folder / "Snakefile").write_text(
        f'include: "{project.code / "Snakefile"}"\n'
        'rule count:\n    input: "results/data/manifest.json"\n    output: "runs.txt"\n'
        '    shell: "echo ran >> count.log; touch {output}"\n'
    )
    project.code = project.folder
    project.snakemake("runs.txt")
    assert project.json("data/manifest.json")["counts"]["dropped"] == {"prompt held out": 1}
    assert len(list(project.results.glob(".store/clean/*/done"))) == 1

    append(project.folder / "task.jsonl", {"question": "What is 2+3?", "answer": "5"})
    assert re.findall(r"^localrule (\w+):", project.snakemake("runs.txt").log, re.MULTILINE) == [
        "ingest",
        "holdout",
        "scan",
    ]
    assert (project.folder / "count.log").read_text() == "ran\n"
    assert project.pending("data") == set()
