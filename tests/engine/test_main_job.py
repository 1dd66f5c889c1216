"""The default target, from the config to the report, and how a run ends on bad input."""

import json
import os
import re

import pytest

from pipeline.errors import UserError
from pipeline.store.hashing import hash_file, hash_value
from tests.projects import write_jsonl

pytestmark = pytest.mark.slow


def test_the_default_target_writes_every_documented_result(finished_once):
    names = ["data/train.parquet", "data/val.parquet", "tokenizer/tokenizer.json", "tokens/train.bin", "tokens/val.bin"]
    names += ["chats/train.safetensors", "pretrain/ckpt_100/config.json", "report.html", "eval/metrics.json"]
    names += [f"sft/{folder}/model.safetensors" for folder in ("model", "ckpt_60", "ckpt_80", "ckpt_100")]
    assert [name for name in names if not (finished_once.results / name).is_file()] == []
    fields = {"step", "loss", "lr", "grad_norm", "tokens", "tokens_per_second", "epoch", "seconds"}
    assert all(fields <= set(record) for stage in ("pretrain", "sft") for record in finished_once.metrics(stage))
    scores = finished_once.json("eval/metrics.json")
    assert scores["sft"]["chat_loss"] < scores["pretrain"]["chat_loss"]
    assert {"bits_per_byte", "exact_match", "token_f1"} <= set(scores["sft"])


def test_a_model_traces_back_to_its_raw_files_by_hash(finished_once):
    def raw_files(manifest):
        found = set(manifest["files"].values())
        for link in manifest["inputs"].values():
            earlier = finished_once.json(f".store/{link['stage']}/{link['key']}/manifest.json")
            read = {name: digest for name, digest in earlier["outputs"].items() if name.startswith(link["part"])}
            assert hash_value(read) == link["sha256"]
            found |= raw_files(earlier)
        return found

    manifest = finished_once.json("sft/manifest.json")
    assert raw_files(manifest) == {hash_file(path) for path in finished_once.folder.glob("**/[abc]*.jsonl")}
    assert {"device", "precision", "parameters", "tokens", "flops", "peak_memory_bytes", "code"} <= set(manifest)
    assert manifest["versions"]["torch"]


def test_data_results_are_the_same_bytes_in_another_folder_by_absolute_paths(finished_once, project):
    project.configure(data={"chats": str(project.folder / "chats.jsonl")}).build("tokens", "chats")
    for name in ("data", "tokenizer", "tokens", "chats"):
        assert (
            project.json(f"{name}/manifest.json")["outputs"] == finished_once.json(f"{name}/manifest.json")["outputs"]
        )
        assert str(project.folder) not in (project.results / name / "manifest.json").read_text()


def test_the_report_is_offline_and_keeps_text_as_text(finished_once):
    page = (finished_once.results / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert page.count("<script") == 1  # The one that sorts the tables.
    assert not re.search(r"""(src|href)=["'](?!#|data:)""", page)
    assert page.count("<svg") == 2 * 6
    assert f"{finished_once.json('eval/metrics.json')['pretrain']['bits_per_byte']:.3f} bits per byte" in page


def test_score_agrees_with_the_evaluation_and_generate_prints_only_the_continuation(finished_once):
    scores = json.loads(finished_once.snakelm("score", "results/pretrain/model", "results/data/val.parquet").output)
    expected = finished_once.json("eval/metrics.json")["pretrain"]
    assert scores["bits_per_byte"] == pytest.approx(expected["bits_per_byte"], rel=1e-4)
    assert (scores["bytes"], scores["documents"]) == (expected["bytes"], expected["documents"])
    text = finished_once.snakelm(
        "generate", "results/pretrain/model", "--prompt", "Zzz. There", "--max-tokens", "4"
    ).output
    assert text.strip()
    assert "Zzz" not in text


def test_without_chats_the_default_target_works_and_the_sft_model_names_the_key(finished):
    assert finished.configure(data={"chats": None}).dry_run().stages == {"evaluate", "report"}
    finished.build()
    assert list(finished.json("eval/metrics.json")) == ["pretrain"]
    assert not (finished.results / "sft").exists()
    refused = finished.snakemake("results/sft/model", check=False)
    assert refused.status != 0
    assert "needs data.chats" in refused.output
    assert "Traceback" not in refused.output


def test_smoke_takes_two_steps_per_stage_and_leaves_the_results(finished):
    before = finished.weights("sft")
    assert finished.dry_run("smoke").stages == {"pretrain", "sft", "evaluate", "report"}
    finished.build("smoke/report")
    assert [finished.metrics(f"smoke/{stage}")[-1]["step"] for stage in ("pretrain", "sft")] == [2, 2]
    assert finished.weights("sft") == before


def test_a_mistake_in_the_config_ends_the_run_with_one_clear_message(project):
    result = project.configure(pretrain={"setps": 1}).snakemake(check=False)
    assert result.status != 0
    assert re.search(r"snakelm: error: my.yaml:\d+: pretrain.setps: .*'steps'", result.output)
    assert "Traceback" not in result.output
    assert not project.results.exists()


def test_a_missing_file_is_named_before_any_job(project):
    (project.folder / "chats.jsonl").unlink()
    assert "data.chats: chats.jsonl does not exist" in project.refusal()


def test_a_broken_line_is_named(project):
    with (project.folder / "corpus" / "b.jsonl").open("a") as file:
        file.write('{"text": \n')
    with pytest.raises(UserError, match=r"corpus/b\.jsonl:51: not valid JSON"):
        project.build("data")


@pytest.mark.end_to_end
def test_bad_chats_end_the_run_before_pretraining_with_one_clear_message_and_no_retry(project):
    """The jobs before that show that an odd path and a stray `pipeline.py` do no harm."""
    name = 'it\'s {a} "b" $(touch oops) é.JSONL'
    (project.folder / "corpus" / "a.jsonl").rename(project.folder / name)
    (project.folder / "pipeline.py").write_text("raise SystemExit('the wrong pipeline')")
    write_jsonl(project.folder / "chats.jsonl", [{"question": f"q{n}", "answer": "word " * 99} for n in range(30)])
    project.configure(data={"text": name}, sft={"seq_len": 32})

    result = project.snakemake("results/sft/model", "--retries", "2", check=False)
    assert result.status != 0
    assert re.search(r"snakelm: error: .*would lose 100% .* Set sft.seq_len", result.output)
    assert "Traceback" not in result.output
    assert "Trying to restart" not in result.log
    assert not list(project.results.glob(".store/pretrain/*/job.json"))

    assert project.build("data").computed == set()
    assert project.json("data/manifest.json")["counts"]["read"] == 150
    assert not (project.folder / "oops").exists()


def test_an_absent_extra_is_named_before_any_job(project):
    (project.folder / "sitecustomize.py").write_text("import sys\nsys.modules['torchax'] = None\n")
    environment = os.environ | {"PYTHONPATH": str(project.folder)}
    result = project.configure(device="jax:cpu").snakemake(check=False, env=environment)
    assert re.search(r"device needs the extra 'jax'.*pip install", result.output)
    assert not project.results.exists()
