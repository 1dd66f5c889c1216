"""Finds out what a chat template does, by rendering probe chats in which every text is a unique word."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from pipeline.tokenization.chat import Chat, Message, is_trained
from pipeline.tokenization.exchanges import Exchange
from pipeline.tokenization.jinja import RefusedChatError, TemplateRenderer

ExchangeRenderer = Callable[[Chat, int], Exchange]
CALLS = "tool calls"
ANSWERS = "answers"
CONTENTS = {"system": "the system prompt", "user": "a user's message", "tool": "the replies of tools"}


class ProbeTurn(NamedTuple):
    """The structure of a message, without its text."""

    role: str
    has_content: bool = True
    reasons: bool = False
    calls: int = 0
    trained: bool = False

    @classmethod
    def of(cls, message: Message) -> "ProbeTurn":
        calls = len(message.get("tool_calls", []))
        return cls(
            message["role"], bool(message["content"]), bool(message.get("reasoning")), calls, is_trained(message)
        )


def probe_word(kind: str, turn: int = 0, call: int = 0) -> str:
    return f"Zq{kind}{turn}x{call}z"


def probe_chat(*turns: ProbeTurn, tools: bool = False) -> Chat:
    chat = Chat(messages=[])
    for index, turn in enumerate(turns):
        message = Message(role=turn.role, content=probe_word("content", index) if turn.has_content else "")
        if turn.reasons:
            message["reasoning"] = probe_word("reasoning", index)
        if turn.calls:
            message["tool_calls"] = [
                {"name": probe_word("call", index, n), "arguments": "{}"} for n in range(turn.calls)
            ]
        chat["messages"].append(message)
    if tools:
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": []}
        function = {"name": probe_word("tool"), "description": "A", "parameters": parameters}
        chat["tools"] = [{"type": "function", "function": function}]
    return chat


USER = ProbeTurn("user")
ANSWER = ProbeTurn("assistant", trained=True)
PLAIN = probe_chat(USER, ANSWER)
REASONED = probe_chat(USER, ANSWER._replace(reasons=True))
CALLING = probe_chat(USER, ProbeTurn("assistant", False, calls=1, trained=True), ProbeTurn("tool"), ANSWER, tools=True)
CONTENT = probe_word("content", 1)
REASONING = probe_word("reasoning", 1)


def _writes(renderer: TemplateRenderer, chat: Chat, text: str) -> bool:
    try:
        return text in renderer.text(chat, len(chat["messages"]))
    except RefusedChatError:
        return False


def configure_for_template(renderer: TemplateRenderer, *, has_think_tags: bool) -> TemplateRenderer:
    """Sets the renderer to pass reasoning and tool calls in the form that its template accepts."""
    return replace(
        renderer,
        reasoning_in_content=has_think_tags and not _writes(renderer, REASONED, REASONING),
        parses_arguments=_writes(renderer, CALLING, probe_word("call", 1)),
    )


def left_out(render_exchange: ExchangeRenderer, turns: tuple[ProbeTurn, ...], tools: bool) -> set[str]:
    """Names the parts of a chat with this structure that appear in no trained answer and in no prompt."""
    chat = probe_chat(*turns, tools=tools)
    exchanges = {index: render_exchange(chat, index) for index, turn in enumerate(turns) if index and turn.trained}
    prompts = "".join(prompt for prompt, _ in exchanges.values())
    wanted = [(probe_word("tool"), prompts, "the tools")] if tools and exchanges else []
    for index, turn in enumerate(turns[: max(exchanges, default=-1) + 1]):
        content = probe_word("content", index) if turn.has_content else ""
        if index in exchanges:
            answer = exchanges[index].answer
            wanted.append((content, answer, "the text beside tool calls" if turn.calls else ANSWERS))
            wanted.append((probe_word("reasoning", index) if turn.reasons else "", answer, "the reasoning"))
            wanted += [(probe_word("call", index, call), answer, CALLS) for call in range(turn.calls)]
        elif turn.role in CONTENTS:
            wanted.append((content, prompts, CONTENTS[turn.role]))
    lost = {name for text, within, name in wanted if text not in within}
    return lost | ({"a prompt for the answer that opens the chat"} if turns[0].trained else set())
