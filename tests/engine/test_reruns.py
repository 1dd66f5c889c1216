"""What runs again after each kind of change."""

import os
import shutil

import pytest

from tests.projects import Project, edit, questions, stories, write_jsonl

FROM_SFT_ON = {"sft", "evaluate", "report"}
TEXT_STAGES = {"ingest", "fingerprint", "split", "clean", "tokenizer", "tokens"}
FROM_TEXT_ON = TEXT_STAGES | {"holdout", "scan", "chats", "pretrain"} | FROM_SFT_ON


def add_code(path):
    path.write_text(path.read_text() + "\nUNUSED = 1\n")


def test_nothing_runs_for_other_cores_touched_files_comments_or_code_that_only_logs_or_stores(finished):
    code = finished.copy_code()
    for module in ("data/documents.py", "training/trainer.py"):
        edit(code / "pipeline" / module, '"""', '# A comment.\n"""Other words. ')
        edit(code / "pipeline" / module, '    """', '    """Other words. ')
    edit(code / "rules/data.smk", "# ", "# Other words. ")
    for module in ("training/progress.py", "store/atomic.py"):
        add_code(code / "pipeline" / module)
    for path in [*finished.folder.rglob("*.jsonl"), *code.rglob("*.*")]:
        path.touch()
    assert finished.snakemake("--cores", "2").idle


def test_nothing_runs_for_other_intervals_a_lost_cache_or_a_moved_folder(finished):
    finished.configure(pretrain={"log_every": 1, "checkpoint_every": 2}, sft={"checkpoint_minutes": 1})
    shutil.rmtree(finished.folder / ".snakemake")
    moved = Project(finished.folder.rename(finished.folder.with_name("moved")))
    assert moved.snakemake().idle


def test_nothing_runs_for_a_large_file_that_is_written_again_with_the_same_bytes(project):
    large = write_jsonl(project.folder / "corpus" / "c.jsonl", [{"text": "short", "padding": "x" * 2_000_000}])
    project.build("data")
    large.write_bytes(large.read_bytes())
    assert project.pending("data") == set()


def test_new_bytes_of_the_same_size_and_an_older_date_rerun_what_follows(finished):
    before = finished.weights("sft")
    path = finished.folder / "corpus" / "a.jsonl"
    path.write_text(path.read_text().replace("fox", "yak"))
    os.utime(path, (1e9, 1e9))
    result = finished.dry_run()
    assert result.stages == FROM_TEXT_ON
    assert "ingest: out of date because corpus/a.jsonl changed" in result.output
    assert {"pretrain", "sft"} <= finished.build("sft").computed
    assert finished.weights("sft") != before


def test_a_file_added_to_or_removed_from_a_glob_reruns_what_follows(finished):
    added = write_jsonl(finished.folder / "corpus" / "c.jsonl", [{"text": stories(300)[-1]}])
    assert finished.pending() == FROM_TEXT_ON
    assert "corpus/c.jsonl was added" in finished.notices()
    added.unlink()
    (finished.folder / "corpus" / "b.jsonl").unlink()
    assert "b.jsonl was removed" in finished.notices()


def test_the_chat_data_reruns_sft_but_not_the_tokenizer_or_pretraining(finished):
    write_jsonl(finished.folder / "chats.jsonl", questions(70))
    assert finished.pending() == {"ingest", "holdout", "scan", "chats"} | FROM_SFT_ON


def test_an_evaluation_setting_reruns_only_the_evaluation(finished):
    assert finished.configure(eval={"max_chats": 1}).build("eval").computed == {"evaluate"}
    assert finished.json("eval/metrics.json")["sft"]["chats_answered"] == 1


@pytest.mark.end_to_end
def test_an_sft_setting_reruns_sft_spares_the_user_s_files_and_can_be_changed_back(finished):
    """The same run restores an early result that is missing. Snakemake deletes a job's outputs before it starts."""
    first_weights = finished.weights("sft")
    first_report = (finished.results / "report.html").read_bytes()
    model = finished.results / "sft" / "model"
    (model / "notes").mkdir()
    own_files = [model / "NOTES.txt", model / "notes" / "more.txt", model.parent / "ckpt_60" / "mine.txt"]
    for path in own_files:
        path.write_text(path.name)
    (model / "README.md").write_text("My own card")
    shutil.rmtree(finished.results / "tokenizer")

    result = finished.configure(sft={"lr": 0.001, "snapshots": [0.5]}).snakemake()
    assert result.stages == FROM_SFT_ON
    assert result.trained == {"sft"}
    assert "sft.lr changed from auto to 0.001" in result.output
    assert result.output.index("`snakelm runs` lists it") < result.output.index("[sft]")
    assert finished.weights("sft") != first_weights
    assert [path.parent.name for path in finished.results.glob("sft/ckpt_*/config.json")] == ["ckpt_50"]
    assert not (finished.results / "sft" / "ckpt_80").exists()
    assert [path.read_text() for path in own_files] == [path.name for path in own_files]
    assert (model / "README.md.edited").read_text() == "My own card"
    assert (finished.results / "tokenizer" / "tokenizer.json").exists()
    assert finished.snakemake().idle

    assert finished.configure(sft={"lr": "auto", "snapshots": [0.6, 0.8, 1]}).snakemake().stages == set()
    assert finished.weights("sft") == first_weights
    assert (finished.results / "report.html").read_bytes() == first_report
    assert not (finished.results / "sft" / "ckpt_50").exists()


def test_code_reruns_the_stages_that_import_it_however_deep(finished, hashed_code):
    edit(hashed_code / "report/report.html.jinja", "<h2>", "<h2>The ")
    (hashed_code / "models/another_family.py").write_text("UNUSED = 1\n")
    add_code(hashed_code / "tokenization/hub.py")
    assert finished.pending() == {"report"}
    add_code(hashed_code / "training/optim/muon.py")
    assert finished.pending() == {"pretrain"} | FROM_SFT_ON
    reason = "pretrain, sft: out of date because the code in pipeline/training/optim/muon.py changed"
    assert reason in finished.notices()


def test_upstream_stages_that_write_the_same_bytes_retrain_nothing(finished, hashed_code):
    add_code(hashed_code / "data/formats/json_records.py")
    before = finished.weights("sft")
    assert {"pretrain", "sft"} <= finished.pending()
    computed = finished.build("sft").computed
    assert "ingest" in computed
    assert not {"pretrain", "sft"} & computed
    assert finished.weights("sft") == before


def test_keep_holds_on_to_a_model_of_older_code_and_records_it(finished, hashed_code):
    before = finished.weights("pretrain")
    for module in ("training/optim/muon.py", "data/documents.py"):
        add_code(hashed_code / module)
    assert "--config keep=pretrain" in finished.notices()
    assert finished.configure(keep="pretrain").build("sft").computed & {"pretrain", "sft"} == {"sft"}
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


def test_forceall_runs_every_stage_whose_files_are_read(finished):
    """What `scan` found is in the key of `clean`, and no job reads its files."""
    assert finished.dry_run("--forceall").stages == FROM_TEXT_ON - {"scan"}


def test_a_run_without_configfile_refuses_to_replace_results_made_with_one(finished):
    result = finished.snakemake(configfile=False, check=False)
    assert result.status != 0
    assert f"--configfile {finished.folder / 'my.yaml'}" in result.output
