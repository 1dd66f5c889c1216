"""The exported file, in real llama.cpp."""

import shutil

import gguf
import pytest
import transformers

import snakelm
from pipeline.generation.text import chat_prompt
from tests.export.exported import QUESTION, Exported, check_greedy_tokens
from tests.export.servers import llama_server
from tests.models.foreign import HEADERS, foreign_folder
from tests.models.standins import stand_in
from tests.projects import needs_program, questions, write_jsonl

TEXT = "Naïve café, l'été: 12345 + 6.78 = 🙂👩‍🚀 数据 हिन्दी में ที่นี่ e\u0301\n\n  Mia's   kite\t(RED)"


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
@pytest.mark.parametrize(("arch", "kind"), [("qwen3", "f16"), ("llama", "q8_0"), ("lfm2", "f16")])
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
    project.configure(model=None, data={"text": None}, sft={"init": "base", "steps": 80, "lr": 0.01}).build("export")
    check(project.results / "sft" / "model", project.results / "export" / "model.gguf", [questions(1)[0]["question"]])


def test_an_export_never_outlives_its_model(finished):
    assert (finished.build("export").results / "export" / "model.gguf").exists()
    assert not (finished.configure(sft={"steps": 3}).build("sft").results / "export").exists()


@pytest.mark.slow
def test_a_base_model_with_sentence_pieces_gets_our_layout_and_one_start_token(project):
    stand_in(project.folder / "base", "mistral", base=True)
    project.configure(model=None, data={"text": None}, sft={"init": "base", "steps": 1}).build("export")
    saved = snakelm.load(project.results / "sft" / "model").saved
    messages = [{"role": "user", "content": "Who is Mia?"}]
    with llama_server(project.results / "export" / "model.gguf") as ask:
        ids = ask("tokenize", content=ask("apply-template", messages=messages)["prompt"], add_special=True)["tokens"]
    assert ids == chat_prompt(saved, {"messages": messages}).tolist()
    assert ids.count(saved.tokenizer.bos_ids()[0]) == 1


@pytest.mark.slow
def test_llama_quantize_makes_q4_k_m(tmp_path):
    needs_program("llama-quantize")
    shape = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.02}
    exported = Exported(stand_in(tmp_path / "original", "qwen3", **shape), "q4_k_m")
    assert "Q4_K" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(exported.gguf).tensors}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["Modelfile", "model", "model.gguf", "original"]
    with llama_server(exported.gguf) as ask:
        check_greedy_tokens(exported, ask, exported.prompt(QUESTION), steps=1, tolerance=0.3)


@pytest.mark.slow
def test_a_multimodal_model_is_exported_with_what_its_adapter_learnt(project):
    stand_in(project.folder / "base", "qwen3.5")
    sft = {"init": "base", "lora": True, "steps": 4, "lr": 0.01}
    results = project.configure(model=None, data={"text": None}, sft=sft).build("export").results
    tuned = Exported(shutil.copytree(results / "sft" / "model", project.folder / "reference" / "original"))
    with llama_server(shutil.copyfile(results / "export" / "model.gguf", project.folder / "model.gguf")) as ask:
        check_greedy_tokens(tuned, ask, tuned.prompt(QUESTION), steps=3)
    assert "PARAMETER top_k 20\n" in (results / "export" / "Modelfile").read_text()


@pytest.mark.slow
def test_a_special_token_that_the_user_added_shows_in_an_answer(tmp_path):
    folder = stand_in(tmp_path / "original", "qwen3")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<YES>"]})
    tokenizer.save_pretrained(folder)
    forced = [[tokenizer.convert_tokens_to_ids("<YES>"), 100]]
    with llama_server(Exported(folder).gguf) as ask:
        reply = ask("v1/chat/completions", messages=QUESTION, max_tokens=1, logit_bias=forced)
    assert reply["choices"][0]["message"]["content"] == "<YES>"
