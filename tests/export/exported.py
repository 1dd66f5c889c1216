"""Stand-in models that were imported and exported, and their originals in `transformers` as the reference."""

import pytest
import torch
import transformers

from pipeline.export.serving import write_served
from pipeline.models.folders import save_model
from pipeline.models.hub.adopting import adopt

QUESTION = [{"role": "user", "content": "Where did Mia go?"}]
TURNS = [
    *QUESTION,
    {"role": "assistant", "content": "To the park. \n"},
    {"role": "user", "content": 'And "{{ .Tom }}", in 1999?\n'},
]
PADDED = [{"role": "user", "content": " \n Where?\t\n"}]
SYSTEM = [{"role": "system", "content": "Be brief.\nBe kind."}]


def load(folder, **options):
    """Loads the folder's own model class, with its vision or audio towers."""
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, name).from_pretrained(folder, **options)


class Exported:
    def __init__(self, original, kind="f16"):
        self.original = original
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(original)
        self._model = load(original, dtype=torch.float32)
        saved, _ = adopt(str(original), chats=False)
        self.folder = original.with_name("model")
        save_model(self.folder, saved.model, saved.model.trained_state(), saved.tokenizer, saved.training)
        self.gguf = original.with_name("model.gguf")
        self.modelfile = original.with_name("Modelfile")
        write_served(self.folder, self.gguf, self.modelfile, kind)

    def prompt(self, messages, tools=None):
        """The token ids that `transformers` gives a prompt, with the date that training writes into templates."""
        template = self.tokenizer.chat_template.replace('strftime_now("%d %b %Y")', '"01 Jan 2025"')
        template = template.replace('strftime_now("%d %B %Y")', '"01 January 2025"')
        options = {"chat_template": template, "add_generation_prompt": True, "return_dict": False}
        return self.tokenizer.apply_chat_template(messages, tools=tools, **options)

    @property
    def chats(self):
        if "System role not supported" in self.tokenizer.chat_template:
            return [QUESTION, TURNS]
        return [QUESTION, TURNS, SYSTEM + QUESTION, SYSTEM + TURNS]

    @torch.no_grad()
    def log_probabilities(self, ids):
        """The log-probabilities of the next token, according to `transformers`."""
        return self._model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)


def make_sensitive(folder):
    """Changes a random model so that an export's mistakes show in its logits.

    Norm weights start equal and biases at zero, which would hide a mix-up, so they get noise. Tokens that are no
    letters become unlikely, because Ollama doesn't return a broken character.
    """
    model = load(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)
    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):  # Else a delta net forgets all within a token or two.
            weight.fill_(-2)
        if weight.ndim == 1:
            weight.add_(0.3 * torch.randn_like(weight))
    for index, row in enumerate(model.get_output_embeddings().weight.data):
        if not tokenizer.decode(index).strip().isalpha():
            row.mul_(0.2)
    model.save_pretrained(folder)
    return folder


def check_greedy_tokens(exported, ask, prompt, steps=10, tolerance=0.03):
    """Compares llama-server's likeliest tokens with those of `transformers`, step by step.

    llama-server fails on the broken characters that a random model writes. So it is forced to write a letter, and only
    its log-probabilities are read.
    """
    letter = exported.tokenizer.convert_tokens_to_ids("a")
    ids = list(prompt)
    for _ in range(steps):
        reply = ask("completion", prompt=ids, n_predict=1, n_probs=5, logit_bias=[[letter, 100]])
        likeliest = reply["completion_probabilities"][0]["top_logprobs"]
        expected = exported.log_probabilities(ids)
        for one in likeliest:
            assert one["logprob"] == pytest.approx(expected[one["id"]].item(), abs=tolerance)
        best = likeliest[0]["id"]
        assert expected[best] > expected.max() - tolerance / 3  # The same token, but for a near tie.
        ids.append(best)
