import csv
import json
import re
import shutil

import pytest
import torch
from safetensors.numpy import load_file

import snakelm
from pipeline.errors import UserError
from pipeline.generation.groups import sample_groups
from pipeline.models.folders import TrainingInfo, save_model
from pipeline.store.runs import run_id
from pipeline.tokenization.base import ChatStyle
from tests.models.families import ARCHS, tiny
from tests.models.foreign import HEADERS, foreign_folder
from tests.projects import Project, edit, pairs, questions, write_jsonl
from tests.rl.projects import with_problems
from tests.training.interruptions import at_step, crash, untimed

pytestmark = pytest.mark.slow


def from_tiny_model(project, arch="qwen3", **rl):
    """Reinforcement learning alone, on an untrained chat model. That spares the data stages and two trainings."""
    shape = {"layers": 4, "layer_pattern": "GD XM TM SK"} if arch == "chimera" else {}
    dropout = {"dropout": 0.1} if arch in ("qwen3", "llama", "luna") else {}
    model, tokenizer = tiny(arch, randomised=False, **shape, **dropout)
    training = TrainingInfo("sft", 1, 1, 1.0, 32, ChatStyle())
    save_model(project.folder / "start", model, model.trained_state(), tokenizer, training)
    project.configure(data={"text": None, "chats": None}, model=None, tokenizer=None, pretrain=None, sft=None)
    return with_problems(project, init="start", **rl)


def prompts(path):
    return {json.loads(line)["messages"][0]["content"] for line in path.read_text().splitlines()}


@pytest.mark.parametrize("arch", ARCHS)
def test_every_family_learns_what_the_reward_pays_for_and_resumes_bit_for_bit(project, monkeypatch, arch):
    """The reward pays for an answer that starts with a letter. Short prompts keep the steps cheap."""
    (project.folder / "lettered.py").write_text("def reward(prompt, answer):\n    return answer[:1].isalpha()\n")
    length = {"steps": 8, "checkpoint_every": 7, "eval_every": 8, "batch_size": 2, "group_size": 16, "max_tokens": 1}
    optimizer = {"optimizer": "adamw", "lr": 0.02, "warmup": 0, "decay_fraction": 0, "precision": "fp32"}
    from_tiny_model(
        project, arch, reward="lettered:reward", kl=0.01, temperature=0.8, log_every=1, **length, **optimizer
    )
    write_jsonl(project.folder / "problems.jsonl", [{"prompt": f"{number}"} for number in range(8)])

    def results():
        return project.weights("rl", "ckpt_100"), untimed(project.metrics("rl"))

    at_step(monkeypatch, 7, lambda: shutil.copytree(project.entry("rl").folder, project.folder / "stopped"))
    project.build("rl")
    weights, records = results()
    # At this rate, a ternary model's reward jumps about.
    assert max(record["reward"] for record in records[-3:]) > records[0]["reward"] + 0.25
    assert records[1]["kl"] == pytest.approx(0, abs=1e-6)
    assert records[-1]["kl"] > 1e-6

    folder = project.entry("rl").folder
    shutil.rmtree(folder)
    shutil.move(project.folder / "stopped", folder)
    assert "resuming from the checkpoint at step 7" in project.build("rl").output
    assert results() == (weights, records)


def test_the_best_model_by_held_out_reward_is_scored_reported_and_used(project, monkeypatch):
    write_jsonl(project.folder / "pairs.jsonl", pairs(12))
    with_problems(project, 100, steps=12, lr=0.01, eval_tokens="all")
    project.configure(data={"preferences": "pairs.jsonl"}, dpo={"steps": 1}).build()
    validated = [record for record in project.metrics("rl") if "val_reward" in record]
    scores = project.json("eval/metrics.json")
    assert "reward" not in scores["pretrain"]
    assert scores["dpo"]["reward"] == pytest.approx(validated[0]["val_reward"])
    assert scores["rl"]["reward"] == pytest.approx(max(record["val_reward"] for record in validated))
    assert scores["rl"]["reward"] > scores["sft"]["reward"]
    assert scores["rl"]["pass@1"] <= scores["rl"]["pass@2"] <= scores["rl"]["pass@3"]
    assert project.plan().slots["export"].inputs["model"].stage == "rl"

    monkeypatch.chdir(project.folder)
    shown = project.json("eval/samples.json")["rl"]["problems"][0]
    assert (
        snakelm.load("results/rl/model").completion(shown["prompt"], chat=True, max_tokens=5).complete().text
        == shown["answer"]
    )
    page = (project.results / "report.html").read_text()
    assert f"from {scores['dpo']['reward']:.3f} to {scores['rl']['reward']:.3f}" in page
    assert "held-out reward, greedy" in page and "Answers to held-out problems" in page
    with (project.results / "tables/scores.csv").open() as file:
        assert float([*csv.DictReader(file)][-1]["Pass@3"]) == pytest.approx(scores["rl"]["pass@3"])

    before = project.plan().slots
    edit(next(project.folder.glob("rewards_*.py")), "/ 4", "/ 5")
    changed = {slot for slot, job in project.plan().slots.items() if job.key != before[slot].key}
    assert changed == {"rl", "evaluate", "export", "report"}


@pytest.mark.parametrize("named", [False, True])
def test_no_stage_trains_on_a_prompt_that_another_holds_out(project, named):
    """The chats and the problems are the same questions, and the caps make them hold out different ones."""
    records = questions(60)
    with_problems(project, steps=1, max_tokens=1)
    project.configure(data={"chat_validation_fraction": 0.2}, pretrain={"steps": 1}, sft={"steps": 1})
    write_jsonl(project.folder / "problems.jsonl", [{**one, "weight": 1} for one in records])
    if named:
        write_jsonl(project.folder / "test.jsonl", [{**one, "weight": 2} for one in records[:9]])
        project.configure(data={"problem_validation": "test.jsonl"})
    else:
        write_jsonl(project.folder / "held.jsonl", records[:9])
        project.configure(data={"chat_validation": "held.jsonl"})
    project.build("rl")
    train, held_out = (prompts(project.results / "problems" / name) for name in ("train.jsonl", "val.jsonl"))
    held_chats = prompts(project.results / "chats/val.jsonl")
    assert train.isdisjoint(held_out | held_chats) and len(train | held_out | held_chats) == 60
    assert project.json("chats/manifest.json")["counts"]["train_chats"] == len(train)
    assert project.json("rl/manifest.json")["problems"] == len(train)
    assert project.json("problems/manifest.json")["counts"]["dropped"]["prompt held out"] >= len(held_chats - held_out)


def test_a_model_that_never_earns_anything_is_told_what_to_do(project, caplog):
    from_tiny_model(project, reward="exact", steps=2, max_tokens=2).build("rl")
    assert re.search(r"can learn nothing yet. \d+% of the answers were cut off: raise rl.max_tokens", caplog.text)
    assert "only a reward of your own would use the problems' weight" in caplog.text
    assert project.weights("rl") == (project.folder / "start" / "model.safetensors").read_bytes()


def test_problems_that_the_reward_cannot_judge_are_counted_or_refused(project):
    with_problems(project, reward="number", steps=1, max_tokens=1).configure(pretrain={"steps": 1}, sft={"steps": 1})
    sums = [{"question": f"{number} + 1?", "answer": f"#### {number + 1}"} for number in range(60)]
    sums[2]["answer"] = "three"
    write_jsonl(project.folder / "problems.jsonl", sums)
    assert project.build("rl").json("rl/manifest.json")["dropped"] == {"without a number in the answer": 1}
    tuned = project.plan().slots["sft"].key
    assert project.configure(rl={"reward": "exact"}).plan().slots["sft"].key == tuned
    write_jsonl(project.folder / "problems.jsonl", [{"question": one["question"], "gold": "1"} for one in sums])
    with pytest.raises(UserError, match=r"problems.jsonl:1: .* without an answer.*columns: \{answer"):
        project.build("problems")


def test_a_schema_file_is_checked_and_in_the_key(project):
    with_problems(project, reward="json", json_schema="schema.json")
    keys = set()
    for kind in ("object", "array"):
        (project.folder / "schema.json").write_text(json.dumps({"type": kind}))
        keys.add(project.plan().slots["rl"].key)
    assert len(keys) == 2
    (project.folder / "schema.json").write_text('{"type": "thing"}')
    with pytest.raises(UserError, match=r"my.yaml:\d+: rl.json_schema: is no valid JSON Schema at \$.type"):
        project.plan()


@pytest.mark.parametrize("lora", [False, True])
def test_a_model_of_transformers_starts_without_any_other_data(tmp_path, lora):
    project = with_problems(Project.create(tmp_path), steps=3, lr=0.01, kl=0.1, lora=lora, precision="fp32")
    start = foreign_folder(tmp_path / "start", template=HEADERS)
    config = {"data": {"text": None, "chats": None}, "model": None, "tokenizer": None, "pretrain": None, "sft": None}
    project.configure(**config, rl={"init": str(start)}).build()
    assert set(project.json("eval/metrics.json")) == {"start", "rl"}
    records = project.metrics("rl")
    assert records[1]["kl"] == pytest.approx(0, abs=1e-6) and records[-1]["kl"] > 1e-4
    if lora:
        adapter = load_file(project.results / "rl/ckpt_100/adapter_model.safetensors")
        assert all(weight.any() for weight in adapter.values())


@pytest.mark.parametrize("arch", ["qwen3", "chimera"])
def test_answers_are_sampled_from_the_weights_and_the_depth_that_are_trained(project, monkeypatch, arch):
    """Fused AdamW changes the weights without a trace in their tensors. Chimera's valve would pick another depth."""
    from_tiny_model(project, arch, optimizer="adamw", lr=0.03, steps=3, group_size=2, max_tokens=2, eval_every=3)
    errors = []

    def checked(model, groups, *rest):
        found = sample_groups(model, groups, *rest)
        if rest[1]:  # The temperature: a greedy answer has no entropy.
            (tokens, entropy), prompt = found[0][0], groups[0].prompt
            with torch.no_grad():
                logits = model.logits(torch.tensor([[*prompt, *tokens[:-1]]]))[0, len(prompt) - 1 :]
            errors.append(abs(entropy - float(torch.distributions.Categorical(logits=logits).entropy().sum())))
        return found

    monkeypatch.setattr("pipeline.rl.rollouts.sample_groups", checked)
    project.build("rl")
    assert len(errors) >= 3 and max(errors) < (1e-4 if arch == "chimera" else 1e-5)  # It decodes in 16 bits.


READING_REWARD = """
import importlib, os, sqlite3

os.listdir("words"), sqlite3.connect("empty.db")

def score(prompt, answer):
    with open("seen.log", "a") as log:
        log.write(answer)
    with open("seen.log") as log, open("weight.txt") as file:
        return float(file.read()) * importlib.import_module("{helper}").size(answer)
"""


def test_a_file_that_a_reward_reads_or_imports_by_name_counts_and_its_own_log_does_not(project, monkeypatch):
    name = f"reading_{abs(hash(project.folder))}"
    (project.folder / f"{name}.py").write_text(READING_REWARD.format(helper=f"{name}_helper"))
    (project.folder / f"{name}_helper.py").write_text("size = len")
    (project.folder / "weight.txt").write_text("1")
    (project.folder / "empty.db").touch()
    (project.folder / "words").mkdir()
    from_tiny_model(project, reward=f"{name}:score", steps=2, checkpoint_every=1).build("rl")
    assert set(project.json("rl/manifest.json")["opened"]) == {"weight.txt", "words", "empty.db", f"{name}_helper.py"}
    key = project.plan().slots["rl"].key
    assert key not in project.plan().pending
    first = project.metrics("rl")[0]["reward"]

    (project.folder / "weight.txt").write_text("2")
    at_step(monkeypatch, 1, crash)
    with pytest.raises(RuntimeError, match="power cut"):
        project.build("rl")
    (project.folder / "weight.txt").write_text("-3")
    assert project.build("rl").metrics("rl")[0]["reward"] == pytest.approx(-3 * first)
    assert first > 0 and key not in project.plan().pending

    (project.folder / "weight.txt").write_text("1")
    at_step(monkeypatch, 0, crash)  # The first model is still stored, so nothing is trained.
    assert project.build("rl").metrics("rl")[0]["reward"] == first


def test_a_stopped_run_without_chats_has_the_chat_style_of_its_start(project, monkeypatch):
    from_tiny_model(project, checkpoint_every=1)
    at_step(monkeypatch, 2, crash)
    with pytest.raises(RuntimeError, match="power cut"):
        project.build("rl")
    monkeypatch.chdir(project.folder)
    stopped = snakelm.load(run_id(project.plan().slots["rl"]))
    assert stopped.saved.training.chat == snakelm.load("start").saved.training.chat is not None
