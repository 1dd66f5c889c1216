"""Runs another model's Jinja chat template on our chats, as `transformers` does."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from itertools import count
from typing import Any

from jinja2 import TemplateError

from pipeline.errors import UserError
from pipeline.tokenization.chat import Chat, Message

FIXED_DATE = date(2025, 1, 1)
CLOCK = re.compile(r"\bstrftime_now\s*\(")
# Each template reads one of these.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
THINK = "<think>"
THINK_END = "</think>"


class RefusedChatError(UserError):
    """The template cannot write this chat."""


def with_fixed_date(template: str) -> str:
    """Fixes the date in a template that prints today's, so that prompts don't change from day to day."""
    if not CLOCK.search(template):
        return template
    codes = sorted(set(re.findall(r"(?<!\{)%-?[a-zA-Z]", template)))
    filters = "".join(f' | replace("{code}", "{FIXED_DATE.strftime(code)}")' for code in codes)
    macro = "{%- macro fixed_date(format) -%}{{- format" + filters + " -}}{%- endmacro %}\n"
    return macro + CLOCK.sub("fixed_date(", template)


def merge_named_templates(templates: str | Mapping[str, str]) -> str:
    """Joins named templates into one, which uses `tool_use` for a chat with tools, as `transformers` does."""
    if isinstance(templates, str):
        return templates
    usual = templates.get("default") or next(iter(templates.values()))
    if "tool_use" not in templates:
        return usual
    with_tools, without = (text.removesuffix("\n") for text in (templates["tool_use"], usual))
    return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{without}{{% endif %}}"


@dataclass(frozen=True)
class TemplateRenderer:
    template: str
    names: Mapping[str, str]
    """The template's variables, such as `bos_token`."""
    reasoning_in_content: bool = False
    """Whether reasoning is put into the content, because the template has no key for it."""
    parses_arguments: bool = True
    """Whether the template takes a tool call's arguments as an object, and not as JSON text."""

    def _calls(self, message: Message, numbers: Iterator[int]) -> Iterator[dict[str, Any]]:
        for call in message.get("tool_calls", []):
            function: dict[str, Any] = dict(call)
            if self.parses_arguments:
                with suppress(ValueError):
                    function["arguments"] = json.loads(call["arguments"])
            # Some templates insist on nine letters and digits.
            yield {"type": "function", "id": f"call{next(numbers):05d}", "function": function}

    def _messages(self, messages: list[Message]) -> Iterator[dict[str, Any]]:
        numbers = count(1)
        unanswered: list[dict[str, Any]] = []
        for message in messages:
            converted: dict[str, Any] = {"role": message["role"], "content": message["content"]}
            reasoning = message.get("reasoning")
            if reasoning and self.reasoning_in_content:
                converted["content"] = f"{THINK}\n{reasoning}\n{THINK_END}\n\n{message['content']}"
            elif reasoning:
                converted |= dict.fromkeys(REASONING_KEYS, reasoning)
            if calls := list(self._calls(message, numbers)):
                converted["tool_calls"] = calls
                unanswered = list(calls)
            elif message["role"] == "tool" and unanswered:
                call = unanswered.pop(0)
                converted |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
            yield converted

    def text(self, chat: Chat, turns: int, *, prompt: bool = False) -> str:
        """Renders the first `turns` messages. With `prompt`, the generation prompt is added."""
        from transformers.utils.chat_template_utils import render_jinja_template

        messages = list(self._messages(chat["messages"][:turns]))
        options: dict[str, Any] = {"tools": chat.get("tools") or None, "add_generation_prompt": prompt, **self.names}
        try:
            return str(render_jinja_template([messages], chat_template=self.template, **options)[0][0])
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            roles = ", ".join(message["role"] for message in messages)
            reason = " ".join(str(error).split())[:200]
            raise RefusedChatError(
                f"the model's chat template refuses a chat with the roles {roles}: {reason}"
            ) from None
