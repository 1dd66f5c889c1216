"""Renders chats with another model's Jinja template, and finds the assistant's tokens in the result.

A template doesn't say what is trained. So a turn is what it adds to the prompt before it. Some templates rewrite
earlier turns, and there a turn is found by marking its content.
"""

import json
import re
from contextlib import suppress
from datetime import date
from typing import Any

import numpy as np
import tokenizers
from jinja2 import TemplateError

from pipeline.errors import UserError
from pipeline.tokenization.base import Ids
from pipeline.tokenization.chat import Chat, Message, Rendered, is_trained
from pipeline.tokenization.stock import ESCAPE, escapable, with_unescaping

OPEN, CLOSE = "\ufdd1", "\ufdd2"
# Some templates print today's date, which would change the tokens from day to day.
FIXED_DATE = date(2025, 1, 1)


class ForeignTemplate:
    def __init__(self, template: str, tokenizer_json: str, names: dict[str, str]) -> None:
        description = with_unescaping(json.loads(tokenizer_json))
        self._template, self._names = template, names
        self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
        spellings = sorted(escapable(description), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, spellings)) or r"(?!)")

    def _plain(self, value: Any) -> Any:
        """A special token's spelling in a user's text stays text."""
        if isinstance(value, dict):
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._plain(item) for item in value]
        if isinstance(value, str):
            return self._special.sub(lambda found: found[0][0] + ESCAPE + found[0][1:], value)
        return value

    def _message(self, message: Message, *, include_reasoning: bool) -> dict[str, Any]:
        theirs: dict[str, Any] = {"role": message["role"], "content": message["content"]}
        if include_reasoning and message.get("reasoning"):
            theirs["reasoning_content"] = message["reasoning"]
        for call in message.get("tool_calls", []):
            function: dict[str, Any] = dict(call)
            with suppress(ValueError):
                function["arguments"] = json.loads(call["arguments"])
            theirs.setdefault("tool_calls", []).append({"type": "function", "function": function})
        return dict(self._plain(theirs))

    def _text(self, messages: list[dict[str, Any]], chat: Chat, *, prompt: bool = False) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        variables = self._names | {"strftime_now": FIXED_DATE.strftime}
        options = {"tools": self._plain(chat.get("tools")), "add_generation_prompt": prompt, **variables}
        try:
            return str(render_jinja_template([messages], chat_template=self._template, **options)[0][0])
        except (TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise UserError(f"the model's chat template refuses a chat with the roles {roles}: {error}") from None

    def _span(self, messages: list[dict[str, Any]], turn: int, chat: Chat, whole: str) -> tuple[int, int]:
        """The characters of an assistant's turn, up to and with its end token."""
        before = self._text(messages[:turn], chat, prompt=True) if turn else None
        through = self._text(messages[: turn + 1], chat)
        if before and through.startswith(before) and whole.startswith(through):
            return len(before), len(through.rstrip())
        content = messages[turn]["content"]
        inside = content.replace(content.strip(), OPEN + content.strip() + CLOSE, 1)
        marked = self._text([*messages[:turn], messages[turn] | {"content": inside}, *messages[turn + 1 :]], chat)
        end = self._special.search(whole, max(0, marked.find(CLOSE) - 1))
        if marked.replace(OPEN, "").replace(CLOSE, "") != whole or OPEN not in marked or not end:
            raise UserError(f"cannot tell where message {turn + 1} of a chat lies in the model's chat template")
        return marked.index(OPEN), end.end()

    def _encode(self, text: str) -> tokenizers.Encoding:
        return self._tokenizer.encode(text, add_special_tokens=False)  # The template has put them in.

    def render(self, chat: Chat, *, include_reasoning: bool) -> Rendered:
        messages = [self._message(message, include_reasoning=include_reasoning) for message in chat["messages"]]
        whole = self._text(messages, chat)
        encoding = self._encode(whole)
        starts, stops = np.array(encoding.offsets).reshape(-1, 2).T
        trained, ends = np.zeros(len(starts), dtype=bool), []
        for turn in (turn for turn, message in enumerate(chat["messages"]) if is_trained(message)):
            first, last = self._span(messages, turn, chat, whole)
            for call in chat["messages"][turn].get("tool_calls", []):
                if call["name"] not in whole[first:last]:
                    raise UserError("a chat has tool calls, which the model's chat template leaves out")
            own = np.flatnonzero((stops > first) & (starts < last))
            if len(own):
                trained[own[0] : own[-1] + 1] = True
                ends.append(int(own[-1]) + 1)
        return Rendered(np.array(encoding.ids, dtype=np.int64), trained, ends)

    def render_prompt(self, chat: Chat) -> Ids:
        messages = [self._message(message, include_reasoning=False) for message in chat["messages"]]
        return np.array(self._encode(self._text(messages, chat, prompt=True)).ids, dtype=np.int64)

    def turn_ends(self) -> list[int]:
        """The special token that ends an assistant's turn, if one does."""
        chat = Chat(messages=[Message(role="user", content="Hello"), Message(role="assistant", content="Hello")])
        rendered = self.render(chat, include_reasoning=False)
        last = int(rendered.tokens[rendered.ends[-1] - 1])
        return [last] if self._special.fullmatch(self._tokenizer.id_to_token(last) or "") else []
