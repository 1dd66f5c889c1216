import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline.errors import UserError
from pipeline.report.caveats import of_tuning
from tests.models.foreign import foreign_folder
from tests.projects import pairs, stories, write_jsonl
from tests.report.files import rows


def stock_loss(folder, texts):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    documents = [torch.tensor([tokenizer(text)["input_ids"]]) for text in texts]
    nats = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)
    return nats / sum(ids.numel() - 1 for ids in documents)


@pytest.mark.slow
def test_general_text_beside_a_hub_model_measures_forgetting_and_retrains_nothing(project, caplog):
    foreign_folder(project.folder / "base")
    write_jsonl(project.folder / "chats.jsonl", [{"prompt": f"Who is {n}?", "answer": "A fox."} for n in range(20)])
    project.configure(
        data={"text": None}, model=None, tokenizer=None, sft={"init": "base", "lr": 1e-3, "steps": 2}
    ).build()
    report = project.results / "report.html"
    assert "data: {validation: general.txt}" in report.read_text()
    assert re.search(r"Warning: sft: (\d+) of \1 answers to held-out chats did not end", caplog.text)

    texts = stories(5)
    write_jsonl(project.folder / "one.jsonl", [{"text": text} for text in [*texts[:3], ""]])
    write_jsonl(project.folder / "two.jsonl", [{"text": text} for text in texts[3:]])
    project.configure(data={"validation": ["one.jsonl", "two.jsonl"]}).build()
    before, after = (stock_loss(project.results / stage / "model", texts) for stage in ("start", "sft"))
    expected = {"since": "start", "loss_before": before, "loss_after": after, "rise": after / before - 1}
    assert project.json("eval/metrics.json")["sft"]["forgetting"] == pytest.approx(expected, abs=1e-4)
    assert f"its loss on general text went from {before:.3f} to {after:.3f}" in report.read_text()
    assert "validation: one.jsonl,4,4,3,1 empty" in (project.results / "tables" / "sources.csv").read_text()
    assert "sft" not in project.computed

    project.configure(data={"text": "corpus", "validation": None}).build("eval")
    scores = project.json("eval/metrics.json")
    assert scores["sft"]["forgetting"]["loss_before"] == scores["start"]["loss"] != pytest.approx(before)
    assert "sft" not in project.computed


def test_each_tuned_model_is_compared_with_the_pretrained_one(finished, caplog):
    write_jsonl(finished.folder / "pairs.jsonl", pairs(12))
    finished.configure(data={"preferences": "pairs.jsonl"}, dpo={"steps": 4, "batch_size": 2, "lr": 0.05}).build()
    scores = finished.json("eval/metrics.json")
    rises = [scores[stage]["bits_per_byte"] / scores["pretrain"]["bits_per_byte"] - 1 for stage in ("sft", "dpo")]
    table = rows(finished, "forgetting")
    assert [float(row["Rise in %"]) / 100 for row in table] == pytest.approx(rises)
    assert {row["Compared with"] for row in table} == {"Pretraining"}
    assert rises[1] > 0.1
    assert "shows forgetting" not in (finished.results / "report.html").read_text() + caplog.text


@pytest.mark.slow
def test_forgetting_is_a_warning_for_a_run_that_starts_from_init(finished, caplog):
    shutil.copytree(finished.results / "pretrain" / "model", finished.folder / "base")
    data = {"text": None, "validation": "corpus/b.jsonl"}
    sft = {"init": "base", "optimizer": "adamw", "lr": 0.05}
    finished.configure(data=data, model=None, tokenizer=None, pretrain=None, sft=sft, eval={"max_documents": 4}).build()
    rise = finished.json("eval/metrics.json")["sft"]["forgetting"]["rise"]
    warning = rf"shows forgetting: its loss on general text is {rise:.0%} higher .* a lower sft\.lr"
    assert re.search(warning, (finished.results / "report.html").read_text())
    assert re.search(warning, caplog.text)


def test_a_little_forgetting_and_a_few_unended_answers_are_no_warnings():
    scores = {"forgetting": {"rise": 0.05}, "answers_ended": 0.8, "chats_answered": 20}
    assert list(of_tuning("sft", scores, has_init=True)) == []


def test_validation_text_beside_token_files_is_refused(project):
    with pytest.raises(UserError, match=r"data\.validation: needs data\.text"):
        project.configure(data={"text": None, "tokens": "tokens", "validation": "corpus"}).plan()
