"""Converts the messages of any chat format to one form, and builds a chat of them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pipeline.data.schemas.content import Call, joined, optional_text, read_calls, read_content, text_of
from pipeline.data.schemas.fields import Fields, describe_type, has_content, normalize_key, parse_structure, parsed
from pipeline.errors import MalformedError
from pipeline.tokenization.chat import Chat, Message

SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
}
ROLES = {speaker: role for role, speakers in SPEAKERS.items() for speaker in speakers}
ROLE_KEYS = ("role", "from", "speaker", "author")
CONTENT_KEYS = ("content", "value", "text", "parts")
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking", "thought")
TOOL_KEYS = ("tools", "functions")
# The keys of an entry that holds both a prompt and its answer.
EXCHANGE_PROMPTS = ("human", "user", "question", "query", "prompt", "instruction", "input")
EXCHANGE_ANSWERS = ("assistant", "gpt", "bot", "ai", "model", "answer", "response", "completion", "output")
# For each key, the value that excludes a turn from the loss.
TRAINING_FLAGS = {"weight": False, "loss": False, "train": False, "training": False, "masked": True}
FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


@dataclass(slots=True)
class Turn:
    role: str
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    replies_to: str | None = None
    trained: bool = True
    tools: list[Any] = field(default_factory=list)
    """The tools that a system message offers."""


def parse_flag(value: Any) -> bool | None:
    """Reads true or false, also as a table spells them. Any other value gives None."""
    return FLAGS.get(str(value).strip().lower())


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return any(normalize_key(key) in ROLE_KEYS and normalize_key(str(item)) in ROLES for key, item in value.items())


def is_exchange(value: Any) -> bool:
    """Whether a value holds both a prompt and its answer, as `{"human": …, "assistant": …}` does."""
    if not isinstance(value, dict):
        return False
    names = set(map(normalize_key, value))
    has_both = not names.isdisjoint(EXCHANGE_PROMPTS) and not names.isdisjoint(EXCHANGE_ANSWERS)
    return has_both and names.isdisjoint(ROLE_KEYS)


def as_messages(value: Any) -> list[Any] | None:
    """The messages in a cell, or None if it holds ordinary text."""
    if isinstance(value, str) and "{" not in value:
        return None
    found = parsed(value)
    messages = found if isinstance(found, list) else [found]
    return messages if any(map(is_message, messages)) else None


def read_tools(value: Any) -> list[Any]:
    if value is None:
        return []
    tools = parse_structure(value, "'tools'") or []
    return [parsed(tool) for tool in tools] if isinstance(tools, list) else [tools]


def _speaker(message: Fields, what: str) -> str:
    speaker = message.take(*ROLE_KEYS)
    if isinstance(speaker, dict):
        speaker = message.inner(speaker, "author").take("role")
    if normalize_key(str(speaker)) not in ROLES:
        found = f"the unknown role '{speaker}'" if speaker else "no 'role' or 'from'"
        raise MalformedError(f"{what} has {found}. The roles are system, user, assistant and tool")
    return normalize_key(speaker)


def _is_trained(message: Fields, what: str) -> bool:
    trained = True
    for key, off in TRAINING_FLAGS.items():
        if has_content(value := message.take(key)):
            if parse_flag(value) is None:
                raise MalformedError(f"{what} has {key} {value!r}, and only 0 and 1, or false and true, are allowed")
            trained &= parse_flag(value) != off
    return trained


def _read_message(message: Fields, speaker: str, what: str) -> Iterator[Turn]:
    """Yields a turn for each tool reply among the message's parts, and then the message's own turn."""
    turn = Turn(ROLES[speaker], trained=_is_trained(message, what))
    key = message.first(CONTENT_KEYS)
    if speaker in ("function_call", "tool_call"):
        turn.calls = read_calls(message.take(key), message, key or "", what)
        yield turn
        return
    content = read_content(message.take(key), message, key or "", what)
    turn.text = joined(content.texts)
    if turn.role == "assistant":
        own = text_of(message.take_reasoning(*REASONING_KEYS), f"the reasoning of {what}")
        turn.reasoning = joined([own, *content.reasoning])
        calls = message.first(("tool_calls", "function_call"))
        turn.calls = content.calls + read_calls(message.take(calls), message, calls or "", what)
    elif content.calls or content.reasoning:
        raise MalformedError(f"{what} has a tool call or reasoning, which only an assistant's message may have")
    elif turn.role == "tool":
        name = message.take("name")
        turn.replies_to = optional_text(message.take("tool_call_id", "call_id") or name)
    elif turn.role == "system":
        turn.tools = read_tools(message.take(*TOOL_KEYS))
    if key is None and not (turn.calls or turn.tools) and any(map(message.is_unused, message)):
        raise MalformedError(f"{what} has no 'content' among: {', '.join(message)}")
    yield from (Turn("tool", reply.text, replies_to=reply.to) for reply in content.replies)
    if turn.text or not content.replies:
        yield turn


def _plain_turn(values: Any) -> Turn | None:
    """The fast path for a message that has only a role and a text. Returns None for any other."""
    if not isinstance(values, dict) or len(values) != 2:
        return None
    is_openai = "role" in values
    speaker = values.get("role" if is_openai else "from")
    text = values.get("content" if is_openai else "value")
    if isinstance(text, str) and speaker in ("user", "assistant", "system", "human", "gpt"):
        return Turn(ROLES[str(speaker)], text)
    return None


def _read_exchange(entry: Fields, what: str) -> list[Turn]:
    asked = [text_of(entry.take(*EXCHANGE_PROMPTS), what)]
    if entry.first(EXCHANGE_PROMPTS) != "input":  # As in Alpaca's form.
        asked.append(text_of(entry.take("input"), what))
    system = text_of(entry.take("system"), what)
    turns = [Turn("system", system)] if system.strip() else []
    turns.append(Turn("user", "\n\n".join(filter(str.strip, asked))))
    turns.append(Turn("assistant", text_of(entry.take(*EXCHANGE_ANSWERS), what), trained=_is_trained(entry, what)))
    return turns


def _turns_without_roles(entries: list[Any]) -> list[Turn] | None:
    """Reads a list of texts that alternate between user and assistant, or of `[prompt, answer]` pairs."""
    if all(isinstance(entry, list) and len(entry) == 2 for entry in entries):
        entries = [text for pair in entries for text in pair]
    if len(entries) < 2 or not all(isinstance(text, str) and not as_messages(text) for text in entries):
        return None
    return list(map(Turn, itertools.cycle(("user", "assistant")), entries))


def read_turns(value: Any, owner: Fields, key: str) -> list[Turn]:
    """Reads a list of messages. `value` was taken from `owner` under `key`."""
    messages = value if isinstance(value, list) else parse_structure(value, "the list of messages") or []
    if not isinstance(messages, list):
        raise MalformedError(f"the messages are {describe_type(messages)}, not a list")
    if messages and not isinstance(messages[0], dict) and (alternating := _turns_without_roles(messages)):
        return alternating
    turns: list[Turn] = []
    for number, given in enumerate(messages, 1):
        if plain := _plain_turn(given):
            turns.append(plain)
            continue
        values = parsed(given)
        what = f"message {number}"
        if not isinstance(values, dict):
            raise MalformedError(f"{what} is {describe_type(values)}, not an object with 'role' and 'content'")
        message = owner.inner(values, key)
        if is_exchange(values):
            turns += _read_exchange(message, what)
            continue
        speaker = _speaker(message, what)
        for turn in _read_message(message, speaker, what):
            # ms-swift gives each call of one turn a message of its own.
            if speaker == "tool_call" and turns and (turns[-1].role, turns[-1].trained) == ("assistant", turn.trained):
                turns[-1].calls += turn.calls
            else:
                turns.append(turn)
    return turns


def _pair_replies(asking: Turn, replies: list[Turn]) -> list[Turn]:
    """Puts tool replies into the order of their calls, since a rendered chat has no ids to match them by."""
    waiting = list(replies)
    answered = []
    unanswered = []
    for call in asking.calls:
        index = next(
            (at for at, one in enumerate(waiting) if one.replies_to in (call.id or call.name, call.name)), None
        )
        if index is None:
            unanswered.append(call)
        else:
            answered.append((call, waiting.pop(index)))
    if not waiting or all(reply.replies_to for reply in replies):
        asking.calls = [call for call, _ in answered] + unanswered
        return [reply for _, reply in answered] + waiting
    return replies


def _with_paired_replies(turns: list[Turn]) -> list[Turn]:
    ordered: list[Turn] = []
    for are_replies, run in itertools.groupby(turns, lambda turn: turn.role == "tool"):
        own = list(run)
        ordered += _pair_replies(ordered[-1], own) if are_replies and ordered else own
    return ordered


def _message(turn: Turn) -> Message:
    message: Message = {"role": turn.role, "content": turn.text}
    if turn.reasoning:
        message["reasoning"] = turn.reasoning
    if turn.calls:
        message["tool_calls"] = [{"name": call.name, "arguments": call.arguments} for call in turn.calls]
    # An empty answer would teach the model to say nothing.
    if turn.role == "assistant" and not (turn.trained and (turn.text.strip() or turn.calls)):
        message["weight"] = 0
    return message


def chat_of(turns: list[Turn], system: str = "", tools: list[Any] | None = None) -> Chat:
    """Builds the chat. If all its user messages are blank, it gets no messages, and is then dropped as empty."""
    offered = tools or []
    if [turn for turn in turns if turn.tools or turn.calls]:
        offered = offered + [tool for turn in turns for tool in turn.tools if tool not in offered]
        turns = _with_paired_replies([turn for turn in turns if turn.text or not turn.tools])
    asked = [turn.text for turn in turns if turn.role == "user"]
    messages = list(map(_message, turns)) if any(map(str.strip, asked)) or not asked else []
    if messages and system:
        own_system = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
        both = dict.fromkeys(filter(None, (system, own_system)))
        messages.insert(0, Message(role="system", content="\n\n".join(both)))
    return {"messages": messages, "tools": offered} if offered else {"messages": messages}
