"""The exported file, in real llama.cpp."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import gguf
import pytest
import requests

import snakelm
from pipeline.errors import UserError
from pipeline.export.gguf_file import write_gguf
from pipeline.generation.text import chat_prompt
from tests.models.foreign import HEADERS, foreign_folder
from tests.projects import needs_program, questions, write_jsonl

TEXT = "Naïve café, l'été: 12345 + 6.78 = 🙂👩‍🚀 数据 हिन्दी में ที่นี่ e\u0301\n\n  Mia's   kite\t(RED)"


@contextmanager
def llama_server(path):
    needs_program("llama-server")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = ["llama-server", "--model", path, "--host", "127.0.0.1", "--port", str(port), "--threads", "1", "--jinja"]
    session, log = requests.Session(), path.with_suffix(".log")
    session.trust_env = False

    def ask(route, **body):
        answer = session.post(f"http://127.0.0.1:{port}/{route}", json=body, timeout=60)
        answer.raise_for_status()
        return answer.json()

    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, log.read_text()[-2000:]
                with suppress(requests.RequestException):
                    ask("tokenize", content="")
                    break
                time.sleep(0.1)
            yield ask
        finally:
            server.kill()


def check(folder, path, asked):
    model = snakelm.load(folder)
    with llama_server(path) as ask:
        assert ask("tokenize", content=TEXT)["tokens"] == model.saved.tokenizer.encode(TEXT).tolist()
        for question in asked:
            messages = [{"role": "user", "content": question}]
            reply = ask("v1/chat/completions", messages=messages, temperature=0, max_tokens=24, cache_prompt=False)
            assert reply["usage"]["prompt_tokens"] == len(chat_prompt(model.saved, {"messages": messages}))
            assert (
                reply["choices"][0]["message"]["content"].strip()
                == model.generate(question, chat=True, max_tokens=24).strip()
            )


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "kind"), [("qwen3", "f16"), ("llama", "q8_0")])
def test_llama_cpp_gives_the_same_ids_and_greedy_answers(project, arch, kind):
    if arch == "qwen3":  # Combining marks bring another pattern.
        write_jsonl(project.folder / "corpus" / "c.jsonl", [{"text": f"{n} {'हिन्दी में ที่นี่ ' * 20}"} for n in range(5)])
    model = {"arch": arch, "size": "micro", "kv_heads": 1, "tie_embeddings": arch == "llama"}
    project.configure(model=model, pretrain={"steps": 60}, sft={"steps": 80, "lr": 0.01}, export={"type": kind}).build(
        "export"
    )
    path = project.results / "export" / "model.gguf"
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors} == {"F32", kind.upper()}
    assert gguf.GGUFReader(path).get_field("tokenizer.ggml.pre").contents() == (
        "qwen35" if arch == "qwen3" else "qwen2"
    )
    check(project.results / "sft" / "model", path, [chat["question"] for chat in questions(3)])


@pytest.mark.slow
def test_a_foreign_model_keeps_its_tokenizer_and_its_template(project):
    foreign_folder(project.folder / "base", template=HEADERS)
    project.configure(model=None, sft={"init": "base", "steps": 120, "lr": 0.01}).build("export")
    check(project.results / "sft" / "model", project.results / "export" / "model.gguf", [questions(1)[0]["question"]])


def test_an_export_never_outlives_its_model(finished):
    assert (finished.build("export").results / "export" / "model.gguf").exists()
    assert not (finished.configure(sft={"steps": 3}).build("sft").results / "export").exists()


def test_a_pattern_that_llama_cpp_lacks_is_refused(finished):
    path = finished.results / "sft" / "model" / "tokenizer.json"
    description = json.loads(path.read_text())
    description["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = r"\S+|\s+"
    path.write_text(json.dumps(description))
    with pytest.raises(UserError, match="would split text differently"):
        write_gguf(path.parent, finished.folder / "model.gguf", "f16")


@pytest.mark.slow
def test_another_family_is_refused_before_any_job(project):
    result = project.configure(model={"arch": "moth"}).snakemake("results/export/model.gguf", check=False)
    assert "llama.cpp cannot run moth models" in result.output
    assert not result.stages
