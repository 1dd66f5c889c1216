"""Saves a tokenizer as the files that `transformers` loads, with the chat template."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pipeline.store.atomic import write_json
from pipeline.store.manifests import FORMAT_VERSION
from pipeline.tokenization.base import END_OF_TEXT, TURN_END, ChatStyle

# `transformers` renders a chat to one string and then finds the markers in it, those in a user's text too.
# So the template puts this noncharacter into a marker that is only text, and the saved normaliser, which
# runs after the markers were found, takes it out again.
ESCAPE = "\ufdd0"
UNESCAPE = {"type": "Replace", "pattern": {"Regex": rf"(?<=[<\[]){ESCAPE}"}, "content": ""}
CHATML = Path(__file__).with_name("chatml.jinja").read_text(encoding="utf-8")


def with_unescaping(description: dict[str, Any]) -> dict[str, Any]:
    """Adds the `UNESCAPE` normaliser to another tool's `tokenizer.json`, and turns off truncation and padding."""
    normalizer = description.get("normalizer")
    added = description.get("added_tokens", [])
    return description | {
        "truncation": None,
        "padding": None,
        "normalizer": {"type": "Sequence", "normalizers": [UNESCAPE, normalizer]} if normalizer else UNESCAPE,
        "added_tokens": [token | {"normalized": token["normalized"] and not token["special"]} for token in added],
    }


def escapable_tokens(description: dict[str, Any]) -> list[str]:
    added = description["added_tokens"]
    return [token["content"] for token in added if token["special"] and token["content"][0] in "<["]


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches any of these strings, preferring the longest."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or r"(?!)")


class Escaper:
    """Escapes the special tokens in a user's text, as our chat template does."""

    def __init__(self, description: dict[str, Any]) -> None:
        self._markers = any_of(escapable_tokens(description))

    def __call__(self, text: str) -> str:
        return self._markers.sub(lambda found: found[0][0] + ESCAPE + found[0][1:], text)


def save_for_transformers(
    folder: Path,
    description: dict[str, Any],
    snakelm_metadata: dict[str, Any],
    chat: ChatStyle | None,
    names: dict[str, str | None] | None = None,
    template: str | None = None,
    prefix: str = "",
    markers: list[str] | None = None,
) -> None:
    """Writes `tokenizer.json`, whose content is `description`, with its config and its chat template.

    `names`, such as `eos_token`, and `template` replace our defaults. Our own template starts with `prefix`, and
    escapes the `markers` in a user's text: by default all special tokens.
    """
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(description, ensure_ascii=False), encoding="utf-8")
    include_reasoning = json.dumps(bool(chat and chat.include_reasoning))
    markers = escapable_tokens(description) if markers is None else markers
    header = (
        f"{{%- set markers = {json.dumps(markers, ensure_ascii=False)} -%}}\n"
        f'{{%- set noncharacter = "{ESCAPE}" -%}}\n'  # llama.cpp's Jinja knows no escape for it.
        f"{{%- set include_reasoning = include_reasoning | default({include_reasoning}) -%}}\n"
    )
    if prefix:
        header += f"{{{{- {json.dumps(prefix, ensure_ascii=False)} -}}}}\n"
    template = template or header + CHATML
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": END_OF_TEXT,  # It is never added. Other tools use it as the context of a document's start.
        "eos_token": TURN_END if chat else END_OF_TEXT,
        "pad_token": END_OF_TEXT,
        **(names or {}),
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "snakelm": {"format_version": FORMAT_VERSION, **snakelm_metadata},
    }
    write_json(folder / "tokenizer_config.json", config)
