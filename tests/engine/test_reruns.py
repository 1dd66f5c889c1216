"""What runs again after each kind of change: on the plan, and where Snakemake has a part in it, through its command."""

import os
import shutil

import pytest

from tests.projects import Project, edit, questions, stories, write_jsonl

pytestmark = pytest.mark.slow

AFTER_SFT = {"sft", "evaluate", "report"}
AFTER_TEXT = {"ingest", "fingerprint", "split", "clean", "tokenizer", "tokens", "chats", "pretrain"} | AFTER_SFT


def add_code(path):
    path.write_text(path.read_text() + "\nUNUSED = 1\n")


def test_no_stage_runs_for_other_cores_intervals_a_lost_cache_or_a_new_place(finished):
    assert finished.snakemake().idle
    assert finished.snakemake("--cores", "2").idle
    finished.configure(pretrain={"log_every": 1, "checkpoint_every": 2}, sft={"checkpoint_minutes": 1})
    shutil.rmtree(finished.folder / ".snakemake")
    assert Project(finished.folder.rename(finished.folder.with_name("moved"))).snakemake().idle


def test_nothing_runs_for_touched_files_comments_or_docstrings(finished):
    big = write_jsonl(finished.folder / "corpus" / "c.jsonl", [{"text": "short", "padding": "x" * 2_000_000}])
    finished.snakemake("results/data/manifest.json")
    code = finished.copy_code()
    edit(code / "pipeline/data/documents.py", '"""Documents on disk', '# A comment.\n"""Other words')
    edit(code / "pipeline/data/documents.py", '"""The file and the line."""', "")
    edit(code / "rules/data.smk", "Read local files", "Other words")
    big.write_bytes(big.read_bytes())
    for path in [*finished.folder.rglob("*.jsonl"), *code.rglob("*.*")]:
        path.touch()
    assert finished.snakemake("results/data/manifest.json").idle


def test_comments_in_training_code_rerun_nothing(finished):
    edit(finished.copy_code() / "pipeline/training/trainer.py", '"""The one trainer', '# New.\n"""A loop')
    assert finished.snakemake().idle


def test_new_bytes_of_the_same_size_and_an_older_date_rerun_what_follows(finished):
    path, before = finished.folder / "corpus" / "a.jsonl", finished.weights("sft")
    path.write_text(path.read_text().replace("fox", "yak"))
    os.utime(path, (1e9, 1e9))
    result = finished.snakemake("-n")
    assert result.stages == AFTER_TEXT
    assert "ingest: out of date because corpus/a.jsonl changed" in result.output
    assert {"pretrain", "sft"} <= finished.build("sft").computed
    assert finished.weights("sft") != before


def test_a_file_added_to_or_removed_from_a_glob_reruns_what_follows(finished):
    added = write_jsonl(finished.folder / "corpus" / "c.jsonl", [{"text": stories(300)[-1]}])
    result = finished.snakemake("-n")
    assert result.stages == AFTER_TEXT
    assert "corpus/c.jsonl was added" in result.output
    added.unlink()
    (finished.folder / "corpus" / "b.jsonl").unlink()
    assert "b.jsonl was removed" in finished.snakemake("-n").output


def test_the_chat_data_reruns_sft_but_not_the_tokenizer_or_pretraining(finished):
    write_jsonl(finished.folder / "chats.jsonl", questions(70))
    assert finished.pending() == {"ingest", "holdout", "chats"} | AFTER_SFT


def test_an_sft_setting_reruns_sft_and_changing_it_back_restores_the_result(finished):
    first, page = finished.weights("sft"), (finished.results / "report.html").read_bytes()
    result = finished.configure(sft={"lr": 0.001, "snapshots": [0.5]}).snakemake()
    assert (result.stages, result.trained) == (AFTER_SFT, {"sft"})
    assert "sft.lr changed from auto to 0.001" in result.output
    assert result.output.index("`snakelm runs` lists it") < result.output.index("[sft]")
    assert finished.weights("sft") != first
    assert [path.name for path in finished.results.glob("sft/ckpt_*")] == ["ckpt_50"]

    assert finished.configure(sft={"lr": "auto", "snapshots": [0.6, 0.8, 1]}).snakemake().stages == set()
    assert (finished.weights("sft"), (finished.results / "report.html").read_bytes()) == (first, page)
    assert not (finished.results / "sft" / "ckpt_50").exists()


def test_code_reruns_the_stages_that_import_it_however_deep(finished):
    code = finished.copy_code() / "pipeline"
    edit(code / "report/report.html.jinja", "<h2>Data</h2>", "<h2>The data</h2>")
    (code / "models/another_family.py").write_text("UNUSED = 1\n")
    add_code(code / "tokenization/hub.py")
    assert finished.snakemake().stages == {"report"}
    assert "The data" in (finished.results / "report.html").read_text()
    add_code(code / "training/optim/muon.py")
    result = finished.snakemake("-n")
    assert result.stages == {"pretrain"} | AFTER_SFT
    assert "pretrain, sft: out of date because the code in pipeline/training/optim/muon.py changed" in result.output


def test_upstream_stages_that_write_the_same_bytes_retrain_nothing(finished):
    add_code(finished.copy_code() / "pipeline/data/formats/json_records.py")
    before = finished.weights("sft")
    result = finished.snakemake("results/sft/model")
    assert "[ingest] text: corpus/*.jsonl: read 200 records" in result.output
    assert result.trained == set()
    assert finished.weights("sft") == before


def test_keep_holds_on_to_a_model_of_older_code_and_records_it(finished):
    code, before = finished.copy_code() / "pipeline", finished.weights("pretrain")
    for module in ("training/optim/muon.py", "data/documents.py"):
        add_code(code / module)
    assert "--config keep=pretrain" in finished.snakemake("-n").output
    result = finished.configure(keep="pretrain").snakemake("results/sft/model")
    assert result.trained == {"sft"}
    assert finished.weights("pretrain") == before
    kept = finished.json("pretrain/manifest.json")["kept_despite_changes_in"]
    assert kept == ["pipeline/data/documents.py", "pipeline/training/optim/muon.py"]


def test_deleted_results_come_back_and_a_deleted_entry_is_recomputed(finished):
    before = finished.weights("pretrain")
    shutil.rmtree(finished.results / "pretrain")
    (finished.results / "sft" / "model" / "config.json").unlink()
    assert finished.snakemake("results/sft/model").stages == set()
    assert (finished.results / "sft" / "model" / "config.json").exists()
    shutil.rmtree(finished.results / ".store" / "pretrain")
    assert finished.build("sft").computed == {"pretrain"}
    assert finished.weights("pretrain") == before


def test_one_run_brings_every_result_up_to_date_when_only_an_early_one_is_missing(finished):
    shutil.rmtree(finished.results / "tokenizer")
    assert finished.configure(eval={"max_chats": 1}).snakemake().stages == {"evaluate", "report"}
    assert finished.json("eval/metrics.json")["sft"]["chats_answered"] == 1
    assert (finished.results / "tokenizer" / "tokenizer.json").exists()
    assert finished.snakemake().idle
    assert finished.snakemake("-n", "--forceall").stages == AFTER_TEXT | {"holdout"}


def test_a_failed_retraining_keeps_the_previous_model(finished):
    before = finished.weights("sft")
    diverging = {"lr": 1e30, "optimizer": "sgd", "weight_decay": 1}
    result = finished.configure(sft=diverging).snakemake(check=False)
    assert result.status != 0
    assert "snakelm: error: sft: the loss or its gradient is not finite" in result.output
    assert finished.weights("sft") == before
    assert finished.snakelm("verify").status == 0


def test_a_run_without_configfile_refuses_to_replace_results_made_with_one(finished):
    result = finished.snakemake(configfile=False, check=False)
    assert result.status != 0
    assert f"--configfile {finished.folder / 'my.yaml'}" in result.output
