"""Ordinary sequences that could leave a stale or a wrong model, or lose a file, through the real `snakemake`."""

import csv
import json
import os
import sys
from contextlib import contextmanager

import pytest

from pipeline.data.batches import PackedChats
from pipeline.data.documents import read_documents
from pipeline.tokenization.base import load_tokenizer
from tests.projects import edit, questions, stories, wait_for, write_jsonl

pytestmark = pytest.mark.slow

GATED_LOSS = """
import time
from pathlib import Path

def loss(model, inputs):
    while Path("gate").exists():
        Path("waiting").touch()
        time.sleep(0.05)
    return inputs.run(model).total
"""


@contextmanager
def while_pretraining(project, target):
    """Yields the run, which stands still in its first step until the block ends."""
    (project.folder / "gated.py").write_text(GATED_LOSS)
    (project.folder / "gate").touch()
    with project.configure(pretrain={"objective": "gated:loss"}).start(target) as run:
        try:
            wait_for(lambda: (project.folder / "waiting").exists() or run.poll() is not None)
            yield run
        finally:
            (project.folder / "gate").unlink()
            run.output = run.communicate(timeout=180)[0]


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("models/dense/settings.py", "3 * width", "4 * width", "model.intermediate_size changed from 192 to 256"),
        ("config/training.py", "usual_epochs = 4", "usual_epochs = 5", "the code in pipeline/config/training.py"),
        ("config/training.py", "grad_clip: NonNegativeFloat = 1.0", "grad_clip: float = 0.5", "from 1.0 to 0.5"),
    ],
)
def test_code_that_derives_a_shape_or_gives_a_default_is_in_the_key(finished, file, old, new, reason):
    edit(finished.copy_code() / "pipeline" / file, old, new)
    result = finished.snakemake("-n")
    assert {"pretrain", "sft"} <= result.stages
    assert reason in result.output


def test_code_that_is_edited_during_a_run_is_never_stored_under_the_old_key(finished):
    stage = finished.copy_code() / "pipeline" / "stages" / "train" / "sft.py"
    with while_pretraining(finished, "results/sft/model") as run:
        edit(stage, 'of(chats, "train")', 'of(chats, "val")')
    assert run.returncode != 0
    assert "the code in pipeline/stages/train/sft.py changed while the run was under way" in run.output
    assert "[sft] finished" not in run.output
    edit(stage, 'of(chats, "val")', 'of(chats, "train")')
    assert finished.snakemake("results/sft/model").trained == {"sft"}


def test_a_second_run_with_another_config_cannot_change_what_the_first_publishes(finished):
    finished.configure(pretrain={"steps": 7})
    with while_pretraining(finished, "results/pretrain/model") as run:
        finished.configure(pretrain={"steps": 20, "objective": None})
        assert finished.snakemake("-n").status == 0
        assert finished.snakemake(check=False).status != 0
    assert run.returncode == 0, run.output
    assert finished.metrics("pretrain")[-1]["step"] == 7


def test_the_user_s_own_files_outlast_retraining(finished):
    folder = finished.results / "sft" / "model"
    (folder / "notes").mkdir()
    own = [folder / "NOTES.txt", folder / "notes" / "more.txt", finished.results / "sft" / "ckpt_60" / "mine.txt"]
    for path in own:
        path.write_text(path.name)
    (folder / "README.md").write_text("My own card")
    before = finished.weights("sft")
    finished.configure(sft={"steps": 3, "snapshots": [1]}).snakemake("results/sft/model")
    assert finished.weights("sft") != before
    assert [path.read_text() for path in own] == [path.name for path in own]
    assert (folder / "README.md.edited").read_text() == "My own card"
    assert finished.snakemake("results/sft/model").idle


def test_every_edit_outlasts_retraining_and_withdrawal(finished):
    def texts(path):
        return [one.read_text() for one in sorted(path.parent.glob(f"{path.name}.edited*"))]

    target = "results/export/Modelfile"
    edited = [finished.results / "export" / "Modelfile", finished.results / "sft" / "model" / "README.md"]
    finished.build("export")
    for steps in (2, 3):
        for path in edited:
            path.write_text(f"Mine before {steps}")
        finished.configure(sft={"steps": steps})
        # Snakemake deletes its outputs before it publishes, so it has a way of its own to keep them.
        output = finished.snakemake(target).output if steps == 3 else finished.build("export")
    assert "Modelfile was edited. Your version is kept as Modelfile.edited.2." in output
    for path in edited:
        path.write_text("Mine at last")
    finished.configure(data={"chats": None}).build()
    assert not (finished.results / "sft" / "model" / "model.safetensors").exists()
    assert list(map(texts, edited)) == [["Mine before 2", "Mine before 3", "Mine at last"]] * 2
    assert len(list(finished.results.rglob("*.edited*"))) == 6


def test_a_sweep_withdraws_the_models_of_the_config_that_it_replaces(finished):
    finished.configure(data={"chats": None}, sweep={"pretrain.steps": [2, 3]}).build()
    assert [name for name in ("pretrain", "sft", "eval") if (finished.results / name).exists()] == []
    assert finished.metrics("experiments/steps-3/pretrain")[-1]["step"] == 3
    assert finished.pending() == set()


def test_an_experiment_without_cleaning_never_trains_on_what_all_are_ranked_on(project):
    write_jsonl(project.folder / "corpus" / "copies.jsonl", [{"text": text} for text in stories(200)])
    dirty = dict.fromkeys(("exact_duplicates", "near_duplicates", "decontaminate"), False)
    project.configure(experiments={"dirty": {"data": {"clean": dirty}}})
    project.build("experiments/dirty/pretrain")
    held_out = {one.text for one in read_documents(project.entry("split").out / "val.parquet")}
    trained = [one.text for one in read_documents(project.entry("dirty clean 0").out / "train.parquet")]
    assert held_out
    assert not held_out & set(trained)
    assert len(trained) == 2 * (200 - len(held_out))


def test_experiments_that_differ_only_in_how_they_run_each_run(finished):
    compiled = finished.configure(experiments={"other": {"sft": {"compile": True}}})
    assert compiled.pending() == {"sft", "evaluate", "report"}
    finished.configure(experiments={"other": {"sft": {"compile": "auto"}, "device": "auto"}})
    assert "pretrain" in finished.build().computed
    with (finished.results / "tables" / "stages.csv").open(newline="") as file:
        assert [row["Run"] for row in csv.DictReader(file) if row["Stage"] == "pretrain"] == ["base", "other"]


def prompts(project, result, side):
    tokenizer = load_tokenizer(project.results / "tokenizer")
    rows = PackedChats.of(project.results / result, side)
    text = "".join(map(tokenizer.decode, rows.fetch(range(len(rows)), [0] * len(rows), len(rows)).inputs))
    return {turn.partition("<|im_end|>")[0] for turn in text.split("<|im_start|>user\n")[1:]}


def test_no_prompt_that_one_stage_holds_out_is_trained_on_by_the_other(project):
    """A low cap does to 300 chats what the default one does to more than 40,000."""
    chats = questions(400)
    write_jsonl(project.folder / "chats.jsonl", chats[:300])
    preferred = [{"prompt": chat["question"], "chosen": chat["answer"], "rejected": "No."} for chat in chats[200:]]
    write_jsonl(project.folder / "pairs.jsonl", preferred)
    data = {"preferences": "pairs.jsonl", "chat_validation_fraction": 0.5, "max_validation_chats": 30}
    project.configure(data=data).build("chats").build("preferences")
    held_out = prompts(project, "chats", "val") | prompts(project, "preferences", "val")
    assert len(held_out) > 40
    assert not held_out & (prompts(project, "chats", "train") | prompts(project, "preferences", "train"))
    assert project.json("chats/manifest.json")["counts"]["dropped"]["prompt held out"] > 0


GREEDY = """
import json, torch, snakelm
from pipeline.generation.decoding import generate
from pipeline.generation.sampling import Sampling
saved = snakelm.load("results/pretrain/model").saved
prompt = saved.tokenizer.encode("Mia was")
row = torch.tensor(prompt.astype("int64"))[None]
for _ in range(20):
    row = torch.cat([row, saved.model.logits(row)[:, -1:].argmax(-1)], dim=1)
decoded = [int(one[0]) for one in generate(saved.model, prompt, (), Sampling(20))]
print(json.dumps([row[0, len(prompt):].tolist(), decoded]))
"""


def test_decoding_follows_an_edit_of_the_dense_block(finished):
    code = finished.copy_code()
    edit(code / "pipeline/models/dense/network.py", "F.silu(gate) * up", "(3 * gate).cos() * up")
    assert finished.snakemake("results/pretrain/model").trained == {"pretrain"}
    done = finished._call([sys.executable, "-c", GREEDY], True, env=os.environ | {"PYTHONPATH": str(code)})
    expected, decoded = json.loads(done.output.splitlines()[-1])
    assert decoded == expected


def test_a_key_that_does_nothing_is_accepted_with_a_warning(finished):
    quiet = finished.snakemake("-n")
    assert "warning" not in quiet.output
    idle = {"muon_sinkhorn": {"momentum": 0.5}, "schedule": "cosine", "decay_fraction": 0.2}
    output = finished.configure(pretrain=idle, sft={"optimizer": "sgd", "betas": [0.5, 0.5]}).snakemake("-n").output
    assert "pretrain.muon_sinkhorn does nothing under optimizer: muon" in output
    assert "pretrain.decay_fraction does nothing under schedule: cosine" in output
    assert "sft.betas does nothing under optimizer: sgd" in output


def test_code_that_only_shows_or_stores_runs_nothing(finished):
    code = finished.copy_code() / "pipeline"
    edit(code / "training/progress.py", "import ", "import os, ")
    edit(code / "store/atomic.py", "import ", "import sys, ")
    assert finished.snakemake().idle


def test_a_generation_key_trains_nothing_and_reaches_the_published_folder(finished):
    result = finished.configure(model={"grammar": {"mode": "balanced"}}).snakemake()
    assert result.stages == {"evaluate", "report"}
    assert "model.grammar.mode changed from plain_text to balanced" in result.output
    assert finished.json("sft/model/config.json")["snakelm"]["model"]["grammar"]["mode"] == "balanced"
    assert finished.snakelm("verify").status == 0


def test_a_dry_run_writes_no_result_and_no_store_entry(finished):
    def state():
        return {path: path.stat().st_mtime_ns for path in finished.results.rglob("*")}

    before = state()
    assert "sft" in finished.configure(sft={"steps": 2}).snakemake("-n").stages
    assert state() == before
    finished.results.rename(finished.folder / "elsewhere")
    assert "pretrain" in finished.snakemake("-n").stages
    assert not finished.results.exists()
