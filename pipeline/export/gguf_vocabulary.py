"""A model folder's tokenizer and chat template as GGUF fields. llama.cpp takes a pre-tokenizer only by name."""

from pathlib import Path
from typing import Any

import gguf

from pipeline.errors import UserError
from pipeline.store.atomic import read_json
from pipeline.tokenization.base import load_tokenizer
from pipeline.tokenization.ranks import PATTERNS

# tiktoken's own spelling of GPT-2's pattern, as `RankTokenizer` saves it.
TIKTOKEN_GPT2 = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++\z|\s+(?!\S)|\s"
PRE_TOKENIZERS = {
    (PATTERNS["qwen35"],): "qwen35",
    (PATTERNS["qwen2"],): "qwen2",
    (PATTERNS["qwen2"].replace(r"|\p{N}|", r"|\p{N}{1,3}|"),): "llama-bpe",
    (PATTERNS["gpt2"],): "gpt-2",
    (TIKTOKEN_GPT2,): "gpt-2",
    ("Digits", PATTERNS["gpt2"]): "smollm",
}


def _pre_tokenizer(description: dict[str, Any]) -> str:
    whole = description["pre_tokenizer"] or {"type": None}
    parts, steps = whole.get("pretokenizers", [whole]), []
    for part in parts:
        if part["type"] == "Split":
            steps.append(part["pattern"].get("Regex"))
        elif part["type"] != "ByteLevel" or part["add_prefix_space"]:
            steps.append(part["type"])
        elif part.get("use_regex", True):
            steps.append(PATTERNS["gpt2"])
    byte_level = description["model"]["type"] == "BPE" and any(part["type"] == "ByteLevel" for part in parts)
    if not byte_level or tuple(steps) not in PRE_TOKENIZERS:
        raise UserError(
            "export: llama.cpp would split text differently from this tokenizer. A byte-level BPE with the pattern "
            "of GPT-2, Qwen, Llama 3 or SmolLM works, and so does the default tokenizer."
        )
    return PRE_TOKENIZERS[tuple(steps)]


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    description, tokenizer = read_json(folder / "tokenizer.json"), load_tokenizer(folder)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(description))
    kinds = gguf.TokenType
    tokens = {index: (f"[PAD{index}]", kinds.UNUSED) for index in range(size)}
    tokens |= {index: (token, kinds.NORMAL) for token, index in description["model"]["vocab"].items()}
    for token in description["added_tokens"]:
        tokens[token["id"]] = token["content"], kinds.CONTROL if token["special"] else kinds.USER_DEFINED
    writer.add_token_list([token for token, _ in tokens.values()])
    writer.add_token_types([kind for _, kind in tokens.values()])
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in description["model"]["merges"]]
    # llama.cpp needs a list, and the `bytes` tokenizer has none. No text has these two side by side.
    writer.add_token_merges(merges or ["<|endoftext|> <|endoftext|>"])
    lead, stops = tokenizer.lead().tolist(), read_json(folder / "generation_config.json")["eos_token_id"]
    writer.add_bos_token_id(lead[0] if lead else tokenizer.end_of_text)
    writer.add_add_bos_token(bool(lead))
    writer.add_eos_token_id(stops[0])
    writer.add_pad_token_id(tokenizer.end_of_text)
    writer.add_chat_template((folder / "chat_template.jinja").read_text(encoding="utf-8"))
