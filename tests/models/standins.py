"""Tiny random models of the popular families, each with its kind of tokenizer and the template that TRL ships."""

import json
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import tokenizers
import torch
import transformers
from tokenizers import AddedToken, decoders, pre_tokenizers

from pipeline.tokenization.ranks import PATTERNS
from tests.models.foreign import GROUPED
from tests.projects import stories

TRL = find_spec("trl")
TEMPLATES = Path(TRL.origin).with_name("chat_templates") if TRL else None
CORPUS = (
    *stories(50),
    *["system\nuser\nassistant\n\nmodel", 'He said:\n\n  {"name": "tool", "in": 1999}. Né où? Là!'] * 9,
)
LLAMA3 = PATTERNS["qwen2"].replace(r"|\p{N}|", r"|\p{N}{1,3}|")
QWEN3_5 = PATTERNS["qwen2"].replace(r"]?\p{L}+", r"]?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_ENDING}|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_ENDING}|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = O200K.replace(_ENDING, "").replace(r"\p{N}{1,3}", r"\p{N}")
# TRL doesn't ship SmolLM3's. This has its traits: a date, thinking that the system prompt turns off, and no tool calls.
SMOLLM3 = """
{%- set system = messages[0].content if messages[0].role == "system" else "" -%}
{%- set thinks = "/no_think" not in system -%}
{{- "<|im_start|>system\\nToday Date: " ~ strftime_now("%d %B %Y") ~ "\\n\\n" ~ system -}}
{%- for tool in tools or [] -%}{{- "\\n" ~ tool | string -}}{%- endfor -%}
{{- "<|im_end|>\\n" -}}
{%- for message in messages if message.role != "system" -%}
    {%- if message.role == "assistant" -%}
        {% generation %}
        {{- "<|im_start|>assistant\\n" ~ ("" if thinks else "<think>\\n\\n</think>\\n") -}}
        {{- message.content.lstrip("\\n") ~ "<|im_end|>\\n" -}}
        {% endgeneration %}
    {%- else -%}
        {{- "<|im_start|>user\\n" ~ message.content ~ "<|im_end|>\\n" -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- "<|im_start|>assistant\\n" ~ ("" if thinks else "<think>\\n\\n</think>\\n") -}}
{%- endif -%}
"""


def _byte_splitter(pattern):
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _learnt(splitter, size, alphabet=()):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = splitter
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, initial_alphabet=list(alphabet), show_progress=False)
    inner.train_from_iterator(CORPUS, trainer)
    model = json.loads(inner.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


@cache
def _byte_pairs(pattern):
    return _learnt(_byte_splitter(pattern), 480, pre_tokenizers.ByteLevel.alphabet())


@cache
def _pieces(*specials):
    """As SentencePiece lays them out: the special tokens, the bytes, the merged pieces, and the characters."""
    splitter = pre_tokenizers.Sequence([pre_tokenizers.Split("\n", "isolated"), pre_tokenizers.Metaspace()])
    vocab, merges = _learnt(splitter, 230)
    merges = [merge for merge in merges if "\n" not in "".join(merge)]
    characters = [piece for piece in vocab if len(piece) == 1 and piece != "\n"]
    pieces = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *map("".join, merges), *characters]
    ids = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    # transformers' converter lists every way to join two pieces into a third.
    cuts = [(piece[:cut], piece[cut:]) for piece in ids for cut in range(1, len(piece))]
    return ids, [(left, right) for left, right in cuts if left in ids and right in ids]


def _adding(tokenizer, special="", plain="", **flags):
    tokenizer.add_tokens([AddedToken(name, special=True, normalized=False, **flags) for name in special.split()], True)
    tokenizer.add_tokens([AddedToken(name, special=False, normalized=False) for name in plain.split()])
    return tokenizer


def _ranked(pattern, special, plain="", *, adds_bos=False, **names):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(*_byte_pairs(pattern), ignore_merges=True))
    inner.pre_tokenizer = _byte_splitter(pattern)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(special.split())
    if adds_bos:
        bos = names["bos_token"]
        inner.post_processor = tokenizers.processors.TemplateProcessing(
            f"{bos} $A", special_tokens=[(bos, inner.token_to_id(bos))]
        )
    return _adding(transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **names), plain=plain)


def _llama():
    special = "<|begin_of_text|> <|end_of_text|> <|start_header_id|> <|end_header_id|> <|eom_id|> <|eot_id|>"
    return _ranked(LLAMA3, special, adds_bos=True, bos_token="<|begin_of_text|>", eos_token="<|eot_id|>")


def _qwen(plain):
    vocab, merges = _byte_pairs(PATTERNS["qwen2"])
    tokenizer = transformers.Qwen2Tokenizer(dict(vocab), merges, unk_token=None)
    _adding(tokenizer, "<|im_start|> <|im_end|>", f"<tool_call> </tool_call> {plain}").eos_token = "<|im_end|>"
    return tokenizer


def _tekken():
    return _ranked(TEKKEN, "<unk> <s> </s> [INST] [/INST]", adds_bos=True, bos_token="<s>", eos_token="</s>")


def _phi4():
    tokenizer = _ranked(O200K, "<|endoftext|>", bos_token="<|endoftext|>", eos_token="<|endoftext|>")
    return _adding(tokenizer, "<|assistant|> <|end|> <|user|> <|system|>", rstrip=True)


def _gemma():
    vocab, merges = _pieces("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>")
    return _adding(
        transformers.GemmaTokenizer(dict(vocab), merges, add_bos_token=True), "<start_of_turn> <end_of_turn>"
    )


def _mistral():
    vocab, merges = _pieces("<unk>", "<s>", "</s>")
    return transformers.LlamaTokenizer(dict(vocab), merges, add_bos_token=True)


def _phi():
    vocab, merges = _pieces("<unk>", "<s>", "</s>")
    tokenizer = _adding(transformers.LlamaTokenizer(dict(vocab), merges, add_bos_token=False), "<|endoftext|>")
    _adding(tokenizer, "<|assistant|> <|system|> <|end|> <|user|>", rstrip=True).eos_token = "<|endoftext|>"
    return tokenizer


def _smollm():
    special = "<|begin_of_text|> <|end_of_text|> <|im_start|> <|im_end|>"
    return _ranked(LLAMA3, special, "<think> </think> <tool_call> </tool_call>", eos_token="<|im_end|>")


def _harmony():
    special = (
        "<|startoftext|> <|endoftext|> <|return|> <|constrain|> <|channel|> <|start|> <|end|> <|message|> <|call|>"
    )
    return _ranked(O200K, special, bos_token="<|startoftext|>", eos_token="<|return|>", pad_token="<|endoftext|>")


def _qwen3_5():
    vocab, merges = _byte_pairs(QWEN3_5)
    tokenizer = transformers.Qwen3_5Tokenizer(dict(vocab), merges, unk_token=None)
    special = "<|im_start|> <|im_end|> <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>"
    plain = "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"
    _adding(tokenizer, special, plain).eos_token = "<|im_end|>"
    return tokenizer


def _gemma4():
    names = {"boi": "<|image>", "image": "<|image|>", "eoi": "<image|>"}
    names |= {"boa": "<|audio>", "audio": "<|audio|>", "eoa": "<audio|>"}
    pairs = [f"<|{name}> <{name}|>" for name in ("turn", "channel", "tool", "tool_call", "tool_response")]
    special = " ".join([*pairs, '<|"|> <|think|> <|video|>', *names.values()])
    vocab, merges = _pieces("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *special.split())
    named = {f"{name}_token": token for name, token in names.items()}
    tokenizer = transformers.GemmaTokenizer(dict(vocab), merges, add_bos_token=True, extra_special_tokens=named)
    return _adding(tokenizer, special)


def _lfm2():
    pairs = [f"<|{name}_start|> <|{name}_end|>" for name in ("im", "tool_list", "tool_call", "tool_response", "image")]
    special = " ".join(["<|pad|> <|startoftext|> <|endoftext|> <image> <|img_thumbnail|>", *pairs])
    names = {"bos_token": "<|startoftext|>", "eos_token": "<|im_end|>", "pad_token": "<|pad|>"}
    return _ranked(LLAMA3, special, "<think> </think>", adds_bos=True, **names)


def _ministral():
    names = ("INST", "SYSTEM_PROMPT", "MODEL_SETTINGS", "AVAILABLE_TOOLS", "TOOL_RESULTS", "THINK")
    pairs = [f"[{name}] [/{name}]" for name in names]
    special = " ".join(["<unk> <s> </s> <pad> [TOOL_CALLS] [ARGS] [IMG] [IMG_BREAK] [IMG_END]", *pairs])
    return _ranked(TEKKEN, special, adds_bos=True, bos_token="<s>", eos_token="</s>", pad_token="<pad>")


@dataclass(frozen=True)
class Towers:
    """What a model that also reads images or sound has around its text model."""

    model_type: str
    config: dict
    tokens: dict
    """The keys of its config that hold an id, and their tokens."""
    processor: dict


@dataclass(frozen=True)
class StandIn:
    model_type: str
    tokenizer: Callable
    template: str | None
    """Its name in TRL."""
    stops: str
    """Of its `generation_config.json`. The first ends a document, and is all that its base model has."""
    shape: dict = field(default_factory=dict)
    spare_ids: int = 0
    towers: Towers | None = None
    sampling: dict = field(default_factory=dict)


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
TIED = {"tie_word_embeddings": True}
STAND_INS = {
    "llama3.2": StandIn(
        "llama", _llama, "llama3_2", "<|end_of_text|> <|eom_id|> <|eot_id|>", TIED | {"rope_parameters": LLAMA3_ROPE}
    ),
    "qwen2.5": StandIn("qwen2", lambda: _qwen(""), "qwen2_5", "<|endoftext|> <|im_end|>", TIED, 27),
    "qwen3": StandIn(
        "qwen3",
        lambda: _qwen("<tool_response> </tool_response> <think> </think>"),
        "qwen3",
        "<|endoftext|> <|im_end|>",
        spare_ids=23,
    ),
    "gemma3": StandIn(
        "gemma3_text",
        _gemma,
        "gemma3",
        "<eos> <end_of_turn>",
        {"sliding_window": 8, "query_pre_attn_scalar": 16, "num_hidden_layers": 6},
    ),
    "mistral": StandIn("mistral", _mistral, "mistral", "</s>", {"sliding_window": None}),
    "phi3": StandIn("phi3", _phi, "phi3_5", "<|endoftext|> <|end|>", {"original_max_position_embeddings": 2048}, 9),
    "smollm3": StandIn("smollm3", _smollm, None, "<|end_of_text|> <|im_end|>", {"num_hidden_layers": 4}),
    "gpt-oss": StandIn(
        "gpt_oss",
        _harmony,
        "gptoss",
        "<|endoftext|> <|return|> <|call|>",
        {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 8, "max_position_embeddings": 131072},
    ),
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.2, 1.5, 2.0, 2.5, 3.0],
    "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
}
GEMMA_STOPS = "<eos> <end_of_turn>"
# Other members of those families, whose networks or tokenizers differ.
RELATIVES = {
    "gemma": StandIn("gemma", _gemma, "gemma", GEMMA_STOPS),
    "gemma2": StandIn(
        "gemma2",
        _gemma,
        "gemma",
        GEMMA_STOPS,
        {
            "sliding_window": 8,
            "attn_logit_softcapping": 1.0,
            "final_logit_softcapping": 4.0,
            "query_pre_attn_scalar": 4,
        },
    ),
    "mistral-nemo": StandIn("mistral", _tekken, "mistral_v2", "</s>", {"sliding_window": None, "head_dim": 24}),
    "phi4-mini": StandIn(
        "phi3",
        _phi4,
        "phi4_mini",
        "<|endoftext|> <|end|>",
        TIED | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 512},
    ),
}
TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
LFM2 = TIED | {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "block_auto_adjust_ff_dim": False,
}
# Models with convolutions, recurrent layers or towers. Only the tests that are about them take these.
RECENT = {
    "qwen3.5": StandIn(
        "qwen3_5_text",
        _qwen3_5,
        "qwen3_5_think",
        "<|endoftext|> <|im_end|>",
        TIED
        | {
            "num_hidden_layers": 4,
            "head_dim": 32,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True},
        },
        19,
        Towers(
            "qwen3_5",
            {
                "vision_config": {
                    "hidden_size": 16,
                    "intermediate_size": 32,
                    "depth": 1,
                    "num_heads": 2,
                    "out_hidden_size": 32,
                }
            },
            {
                "image_token_id": "<|image_pad|>",
                "video_token_id": "<|video_pad|>",
                "vision_start_token_id": "<|vision_start|>",
                "vision_end_token_id": "<|vision_end|>",
            },
            {
                "processor_class": "Qwen3VLProcessor",
                "image_processor": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16},
                "video_processor": {"video_processor_type": "Qwen3VLVideoProcessor"},
            },
        ),
        {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95},
    ),
    "gemma4": StandIn(
        "gemma4_text",
        _gemma4,
        "gemma4_v5",
        "<eos> <turn|> <|tool_response>",
        TIED
        | {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "sliding_window": 8,
            "global_head_dim": 32,
            "hidden_size_per_layer_input": 8,
            "final_logit_softcapping": 30.0,
        },
        towers=Towers(
            "gemma4",
            {
                "vision_config": TOWER
                | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64, "use_clipped_linears": True},
                "audio_config": TOWER | {"subsampling_conv_channels": [128, 4], "output_proj_dims": 16},
            },
            {"image_token_id": "<|image|>", "video_token_id": "<|video|>", "audio_token_id": "<|audio|>"},
            {
                "processor_class": "Gemma4Processor",
                "image_processor": {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70},
                "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
                "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
            },
        ),
        sampling={"do_sample": True, "top_k": 64, "top_p": 0.95},
    ),
    "lfm2": StandIn("lfm2", _lfm2, "lfm2_v2", "<|endoftext|> <|im_end|>", LFM2),
    "lfm2-vl": StandIn(
        "lfm2",
        _lfm2,
        "lfm2_2_5_vl",
        "<|endoftext|> <|im_end|>",
        LFM2,
        towers=Towers(
            "lfm2_vl",
            {"vision_config": TOWER | {"vision_use_head": False}, "projector_hidden_size": 16},
            {"image_token_id": "<image>"},
            {"processor_class": "Lfm2VlProcessor", "image_processor": {"image_processor_type": "Lfm2VlImageProcessor"}},
        ),
    ),
    # TRL doesn't ship Ministral's template. Mistral Large's has the same markers.
    "ministral3": StandIn(
        "ministral3",
        _ministral,
        "mistral_large_4",
        "</s>",
        TIED
        | {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 16.0,
                "original_max_position_embeddings": 128,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            }
        },
        towers=Towers(
            "mistral3",
            {"vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8, "patch_size": 14, "image_size": 56}},
            {"image_token_index": "[IMG]"},
            {
                "processor_class": "PixtralProcessor",
                "patch_size": 14,
                "spatial_merge_size": 2,
                "image_processor": {
                    "image_processor_type": "PixtralImageProcessor",
                    "patch_size": 14,
                    "size": {"longest_edge": 56},
                },
            },
        ),
        sampling={"do_sample": True, "temperature": 0.15},
    ),
}


def trl_template(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def _with_towers(towers, text_config, tokenizer):
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in towers.tokens.items()}
    config = transformers.AutoConfig.for_model(
        towers.model_type,
        text_config=text_config,
        tie_word_embeddings=text_config.tie_word_embeddings,
        **ids,
        **deepcopy(towers.config),
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def stand_in(folder, name, *, base=False, dtype=torch.float32, **shape):
    """A `base` model has no template."""
    family = (STAND_INS | RELATIVES | RECENT)[name]
    tokenizer = family.tokenizer()
    stops = tokenizer.convert_tokens_to_ids(family.stops.split())
    if base:
        stops = stops[:1]
        tokenizer.eos_token = family.stops.split()[0]
    else:
        tokenizer.chat_template = trl_template(family.template) if family.template else SMOLLM3
    tokenizer.save_pretrained(folder)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": stops, "pad_token_id": None}
    shape = GROUPED | {"max_position_embeddings": 2048} | family.shape | shape
    size = len(tokenizer) + family.spare_ids
    if "hidden_size_per_layer_input" in shape:
        shape["vocab_size_per_layer_input"] = size
        ids["pad_token_id"] = tokenizer.pad_token_id
    config = transformers.AutoConfig.for_model(family.model_type, vocab_size=size, **ids, **shape)
    torch.manual_seed(0)
    if family.towers:
        model = _with_towers(family.towers, config, tokenizer)
        (folder / "processor_config.json").write_text(json.dumps(family.towers.processor))
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.update(**family.sampling)
    model.to(dtype).save_pretrained(folder)
    return folder
