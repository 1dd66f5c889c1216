import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline.models import loss
from pipeline.models.folders import TrainingInfo, save_model
from pipeline.models.loss import head_loss
from pipeline.tokenization.chat import render_prompt
from tests.models.families import tiny, tokens

UNUSUAL = {"heads": 4, "kv_heads": 2, "tie_embeddings": True, "rope_base": 300}


@pytest.mark.parametrize(
    ("arch", "keys"),
    [
        *((arch, keys) for arch in ("qwen3", "llama") for keys in ({}, UNUSUAL | {"head_dim": 24})),
        ("lfm2", {}),
        ("lfm2", UNUSUAL | {"layers": 3, "attention_layers": [1], "conv_size": 5, "intermediate_size": 70}),
    ],
)
def test_transformers_gives_the_same_ids_logits_and_gradients(tmp_path, arch, keys):
    model, tokenizer = tiny(arch, **keys)
    save_model(tmp_path / "model", model, model.state_dict(), tokenizer, TrainingInfo("pretrain", 1, 1, 1.0, 32, None))
    theirs, found = AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert type(theirs).__name__.lower() == f"{arch}forcausallm"
    assert not any(found.values())
    their_tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    messages = [{"role": "user", "content": " Once  upon a time, 12 cafe\u0301s 🙂\n"}]
    assert their_tokenizer.encode(messages[0]["content"]) == tokenizer.encode(messages[0]["content"]).tolist()
    expected = their_tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert render_prompt(tokenizer, {"messages": messages}).tolist() == expected
    rows = torch.cat([tokens(tokenizer, 101, story) for story in range(5)])
    for part in (rows, rows[:1, :9]):  # Norm weights are folded into the matrices only for many tokens.
        assert_close(model.logits(part), theirs(part).logits, atol=2e-5, rtol=1e-4)
    theirs(rows, labels=rows).loss.backward()
    (model(rows[:, :-1], None, rows[:, 1:]).total / 500).backward()
    ours = model.export_weights({name: weight.grad for name, weight in model.named_parameters()})
    assert_close(ours, {name: weight.grad for name, weight in theirs.named_parameters()}, atol=1e-6, rtol=1e-3)


def head_inputs(scale=1.0):
    torch.manual_seed(0)
    hidden = (scale * torch.randn(3, 200, 8)).requires_grad_()
    weight = torch.randn(500, 8, requires_grad=True)
    return hidden, weight, torch.randint(20, (3, 200)).masked_fill(torch.rand(3, 200) < 0.1, -100)


@pytest.mark.parametrize("scale", [1.0, 100.0])
def test_the_chunked_loss_equals_cross_entropy_even_for_tiny_probabilities(monkeypatch, scale):
    monkeypatch.setattr(loss, "CPU_CHUNK", 1)
    hidden, weight, targets = head_inputs(scale)
    expected = F.cross_entropy((hidden @ weight.T).transpose(1, 2), targets, reduction="none")
    ours = head_loss(hidden, weight, targets)
    assert_close(ours.nll_BT, expected, atol=1e-4 * scale, rtol=1e-5)
    gradients = [torch.autograd.grad(total / 7, (hidden, weight)) for total in (ours.total, expected.sum())]
    assert_close(*gradients, atol=1e-4 * scale, rtol=1e-3)


def test_the_sampled_loss_estimates_the_exact_one_and_its_gradient():
    hidden, weight, targets = head_inputs(0.3)
    exact = head_loss(hidden, weight, targets).total
    draws = torch.stack([head_loss(hidden, weight, targets, torch.full((500,), 0.3)).total for _ in range(200)])
    assert draws.std() > 0
    assert_close(draws.mean(), exact, rtol=0.005, atol=0)
    ours, expected = (torch.autograd.grad(total, weight)[0] for total in (draws.mean(), exact))
    assert (ours - expected).norm() < 0.05 * expected.norm()


def test_the_sampled_gradient_vanishes_on_average_where_the_model_is_right():
    torch.manual_seed(0)
    chances = torch.tensor([0.5, 0.3, 0.1, 0.1])
    weight = chances.log()[:, None].requires_grad_()
    rates = torch.tensor([1.0, 0.3, 0.05, 0.05])
    losses = (head_loss(torch.ones(1, 2, 1), weight, chances.multinomial(2, True)[None], rates) for _ in range(1000))
    (gradient,) = torch.autograd.grad(sum(one.total for one in losses) / 2000, weight)
    assert gradient.abs().max() < 0.02  # It is 0.08 without the correction of each position's own target.


@pytest.mark.parametrize(
    ("arch", "keys"), [("qwen3", {"heads": 4, "kv_heads": 2}), ("llama", {"tie_embeddings": True})]
)
def test_single_steps_give_the_logits_of_the_full_pass_also_after_the_weights_change(arch, keys):
    model, tokenizer = tiny(arch, **keys)
    row = tokens(tokenizer, 20)
    seen = []
    for _ in range(2):
        with torch.inference_mode():
            cache, unread, _ = model.prefill(row[:, :3])
            for part in (unread, *row[:, 3:].split(1, dim=1)):
                seen.append(model.state_logits(model.states(part, cache)[:, -1])[0])
        assert_close(torch.stack(seen[-18:]), model.logits(row)[0, 2:], atol=2e-5, rtol=1e-4)
        model.load_state_dict({name: 1.1 * weight for name, weight in model.state_dict().items()})
