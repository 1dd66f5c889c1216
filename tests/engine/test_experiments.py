"""Experiments and sweeps: which jobs they share, and how they are compared."""

import csv
import re
import shutil
from collections import Counter

import pytest
import yaml

from pipeline.config.families import FAMILIES
from pipeline.data.documents import read_documents
from pipeline.errors import UserError
from tests.projects import ROOT, stories, write_jsonl


def jobs_of(project):
    plan = project.plan()
    return Counter(job.stage for job in plan.graph.ancestors([plan.slots["report"].key]).values())


def ranked(project):
    with (project.results / "tables" / "runs.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"sweep": {"sft.lr": [0.1, 0.2, 0.3, 0.4, 0.5]}}, {"pretrain": 1, "sft": 5, "tokenizer": 1, "chats": 1}),
        (
            {"sweep": {"model": {"width": [32, 64]}, "seed": [0, 1, 2, 3, 4]}},
            {"pretrain": 10, "tokens": 2, "split": 1, "chats": 1},
        ),
        (
            {"experiments": {"a": {"tokenizer.vocab_size": 300}, "same": None}},
            {"pretrain": 2, "tokenizer": 2, "clean": 1, "evaluate": 2},
        ),
        ({"experiments": {"a": {"sft": {"lr": 0.1}}}, "sweep": {"seed": [0, 1]}}, {"pretrain": 2, "sft": 4}),
    ],
)
def test_stages_with_equal_settings_are_one_job(project, changes, expected):
    jobs = jobs_of(project.configure(**changes))
    assert {stage: jobs[stage] for stage in expected} == expected


def test_the_comparison_recipe_has_every_family_and_shares_its_data(project):
    (project.folder / "my.yaml").write_text((ROOT / "config" / "compare.yaml").read_text())
    assert {run.setup.model.arch for run in project.plan().runs.values()} == set(FAMILIES)
    jobs = jobs_of(project)
    assert (jobs["pretrain"], jobs["tokenizer"], jobs["clean"], jobs["split"]) == (len(FAMILIES), 2, 1, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("experiments:\n  wide:\n    model: {widht: 3}", r"experiment wide: my.yaml:\d+: model.widht: unknown key"),
        ("experiments: {../out: {}}", "cannot name a folder"),
        ("experiments: {a: {}, A: {}}", "would share the folder"),
        ("experiments: {a: {report: {include_text: false}}}", "holds for all runs"),
        ("sweep: {seed: 3}", "sweep.seed: expected a list"),
        ("sweep: {seed: [1, 1]}", "two combinations would be called seed-1"),
        ("sweep: {pretrain.lr: [0.1, -1]}", r"my.yaml:\d+: pretrain.lr"),
    ],
)
def test_a_mistake_names_the_experiment_and_the_line(project, text, message):
    path = project.folder / "my.yaml"
    path.write_text(path.read_text() + text)
    with pytest.raises(UserError, match=message):
        project.plan()


def test_other_data_and_lengths_are_scored_on_the_base_s_documents_and_never_train_on_them(finished):
    write_jsonl(finished.folder / "more.jsonl", [{"text": text} for text in stories(400)])
    more = {"data": {"text": "more.jsonl", "seed": 5}, "pretrain": {"seq_len": 64}, "tokenizer": {"kind": "bytes"}}
    finished.configure(experiments={"more": more}).build()
    base, other = (finished.json(f"{name}eval/metrics.json")["pretrain"] for name in ("", "experiments/more/"))
    assert [base[key] for key in ("bytes", "documents", "seq_len")] == [
        other[key] for key in ("bytes", "documents", "seq_len")
    ]
    held_out = {document.text for document in read_documents(finished.results / "data" / "val.parquet")}
    trained = [
        {one.text for one in read_documents(path)} for path in finished.results.glob(".store/clean/*/out/train.parquet")
    ]
    assert len(trained) == 2
    assert held_out <= set(stories(400))
    assert not held_out & set.union(*trained)
    rows = ranked(finished)
    assert [float(row["Bits per byte"]) for row in rows] == sorted([base["bits_per_byte"], other["bits_per_byte"]])
    assert {row["Run"]: row["pretrain.seq_len"] for row in rows} == {"base": "32", "more": "64"}
    assert "The budgets differ" in (finished.results / "report.html").read_text()


def test_variants_that_share_their_pretraining_are_ranked_by_their_chat_loss(finished):
    finished.configure(experiments={"still": {"sft": {"lr": 1e-9}}}).build()
    assert [row["Run"] for row in ranked(finished)] == ["base", "still"]
    assert "chat loss. It leads still by" in (finished.results / "report.html").read_text()


@pytest.mark.end_to_end
def test_a_new_variant_runs_alone_and_one_that_diverges_is_reported_as_failed(finished):
    diverging = {"pretrain": {"lr": 1e30, "optimizer": "sgd", "grad_clip": 0, "weight_decay": 1}}
    finished.configure(experiments={"bad": diverging, "good": {"sft": {"steps": 3}}})
    assert finished.build("experiments/good/eval").computed == {"sft", "evaluate"}
    shutil.rmtree(finished.results / "experiments")
    result = finished.snakemake("--keep-going", check=False)
    assert result.status == 1
    assert re.search("snakelm: error: .*pretrain: the loss or its gradient is not finite", result.output)
    assert "] finished in" not in result.output
    assert "shows 2 of 3 runs as finished" in result.output
    assert [(row["Run"], row["Status"]) for row in ranked(finished)][2] == ("bad", "failed")
    assert (
        "bad failed in pretrain: the loss or its gradient is not finite"
        in (finished.results / "report.html").read_text()
    )
    assert (finished.results / "experiments" / "good" / "sft" / "model" / "model.safetensors").exists()
    assert "shows 2 of 3 runs" in finished.snakelm("report").output

    config = yaml.safe_load((finished.folder / "my.yaml").read_text()) | {"experiments": None}
    (finished.folder / "my.yaml").write_text(yaml.safe_dump(config))
    assert finished.snakemake().stages <= {"report"}
    assert not (finished.results / "experiments").exists()
    assert finished.snakemake().idle


def test_the_report_names_the_settings_that_a_family_changes_by_itself(project):
    plan = project.configure(experiments={"ternary": {"model": {"arch": "chimera", "size": "micro"}}}).plan()
    base, ternary = (run["settings"] for run in plan.slots["report"].settings["runs"])
    assert [(base[key], ternary[key]) for key in ("pretrain.optimizer", "pretrain.grad_accum")] == [
        ("muon", "adamw"),
        (1, 8),
    ]
    assert "model.size" not in base


def test_an_experiment_replaces_the_rewards_and_a_dotted_key_changes_one_weight(project):
    schema = {"type": "object", "required": ["a"]}
    experiments = {
        "other": {"rl": {"reward": {"number": 1, "json": 1}, "json_schema": {"type": "array"}}},
        "dotted": {"rl.reward.exact": 3},
    }
    rl = {"reward": {"exact": 1, "json": 0.5}, "json_schema": schema}
    project.configure(data={"problems": "chats.jsonl"}, rl=rl, experiments=experiments, sweep={"rl.reward.json": [2]})
    found = {name: (run.config.rl.reward, run.config.rl.json_schema) for name, run in project.plan().runs.items()}
    assert found == {
        "json-2": ({"exact": 1, "json": 2}, schema),
        "other_json-2": ({"number": 1, "json": 2}, {"type": "array"}),
        "dotted_json-2": ({"exact": 3, "json": 2}, schema),
    }


def test_a_run_s_name_holds_no_password_and_no_path_of_the_machine(project):
    sources = ["https://me:secret@example.org/a.txt?token=secret", str(project.folder / "corpus" / "a.jsonl")]
    names = list(project.configure(sweep={"data.text": sources}).plan().runs)
    assert names == ["text-https-example.org-a.txt", "text-corpus-a.jsonl"]
