"""Learns what a chat template does, by giving it chats whose every text is a word of its own."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from pipeline.tokenization.chat import Chat, Message, is_trained
from pipeline.tokenization.exchanges import Exchange
from pipeline.tokenization.jinja import RefusedChatError, TemplateRenderer

Exchanging = Callable[[Chat, int], Exchange]
CALLS = "tool calls"
ANSWERS = "answers"
CONTENTS = {"system": "the system prompt", "user": "a user's message", "tool": "the replies of tools"}


class ProbeTurn(NamedTuple):
    """A message without its words."""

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


def word(kind: str, turn: int = 0, call: int = 0) -> str:
    return f"Zq{kind}{turn}x{call}z"


def specimen(*turns: ProbeTurn, tools: bool = False) -> Chat:
    chat = Chat(messages=[])
    for index, turn in enumerate(turns):
        message = Message(role=turn.role, content=word("content", index) if turn.has_content else "")
        if turn.reasons:
            message["reasoning"] = word("reasoning", index)
        if turn.calls:
            message["tool_calls"] = [{"name": word("call", index, n), "arguments": "{}"} for n in range(turn.calls)]
        chat["messages"].append(message)
    if tools:
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": []}
        function = {"name": word("tool"), "description": "A", "parameters": parameters}
        chat["tools"] = [{"type": "function", "function": function}]
    return chat


USER = ProbeTurn("user")
ANSWER = ProbeTurn("assistant", trained=True)
PLAIN = specimen(USER, ANSWER)
REASONED = specimen(USER, ANSWER._replace(reasons=True))
CALLING = specimen(USER, ProbeTurn("assistant", False, calls=1, trained=True), ProbeTurn("tool"), ANSWER, tools=True)
CONTENT, REASONING = word("content", 1), word("reasoning", 1)


def _writes(jinja: TemplateRenderer, chat: Chat, text: str) -> bool:
    try:
        return text in jinja.text(chat, len(chat["messages"]))
    except RefusedChatError:
        return False


def fitted(jinja: TemplateRenderer, *, knows_think: bool) -> TemplateRenderer:
    """Gives the template its reasoning and its tool calls in the form that it takes."""
    return replace(
        jinja,
        reasons_inline=knows_think and not _writes(jinja, REASONED, REASONING),
        parses_arguments=_writes(jinja, CALLING, word("call", 1)),
    )


def left_out(exchanging: Exchanging, turns: tuple[ProbeTurn, ...], tools: bool) -> set[str]:
    """What of such a chat is in no trained answer and in no prompt of one."""
    chat = specimen(*turns, tools=tools)
    exchanges = {index: exchanging(chat, index) for index, turn in enumerate(turns) if index and turn.trained}
    prompts = "".join(prompt for prompt, _ in exchanges.values())
    wanted = [(word("tool"), prompts, "the tools")] if tools and exchanges else []
    for index, turn in enumerate(turns[: max(exchanges, default=-1) + 1]):
        content = word("content", index) if turn.has_content else ""
        if index in exchanges:
            answer = exchanges[index].answer
            wanted.append((content, answer, "the text beside tool calls" if turn.calls else ANSWERS))
            wanted.append((word("reasoning", index) if turn.reasons else "", answer, "the reasoning"))
            wanted += [(word("call", index, call), answer, CALLS) for call in range(turn.calls)]
        elif turn.role in CONTENTS:
            wanted.append((content, prompts, CONTENTS[turn.role]))
    lost = {name for text, within, name in wanted if text not in within}
    return lost | ({"a prompt for the answer that opens the chat"} if turns[0].trained else set())
