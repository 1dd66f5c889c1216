import json
import logging
import lzma
import math

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from pipeline.data.documents import read_documents
from tests.projects import questions, write_jsonl

ROLES = ["user", "assistant"] * 2
XZ_FILE_BYTES = 64
"""At most, what the file format adds to a small stream."""


def validation_texts(project):
    return [document.text for document in read_documents(project.results / "data" / "val.parquet")]


def xz_file(texts):
    return len(lzma.compress("".join(texts).encode(), preset=9 | lzma.PRESET_EXTREME))


@torch.no_grad()
def test_bits_per_byte_stand_beside_an_xz_file_and_a_new_model_of_transformers(finished_once):
    texts, scores = validation_texts(finished_once), finished_once.json("eval/metrics.json")
    baselines, size = scores["pretrain"]["baselines"], scores["pretrain"]["bytes"]
    assert list(scores) == ["pretrain", "sft"]
    assert scores["sft"]["baselines"] == baselines
    assert 0 < xz_file(texts) - baselines["xz"] * size / 8 <= XZ_FILE_BYTES

    folder = finished_once.results / "pretrain" / "model"
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    rows = [AutoTokenizer.from_pretrained(folder)(f"<|endoftext|>{text}", return_tensors="pt") for text in texts]
    nats = sum(model(row.input_ids, labels=row.input_ids).loss.item() * (row.input_ids.numel() - 1) for row in rows)
    assert baselines["untrained"] == pytest.approx(nats / math.log(2) / size, rel=0.02)


def test_the_baselines_take_the_scored_text_and_the_commonest_answer_in_training(finished, caplog):
    caplog.set_level(logging.INFO)

    def chat(question, answer):
        turns = [question, "Hello.", "And?", answer]  # Each opens with one answer, which is never the one asked for.
        return {"messages": [{"role": role, "content": text} for role, text in zip(ROLES, turns, strict=True)]}

    asked = [one["question"][-60:] + str(number) for number, one in enumerate(questions(35))]
    answers = ["Да"] * 12 + ["no"] * 10 + ["maybe"] * 8 + ["no", "no", "no", "Да", "Да"]
    chats = list(map(chat, asked, answers))
    write_jsonl(finished.folder / "chats.jsonl", chats[:30])
    write_jsonl(finished.folder / "held.jsonl", chats[30:])
    data = {"chat_validation": "held.jsonl", "chat_clean": {"decontaminate": False, "near_duplicates": False}}
    finished.configure(data=data, eval={"max_chats": 5, "max_documents": 1}).build("eval")
    scores = finished.json("eval/metrics.json")["sft"]
    assert scores["baselines"]["commonest_answer"] == 2 / 5
    (scored,) = (text for text in validation_texts(finished) if len(text.encode()) == scores["bytes"])
    assert 0 < xz_file([scored]) - scores["baselines"]["xz"] * scores["bytes"] / 8 <= XZ_FILE_BYTES
    written = (finished.results / "eval" / "samples.json").read_text(encoding="utf-8")
    assert '"commonest_answer": "Да"' in written
    assert json.loads(written)["sft"]["commonest_answer"] == "Да"
    assert f"(xz: {scores['baselines']['xz']:.3f})" in caplog.text
    assert "(commonest answer: 40%)" in caplog.text
