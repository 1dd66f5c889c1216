"""What users bring along: PEFT adapters, added tokens, misspelt LoRA targets and gated Hub models."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import snakelm
from pipeline.config.training import LoraSettings, SftSettings
from pipeline.errors import UserError
from pipeline.models.base import ForwardOptions
from pipeline.models.folders import load_model, save_model
from pipeline.models.hub.adopting import adopt
from pipeline.models.hub.lora import load_with_lora
from pipeline.tokenization.chat import render_parts
from pipeline.training.backends.torch_backend import run_checkpointed
from pipeline.training.start_model import load_start
from tests.models.standins import TEMPLATES, stand_in
from tests.models.test_fine_tuning import CLOSE, ROW, adopted, fine_tuning
from tests.projects import pairs, write_jsonl

pytestmark = pytest.mark.skipif(TEMPLATES is None, reason="TRL is not installed")

COMMIT = "c" * 40
GATE = "Access to model some/gated is restricted. You must have access to it and be authenticated to access it."


def peft_adapter(base, folder, *, words=(), **options):
    """Saves an adapter as users of peft do, and returns its logits."""
    model = AutoModelForCausalLM.from_pretrained(base)
    if words:
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(list(words))
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer))
    options = {"target_modules": ["q_proj", "down_proj"]} | options
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, **options))
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.add_(0.05 * torch.randn_like(weight))
    adapted.save_pretrained(folder)
    return adapted.eval()(ROW).logits


def rename_base(adapter, name):
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": name}))


def from_init(project, init, **sft):
    sft = {"init": init, "seq_len": "auto", "steps": 1, "snapshots": []} | sft
    return project.configure(data={"text": None}, model=None, tokenizer=None, sft=sft)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub on loopback, whose models are the folders below the one that it returns."""
    root = tmp_path / "hub"

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            model, _, rest = self.path.removeprefix("/api/models").partition("?")[0][1:].partition("/resolve/")
            path = root / model / rest.partition("/")[2]
            status = 404
            headers = {"X-Error-Code": "EntryNotFound"}
            body = b""
            if model.startswith("some/gated"):
                status = 401
                headers = {"X-Error-Code": "GatedRepo", "X-Error-Message": GATE}
            elif path.is_file():
                body = path.read_bytes()
                status = 200
                headers = {"ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
            elif not rest and "/tree/" not in model:
                status = 200
                headers = {}
                body = json.dumps({"id": model, "sha": COMMIT}).encode()
            self.send_response(status)
            for name, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        constants = huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        yield root
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "targets", "message"),
    [
        ("qwen3", ("q_proj", "v_prj"), r"called v_prj\. Did you mean v_proj\?"),
        ("qwen3.5", ("linear_fc1",), "linear_fc1"),
    ],
)
def test_a_lora_target_that_is_no_text_layer_is_named(tmp_path, name, targets, message):
    with pytest.raises(UserError, match=message):
        load_with_lora(adopted(tmp_path, name), {}, LoraSettings(targets=targets), 0, None)


def test_a_target_that_a_tower_has_too_adapts_only_the_text_layers(tmp_path):
    lora = LoraSettings(targets=("q_proj", "1.mlp.up_proj"))
    names = load_with_lora(adopted(tmp_path, "ministral3"), {}, lora, 0, None).model.trained_parameters()
    adapted = [
        name.partition("language_model.layers.")[2].partition(".lora_A")[0] for name in names if "lora_A" in name
    ]
    assert adapted == ["0.self_attn.q_proj", "1.self_attn.q_proj", "1.mlp.up_proj"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3", {"use_dora": True}),
        ("qwen2.5", {"modules_to_save": ["lm_head"]}),
        ("llama3.2", {"words": ["<A>", "<B>"], "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("qwen2.5", {"words": ["<A>"]}),
        ("qwen3", {"trainable_token_indices": [300, 301]}),
        ("qwen3.5", {"target_modules": "all-linear"}),
    ],
    ids=["DoRA", "a head of its own", "added tokens", "a smaller embedding", "trained rows", "without the towers"],
)
def test_anothers_adapter_gives_the_logits_that_it_gives_in_peft(tmp_path, name, options):
    expected = peft_adapter(stand_in(tmp_path / "base", name), tmp_path / "adapter", **options)
    saved, _ = adopt(str(tmp_path / "adapter"), chats=False)
    save_model(tmp_path / "ours", saved.model, saved.model.trained_state(), saved.tokenizer, saved.training)
    assert_close(load_model(tmp_path / "ours").model.logits(ROW), expected, **CLOSE)
    assert all(len(saved.tokenizer.encode(word)) == 1 for word in options.get("words", ()))


@pytest.mark.parametrize("together", [False, True], ids=["beside its base", "in its base's folder"])
def test_init_takes_an_adapter_and_runs_again_when_its_base_changes(project, together):
    base = stand_in(project.folder / "base", "qwen3")
    init = "base" if together else "adapter"
    expected = peft_adapter(base, project.folder / init)
    from_init(project, init, lora=True).build("sft")
    assert_close(AutoModelForCausalLM.from_pretrained(project.results / "start/model")(ROW).logits, expected, **CLOSE)
    assert not project.plan().pending & {project.plan().slots["sft"].key}
    stand_in(base, "qwen3", initializer_range=0.1)
    assert project.plan().slots["sft"].key in project.plan().pending


def test_an_adapter_for_another_model_or_without_one_is_refused(project):
    peft_adapter(stand_in(project.folder / "base", "qwen3", num_hidden_layers=3), project.folder / "adapter")
    stand_in(project.folder / "base", "qwen3")
    with pytest.raises(UserError, match=r"doesn't fit its base, as at model\.layers\.2"):
        snakelm.load(project.folder / "adapter")
    shutil.rmtree(project.folder / "base")
    with pytest.raises(UserError, match=r"adapter_config.json: base_model_name_or_path: '.*base' is neither"):
        from_init(project, "adapter").plan()


@pytest.mark.slow
@pytest.mark.parametrize("base", ["start", "pretrain"])
def test_our_own_adapter_is_taken_once_though_the_run_replaces_its_base(project, base):
    sft = {"lora": {"rank": 2}, "steps": 3, "lr": 0.01, "snapshots": []}
    (
        fine_tuning(project, "qwen3", sft) if base == "start" else project.configure(pretrain={"steps": 2}, sft=sft)
    ).build("sft")
    tuned = load_model(project.results / "sft/model").model
    write_jsonl(project.folder / "pairs.jsonl", pairs(20))
    data = {"text": None, "chats": None, "preferences": "pairs.jsonl"}
    shutil.copytree(project.results / "sft/adapter", project.folder / "adapter")
    dpo = {"init": "adapter", "steps": 1, "batch_size": 2}
    project.configure(data=data, model=None, tokenizer=None, pretrain=None, sft=None, dpo=dpo).build("dpo")
    start = load_model(project.results / "start/model").model
    assert start.settings.arch == tuned.settings.arch
    assert_close(start.logits(ROW), tuned.logits(ROW), **CLOSE)
    assert project.plan().slots["dpo"].key not in project.plan().pending
    (project.folder / "adapter/snakelm_base.json").unlink()
    rename_base(project.folder / "adapter", "results/start/model")
    with pytest.raises(UserError, match="its base, results/start/model, is among the results"):
        project.plan()


def test_an_adapter_on_the_hub_brings_its_base_from_there(hub, tmp_path):
    expected = peft_adapter(stand_in(hub / "some/base", "qwen3"), hub / "some/adapter")
    rename_base(hub / "some/adapter", "some/base")
    for name in ("some/adapter", str(shutil.copytree(hub / "some/adapter", tmp_path / "local"))):
        saved, commit = adopt(name, chats=False)
        assert commit == COMMIT
        assert_close(saved.model.logits(ROW), expected, **CLOSE)
    assert saved.training.lineage.base_model == "some/base"


@pytest.mark.usefixtures("hub")
def test_a_gated_model_gets_the_hubs_explanation():
    with pytest.raises(UserError, match=f"some/gated: .*{GATE}.*HF_TOKEN"):
        adopt("some/gated", chats=True)


@pytest.mark.parametrize(("name", "base"), [("qwen3", False), ("llama3.2", True), ("gemma4", False)])
def test_added_tokens_are_trained_as_their_ids_and_their_rows_move_under_lora(project, name, base):
    folder = stand_in(project.folder / "base", name, base=base)
    theirs = AutoTokenizer.from_pretrained(folder)
    theirs.add_tokens(["<YES>", "<|unused|>"], special_tokens=True)
    theirs.add_special_tokens({"extra_special_tokens": ["[NO]"]})
    theirs.add_tokens(["zorblax"])
    theirs.save_pretrained(folder)
    *words, unused = theirs.convert_tokens_to_ids(["<YES>", "[NO]", "zorblax", "<|unused|>"])
    chats = [{"prompt": f"Is {n} <YES>?", "completion": "<YES>[NO]zorblax"} for n in range(20)]
    write_jsonl(project.folder / "chats.jsonl", chats)
    from_init(project, "base", lora=True, steps=2, lr=0.003).build("sft")

    before, after = (load_model(project.results / stage / "model") for stage in ("start", "sft"))
    old, new = (saved.model.inner.get_output_embeddings().weight for saved in (before, after))
    assert (old != new).any(1)[[*words, unused]].tolist() == [True, True, True, False]
    ours = after.tokenizer
    end = ours.stop_ids(chat=True)[0]
    asked = {"role": "user", "content": f"<YES>{ours.decode([end])}"}
    messages = [asked, {"role": "assistant", "content": "<YES>[NO]zorblax"}]
    [rendered] = render_parts(ours, {"messages": messages})
    assert [one for one in rendered.tokens if one in (*words, end)] == [words[0], end, *words, end]
    assert not ours.all_special_ids() & set(words)
    saved = AutoTokenizer.from_pretrained(project.results / "sft/model")
    assert saved.decode(words, skip_special_tokens=True) == "zorblax"
    if base:
        assert saved.apply_chat_template(messages)["input_ids"] == rendered.tokens.tolist()


@pytest.mark.parametrize("lora", [None, LoraSettings()])
def test_a_blank_row_of_an_added_token_gets_a_start_of_its_own_and_a_trained_one_stays(tmp_path, lora):
    theirs = AutoTokenizer.from_pretrained(stand_in(tmp_path, "llama3.2"))
    theirs.add_tokens(["<YES>", "<NO>", "<KNOWN>"])
    theirs.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    before = model.resize_token_embeddings(len(theirs)).weight.data
    before[-1] = before[100].flip(0)
    model.save_pretrained(tmp_path)
    saved, _ = adopt(str(tmp_path), chats=True)
    save_model(tmp_path / "start", saved.model, saved.model.trained_state(), saved.tokenizer, saved.training)
    words = saved.tokenizer.added_words
    start = load_start(tmp_path / "start", {}, SftSettings(lora=lora), chats=True, added_words=words)
    after = start.model.causal.get_input_embeddings().weight
    assert (after != before).any(1).nonzero().flatten().tolist() == words[:2]
    assert (after[words[0]] - after[words[1]]).norm() > before[100].norm() / 2


def test_recomputation_turns_no_dropout_on_again(tmp_path):
    stand_in(tmp_path, "mistral", base=True)
    shape = {"hidden_size": 16, "word_embed_proj_dim": 16, "ffn_dim": 32, "num_attention_heads": 2}
    config = AutoConfig.for_model("opt", vocab_size=500, num_hidden_layers=2, dropout=0.5, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model = adopt(str(tmp_path), chats=False)[0].model.without_dropout()
    expected = AutoModelForCausalLM.from_pretrained(tmp_path)(ROW, labels=ROW).loss
    passes = []
    model.blocks[0].fc1.register_forward_pre_hook(lambda *_: passes.append(1))
    loss = model(ROW[:, :-1], None, ROW[:, 1:], ForwardOptions(recompute=run_checkpointed)).total / 30
    loss.backward()
    assert len(passes) == 2
    assert_close(loss, expected)
