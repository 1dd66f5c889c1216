"""Ordinary sequences that could leave a stale or a wrong model, or lose a file."""

import csv
import json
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
def while_pretraining(project, *arguments):
    """Yields the run, which waits in its first step until the block ends."""
    (project.folder / "gated.py").write_text(GATED_LOSS)
    (project.folder / "gate").touch()
    with project.configure(pretrain={"objective": "gated:loss"}).start(*arguments) as run:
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
    result = finished.dry_run()
    assert {"pretrain", "sft"} <= result.stages
    assert reason in result.output


@pytest.mark.end_to_end
def test_code_or_a_config_that_is_edited_during_a_run_does_not_change_what_the_run_stores(finished):
    stage = finished.copy_code() / "pipeline" / "stages" / "train" / "sft.py"
    finished.configure(pretrain={"steps": 7})
    with while_pretraining(finished, "results/sft/model", "--keep-going") as run:
        stage.write_text(stage.read_text() + "\nEDITED = True\n")
        finished.configure(pretrain={"steps": 20, "objective": None})
        assert finished.dry_run().status == 0
        assert finished.snakemake(check=False).status != 0
    assert run.returncode != 0
    assert "the code in pipeline/stages/train/sft.py changed while the run was under way" in run.output
    assert "[sft] finished" not in run.output
    assert finished.metrics("pretrain")[-1]["step"] == 7
    assert finished.configure(pretrain={"steps": 7, "objective": "gated:loss"}).pending("sft") == {"sft"}


def test_every_edit_outlasts_retraining_and_withdrawal(finished):
    edited = [finished.results / "export" / "Modelfile", finished.results / "sft" / "model" / "README.md"]

    def edit_both(text):
        for path in edited:
            path.write_text(text)

    finished.build("export")
    edit_both("First")
    finished.configure(sft={"steps": 2}).build("export")
    edit_both("Second")
    # Snakemake deletes its outputs before it publishes, so it keeps edits in a way of its own.
    output = finished.configure(sft={"steps": 6}).snakemake("results/export/Modelfile").output
    assert "Modelfile was edited. Your version is kept as Modelfile.edited.2." in output
    edit_both("Third")
    finished.configure(data={"chats": None}).build("eval")
    assert not (finished.results / "sft" / "model" / "model.safetensors").exists()
    for path in edited:
        kept = sorted(path.parent.glob(f"{path.name}.edited*"))
        assert [one.read_text() for one in kept] == ["First", "Second", "Third"]
    assert len(list(finished.results.rglob("*.edited*"))) == 6


def test_a_sweep_withdraws_the_models_of_the_config_that_it_replaces(finished):
    finished.configure(data={"chats": None}, sweep={"pretrain.steps": [2, 3]}).build()
    assert [name for name in ("pretrain", "sft", "eval") if (finished.results / name).exists()] == []
    assert finished.metrics("experiments/steps-3/pretrain")[-1]["step"] == 3
    assert finished.pending() == set()


def test_an_experiment_without_cleaning_never_trains_on_the_shared_validation_text(project):
    write_jsonl(project.folder / "corpus" / "copies.jsonl", [{"text": text} for text in stories(200)])
    dirty = dict.fromkeys(("exact_duplicates", "near_duplicates", "decontaminate"), False)
    project.configure(experiments={"dirty": {"data": {"clean": dirty}}})
    project.build("experiments/dirty/pretrain")
    held_out = {one.text for one in read_documents(project.entry("split").out / "val.parquet")}
    trained = [one.text for one in read_documents(project.entry("dirty clean 0").out / "train.parquet")]
    assert held_out
    assert not held_out & set(trained)
    assert len(trained) == 2 * (200 - len(held_out))


def test_experiments_that_differ_only_in_compile_or_device_are_trained_separately(finished):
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
    """With a low `max_validation_chats`, 300 chats reach the limit that otherwise takes more than 40,000."""
    chats = questions(400)
    write_jsonl(project.folder / "chats.jsonl", chats[:300])
    preferred = [{"prompt": chat["question"], "chosen": chat["answer"], "rejected": "No."} for chat in chats[200:]]
    write_jsonl(project.folder / "pairs.jsonl", preferred)
    data = {"preferences": "pairs.jsonl", "chat_validation_fraction": 0.5, "max_validation_chats": 30}
    project.configure(data=data).build("chats", "preferences")
    held_out = prompts(project, "chats", "val") | prompts(project, "preferences", "val")
    assert len(held_out) > 40
    assert not held_out & (prompts(project, "chats", "train") | prompts(project, "preferences", "train"))
    assert project.json("chats/manifest.json")["counts"]["dropped"]["prompt held out"] > 0


GREEDY = """
import json, pathlib, torch, snakelm
from tests.projects import Project
assert Project(pathlib.Path.cwd()).build("pretrain").computed == {"pretrain"}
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
    edit(finished.copy_code() / "pipeline/models/dense/network.py", "F.silu(gate) * up", "(3 * gate).cos() * up")
    expected, decoded = json.loads(finished.python(GREEDY).output.splitlines()[-1])
    assert decoded == expected


def test_a_key_that_does_nothing_is_accepted_with_a_warning(project):
    assert "warning" not in project.notices()
    unused = {"muon_sinkhorn": {"momentum": 0.5}, "schedule": "cosine", "decay_fraction": 0.2}
    output = project.configure(pretrain=unused, sft={"optimizer": "sgd", "betas": [0.5, 0.5]}).dry_run().output
    assert "pretrain.muon_sinkhorn does nothing under optimizer: muon" in output
    assert "pretrain.decay_fraction does nothing under schedule: cosine" in output
    assert "sft.betas does nothing under optimizer: sgd" in output


def test_a_generation_key_trains_nothing_and_reaches_the_published_folder(finished):
    finished.configure(model={"grammar": {"mode": "balanced"}})
    assert finished.pending() == {"evaluate", "report"}
    assert "model.grammar.mode changed from plain_text to balanced" in finished.notices()
    assert finished.snakemake("results/sft/model").stages == set()
    assert finished.json("sft/model/config.json")["snakelm"]["model"]["grammar"]["mode"] == "balanced"
    assert finished.snakelm("verify").status == 0


def test_a_dry_run_writes_no_result_and_no_store_entry(finished):
    def state():
        return {path: path.stat().st_mtime_ns for path in finished.results.rglob("*")}

    before = state()
    assert "sft" in finished.configure(sft={"steps": 2}).dry_run().stages
    assert state() == before
    finished.results.rename(finished.folder / "elsewhere")
    assert "pretrain" in finished.dry_run().stages
    assert not finished.results.exists()
