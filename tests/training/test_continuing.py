"""`continue_from`, and the stored runs that it names."""

import json
import shutil
from contextlib import chdir

import numpy as np
import pytest
from safetensors.torch import load_file

import snakelm
from pipeline.data.batches import Batches
from pipeline.engine.planning.pruning import prunable, prune_all
from pipeline.engine.planning.reasons import explain
from pipeline.errors import StoppedError, UserError
from pipeline.store.jobs import STORE
from pipeline.store.runs import checkpoint_step, find_run, run_id
from pipeline.store.verifying import verify
from pipeline.training.checkpoints import read_checkpoint
from tests.projects import Project, pairs, stories, write_jsonl
from tests.training.interruptions import at_step, crash, resumable, stop, untimed

pytestmark = pytest.mark.slow


def id_of(project, stage="pretrain"):
    return run_id(project.plan().slots[stage])


def stopped(project, monkeypatch, step, stage="pretrain"):
    """Stops a run after this step, and returns the run's id."""
    at_step(monkeypatch, step - 1, stop)
    with pytest.raises(StoppedError):
        project.build(stage)
    return id_of(project, stage)


def refusal(project, stage="pretrain"):
    with pytest.raises(UserError) as error, chdir(project.folder):
        plan = project.plan()
        plan.check(plan.slots[stage])
    return str(error.value)


@pytest.fixture
def rows_read(monkeypatch):
    """The rows of each step's batch. A later run overwrites the steps that it reads."""
    rows = {}
    real = Batches.read

    def read(self, step):
        batch = real(self, step)
        rows[step] = [tuple(row) for row in batch.inputs.tolist()]
        return batch

    monkeypatch.setattr(Batches, "read", read)
    return rows


@pytest.mark.parametrize("stage", ["pretrain", "sft", "dpo"])
def test_a_continued_run_has_the_weights_of_one_that_was_that_long_from_the_start(tmp_path, monkeypatch, stage):
    """With the same warm-up, the two runs agree until the short one's decay. The continued run also crashes once."""
    project = resumable(tmp_path)
    if stage == "dpo":
        project.configure(data={"preferences": str(write_jsonl(tmp_path / "pairs.jsonl", pairs(30)))})
    same = {"warmup": 2, "eval_every": 4, "eval_tokens": 256, "log_every": 1, "checkpoint_every": 3}
    project.configure(**{stage: same | {"steps": 24}}).build(stage)
    weights = project.weights(stage, "ckpt_100")
    records = untimed(project.metrics(stage))
    first = id_of(project.configure(**{stage: {"steps": 12}}).build(stage), stage)

    project.configure(**{stage: {"steps": 24, "continue_from": first}})
    at_step(monkeypatch, 16, crash)
    with pytest.raises(RuntimeError, match="power cut"):
        project.build(stage)
    project.build(stage)
    assert project.weights(stage, "ckpt_100") == weights
    assert [(r["step"], r["loss"], r["tokens"]) for r in project.metrics(stage)] == [
        (r["step"], r["loss"], r["tokens"]) for r in records
    ]
    assert project.json(f"{stage}/manifest.json")["continued_from"] == {"id": first, "step": 6}


def test_a_chain_of_continued_runs_with_other_batches_and_seeds_sees_no_row_twice(tmp_path, rows_read):
    project = Project.create(tmp_path).configure(pretrain={"steps": 10}).build("pretrain")
    seen = [row for step in range(5) for row in rows_read[step]]
    project.configure(seed=3, pretrain={"steps": 20, "batch_size": 6, "continue_from": id_of(project)})
    project.build("pretrain")
    seen += [row for step in range(5, 10) for row in rows_read[step]]
    project.configure(pretrain={"tokens": 32 * 90, "batch_size": 2, "continue_from": id_of(project)}).build("pretrain")
    seen += [row for step in range(10, 30) for row in rows_read[step]]
    manifest = project.json("pretrain/manifest.json")
    assert (manifest["steps"], manifest["tokens"]) == (30, 32 * 90)

    project.configure(seed=0, pretrain={"steps": 1, "batch_size": 90, "continue_from": None}).build("pretrain")
    assert seen == rows_read[0]


def test_init_takes_the_rows_in_another_order_each_time(tmp_path, rows_read):
    project = Project.create(tmp_path).configure(pretrain={"steps": 4}).build("pretrain")
    batches = [rows_read[0]]
    for name in ("first", "second"):
        (project.results / "pretrain/model").rename(tmp_path / name)
        project.configure(pretrain={"init": name}).build("pretrain")
        assert rows_read[0] not in batches
        batches.append(rows_read[0])


@pytest.mark.parametrize(("saved", "height"), [(20, 1.0), (85, 15 / 50)])
def test_a_stopped_run_is_finished_by_a_decay_from_its_learning_rate(tmp_path, monkeypatch, saved, height):
    project = Project.create(tmp_path).configure(pretrain={"steps": 100, "warmup": 4, "lr": 0.01, "log_every": 1})
    name = stopped(project, monkeypatch, saved)
    project.configure(pretrain={"steps": saved + 5, "continue_from": name, "snapshots": [0.5, 1]}).build("pretrain")
    rates = [record["lr"] for record in project.metrics("pretrain")]
    assert rates[saved + 1 :] == pytest.approx([0.01 * height * left / 5 for left in (5, 4, 3, 2, 1)])
    assert (project.results / "pretrain/ckpt_50/model.safetensors").exists()

    # More steps go on from before the decay, whichever run reached it.
    project.configure(pretrain={"steps": 110, "continue_from": id_of(project)}).build("pretrain")
    assert project.json("pretrain/manifest.json")["continued_from"]["step"] == min(saved, 50)


def test_a_continued_run_that_was_stopped_can_be_continued_from_the_step_that_it_saved(tmp_path, monkeypatch):
    project = Project.create(tmp_path).configure(pretrain={"steps": 10}).build("pretrain")
    first = project.entry("pretrain")
    name = stopped(project.configure(pretrain={"steps": 60, "continue_from": id_of(project)}), monkeypatch, 25)
    for steps in (61, 30):
        project.configure(pretrain={"steps": steps, "continue_from": name}).build("pretrain")
        assert project.json("pretrain/manifest.json")["continued_from"]["step"] == 25
    assert checkpoint_step(project.entry("pretrain").kept_state) == 25

    # Neither pruning nor the loss of a model makes the config of a finished run unusable.
    with chdir(tmp_path):
        prune_all(prunable(project.plan(), states=True))
    assert first.job_file.exists()
    shutil.rmtree(find_run(tmp_path / STORE, name).entry.work)
    plan = project.plan()
    assert plan.slots["pretrain"].key not in plan.pending


def test_finishing_early_keeps_a_better_model_from_before_the_stop(tmp_path, monkeypatch):
    project = Project.create(tmp_path).configure(pretrain={"steps": 40, "eval_every": 5})
    name = stopped(project, monkeypatch, 12)
    project.configure(pretrain={"steps": 14, "continue_from": name, "lr": 30}).build("pretrain")
    assert project.json("pretrain/manifest.json")["best_step"] == 10
    best = read_checkpoint(find_run(tmp_path / STORE, name).entry.checkpoints[-1])[0].best_weights
    saved = load_file(project.results / "pretrain/model/model.safetensors")
    assert sum(float(w.double().sum()) for w in saved.values()) == pytest.approx(
        sum(float(w.double().sum()) for w in best.values())
    )


def test_a_timed_run_of_size_auto_goes_on_in_steps_or_in_time(tmp_path):
    project = Project.create(tmp_path).configure(model={"size": "auto"}, tokenizer=None, pretrain=None)
    project.configure(pretrain={"minutes": 0.04, "seq_len": 32}).build("pretrain")
    first = project.json("pretrain/manifest.json")
    for length in ({"steps": first["steps"] + 5}, {"minutes": 0.03}):
        project.configure(pretrain=length | {"continue_from": id_of(project)}).build("pretrain")
        later = project.json("pretrain/manifest.json")
        assert later["parameters"] == first["parameters"]
        assert later["resolved"]["global_batch"] == first["resolved"]["global_batch"]
        assert 0 < later["continued_from"]["step"] < later["steps"]


def test_more_text_is_read_with_the_runs_own_tokenizer(tmp_path, caplog):
    project = Project.create(tmp_path).build("pretrain")
    tokenizer = (project.results / "pretrain/model/tokenizer.json").read_bytes()
    project.configure(pretrain={"steps": 30, "continue_from": id_of(project)})
    write_jsonl(tmp_path / "corpus/c.jsonl", [{"text": text[::-1]} for text in stories(100)])
    project.build("pretrain")
    assert (project.results / "pretrain/model/tokenizer.json").read_bytes() == tokenizer
    assert "the data starts anew" in caplog.text


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("trained")).build("sft")
    return (
        project,
        (project.folder / "my.yaml").read_text(),
        {name: id_of(project, name) for name in ("pretrain", "sft")},
    )


@pytest.mark.parametrize(
    ("stage", "changes", "message"),
    [
        ("pretrain", {"pretrain": {"continue_from": "pretrain-00000000"}}, "holds no run named 'pretrain-00000000'"),
        ("pretrain", {"pretrain": {"continue_from": "../../x"}}, "holds no run named"),
        ("pretrain", {"pretrain": {"steps": 10}}, "at step 10. Set a greater total, such as pretrain.steps: 40"),
        ("pretrain", {"pretrain": {"optimizer": "adamw"}}, "has pretrain.optimizer = muon, and the config has adamw"),
        ("pretrain", {"model": {"layers": 1}}, "and the config has 1"),
        ("pretrain", {"tokenizer": {"vocab_size": 300}}, "has tokenizer.vocab_size = 400, and the config has 300"),
        ("pretrain", {"tokenizer": {"kind": "bytes"}}, "had another tokenizer"),
        ("sft", {"sft": {"lora": True}}, "and the config has"),
        ("sft", {"pretrain": {"steps": 21}}, "began from pretrain-"),
    ],
)
def test_a_run_that_cannot_be_continued_is_refused_before_any_job(trained, stage, changes, message):
    project, config, ids = trained
    (project.folder / "my.yaml").write_text(config)
    found = refusal(
        project.configure(**{stage: {"steps": 40, "continue_from": ids[stage]}}).configure(**changes), stage
    )
    assert found.startswith("my.yaml:") and f"{stage}.continue_from: " in found and message in found


def test_the_optimizer_state_has_its_documented_size_and_is_verified_and_pruned_without_retraining(tmp_path):
    project = Project.create(tmp_path).configure(pretrain={"optimizer": "adamw"}).build("pretrain")
    first = project.entry("pretrain")
    assert 2.9 < first.kept_state.stat().st_size / len(project.weights("pretrain")) < 3.1

    def prune(states=True):
        with chdir(tmp_path):
            items = prunable(project.plan(), states=states)
            prune_all(items)
        return {tmp_path / item.folder: item.size for item in items}

    (tmp_path / STORE / "last-run.json").write_text(json.dumps({"pretrain": {"key": first.folder.name}}))
    name = id_of(project)
    with chdir(tmp_path):
        (notice,) = [line for line in explain(project.configure(pretrain={"steps": 30}).plan()) if "restart" in line]
    assert notice.endswith(f"set pretrain.continue_from: {name}")

    assert not prune(states=False)
    project.configure(pretrain={"continue_from": name})
    assert first.state not in prune()
    second = project.build("pretrain").entry("pretrain")
    size = second.kept_state.stat().st_size
    with second.kept_state.open("r+b") as file:
        file.write(np.arange(4).tobytes())
    assert verify(project.results).problems == [f"{second.kept_state}: differs from its recorded checksum"]
    assert not prune(states=False)
    freed = prune()
    assert first.state in freed and freed[second.state] > size and not second.kept_state
    plan = project.plan()
    assert plan.slots["pretrain"].key not in plan.pending and not prune()
    assert "It was pruned" in refusal(project.configure(pretrain={"steps": 40}))


def test_keep_state_off_keeps_none(tmp_path):
    project = Project.create(tmp_path).configure(pretrain={"keep_state": False}).build("pretrain")
    assert not project.entry("pretrain").state.exists()


@pytest.mark.parametrize(("stage", "keys"), [("pretrain", {}), ("sft", {}), ("sft", {"lora": True})])
def test_an_unfinished_run_loads_as_the_model_of_its_checkpoint(tmp_path, monkeypatch, stage, keys):
    project = Project.create(tmp_path).configure(**{stage: keys | {"steps": 10, "snapshots": [0.5]}})
    if stage == "sft":
        project.build("pretrain")
    name = stopped(project, monkeypatch, 5, stage)
    monkeypatch.chdir(tmp_path)
    texts = stories(3)
    unfinished = snakelm.load(name, "cpu")
    project.build(stage)
    snapshot = snakelm.load(f"results/{stage}/ckpt_50", "cpu")
    assert unfinished.score(texts) == pytest.approx(snapshot.score(texts), rel=1e-5)
    assert unfinished.saved.training.chat == snapshot.saved.training.chat
    assert snakelm.load(name, "cpu").score(texts) == snakelm.load(f"results/{stage}/model", "cpu").score(texts)


def test_snakelm_runs_lists_each_run_with_the_settings_that_differ(tmp_path, monkeypatch):
    project = Project.create(tmp_path)
    assert json.loads(project.snakelm("runs", "--json").output) == []
    names = [id_of(project.build("sft")), id_of(project, "sft")]
    loss = project.json("pretrain/manifest.json")["best_val_loss"]
    names.append(stopped(project.configure(pretrain={"lr": 0.005}, tokenizer={"vocab_size": 380}), monkeypatch, 7))
    runs = json.loads(project.snakelm("runs", "--json").output)
    assert [(run["id"], run["stage"], run["steps"], run["planned_steps"], run["finished"]) for run in runs] == [
        (names[0], "pretrain", 20, 20, True),
        (names[1], "sft", 6, 6, True),
        (names[2], "pretrain", 7, 20, False),
    ]
    assert [run["settings"] for run in runs] == [
        {"pretrain.lr": "auto", "tokenizer.vocab_size": 400},
        {},
        {"pretrain.lr": 0.005, "tokenizer.vocab_size": 380},
    ]
    lines = project.snakelm("runs").output.splitlines()
    assert f"{loss:.4f}" in lines[1]
    assert "7/20" in lines[3] and "unfinished" in lines[3] and "lr=0.005" in lines[3]
