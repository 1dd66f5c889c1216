"""Turns the messages of OpenAI and ShareGPT records into one form."""

import json
from typing import Any

from pipeline.data.reading.records import MalformedError
from pipeline.tokenization.chat import Chat, Message

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "function_response": "tool",
}


def _kind(value: Any) -> str:
    names: dict[type, str] = {type(None): "null", dict: "an object", list: "a list", str: "text"}
    return names.get(type(value), repr(value)[:40])


def from_json(value: Any, what: str) -> Any:
    """CSV cells and some data sets hold JSON as text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise MalformedError(f"{what} is text that is not valid JSON") from None


def text_of(content: Any, what: str) -> str:
    """Content as a string, a number, null or a list of text parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, int | float) and not isinstance(content, bool):
        return json.dumps(content)
    if not isinstance(content, list):
        raise MalformedError(f"{what} is {_kind(content)}, not text")
    parts = [part.get("text") if isinstance(part, dict) else part for part in content]
    for part, text in zip(content, parts, strict=True):
        if not isinstance(text, str):
            found = f"of type '{part.get('type')}'" if isinstance(part, dict) else f"that is {_kind(part)}"
            raise MalformedError(f"{what} has a part {found}, and only text can be trained")
    return "".join(map(str, parts))


def _tool_calls(calls: Any, what: str) -> list[dict[str, str]]:
    found = []
    for entry in calls if isinstance(calls, list) else [calls]:
        call = (entry.get("function") or entry) if isinstance(entry, dict) else None
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise MalformedError(f"{what} has a tool call without a name")
        arguments = call.get("arguments")
        text = arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)
        found.append({"name": call["name"], "arguments": text})
    return found


def _message(turn: Any, number: int) -> Message:
    what = f"message {number}"
    if not isinstance(turn, dict):
        raise MalformedError(f"{what} is {_kind(turn)}, not an object with 'role' and 'content'")
    fields = {key.strip().lower(): value for key, value in turn.items()}
    speaker = str(fields.get("role", fields.get("from"))).strip().lower()
    if speaker not in ROLES:
        found = f"the unknown role '{speaker}'" if {"role", "from"} & set(fields) else "no 'role' or 'from'"
        raise MalformedError(f"{what} has {found}. The roles are system, user, assistant and tool")
    key = next((key for key in ("content", "value", "text") if key in fields), None)
    calls = fields.get("tool_calls") or fields.get("function_call")
    content = fields.get(key or "")
    if speaker == "function_call":
        calls, content = content, None
    elif key is None and not calls and set(fields) - {"role", "from", "weight", "reasoning", "reasoning_content"}:
        raise MalformedError(f"{what} has no 'content' among: {', '.join(fields)}")
    if ROLES[speaker] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message = Message(role=ROLES[speaker], content=text_of(content, what))
    if message["role"] != "assistant":
        return message
    if reasoning := fields.get("reasoning") or fields.get("reasoning_content"):
        message["reasoning"] = text_of(reasoning, f"the reasoning of {what}")
    if calls := from_json(calls, f"the tool call of {what}"):
        message["tool_calls"] = _tool_calls(calls, what)
    weight = fields.get("weight")
    if weight not in (None, 0, 1, "0", "1"):
        raise MalformedError(f"{what} has weight {weight!r}, and only 0 and 1 are allowed")
    if weight in (0, "0") or not (message["content"].strip() or calls):
        message["weight"] = 0  # An empty answer would teach the model to say nothing.
    return message


def chat_of(turns: Any, system: Any = None, tools: Any = None) -> Chat:
    turns = from_json(turns, "the list of messages") or []
    if not isinstance(turns, list):
        raise MalformedError(f"the messages are {_kind(turns)}, not a list")
    chat = Chat(messages=[_message(turn, number) for number, turn in enumerate(turns, 1)])
    if chat["messages"] and chat["messages"][0]["role"] != "system" and (prompt := text_of(system, "'system'")):
        chat["messages"].insert(0, Message(role="system", content=prompt))
    if tools := from_json(tools, "'tools'"):
        chat["tools"] = tools if isinstance(tools, list) else [tools]
    return chat
