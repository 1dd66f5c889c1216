"""Tiny models of other architectures, saved as `transformers` saves them."""

import tokenizers
import torch
import transformers

from tests.projects import stories

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
GROUPED = SMALL | {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 512}
SHAPES = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 512, "initializer_range": 0.2},
    "gemma2": GROUPED | {"final_logit_softcapping": 2.0, "sliding_window": 8},
    "bloom": SMALL,
    # The layers of the first drop unknown arguments, and the second has its window only in the mask.
    "nemotron": GROUPED,
    "phimoe": GROUPED | {"sliding_window": 8, "num_local_experts": 2},
    "mistral": GROUPED | {"sliding_window": 8},
}
HEADERS = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}<eot>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
# As Qwen3's does, this one gives only the last answer a block for reasoning.
REWRITING = HEADERS.replace(
    "{{ m.content", "{% if loop.last and m.role == 'assistant' %}(think){% endif %}{{ m.content"
)


def foreign_folder(folder, kind="llama", template=None):
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator(stories(50), 380, special_tokens=["<s>", "</s>", "<eot>"], show_progress=False)
    inner = tokenizers.Tokenizer.from_str(inner.to_str())
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=1, **SHAPES[kind]
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder
