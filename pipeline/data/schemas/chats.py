"""The adapters that turn a record into a chat, one for each schema."""

from collections.abc import Iterator
from typing import Any

from pipeline.data.records import DroppedError
from pipeline.data.schemas.choices import accepted_answers, has_aliases, read_choices
from pipeline.data.schemas.columns import Row, paragraphs
from pipeline.data.schemas.content import text_of
from pipeline.data.schemas.fields import Fields, has_content, parse_structure
from pipeline.data.schemas.messages import Turn, as_messages, chat_of, is_message, parse_flag, read_tools, read_turns
from pipeline.errors import MalformedError
from pipeline.tokenization.chat import Chat


def build_chat(row: Row, turns: list[Turn]) -> Chat:
    """Makes a chat of the turns, with the record's system prompt and tools."""
    return chat_of(turns, row.text("system"), read_tools(row.take("tools")) if row.column("tools") else [])


def _history(row: Row) -> list[Turn]:
    if not row.unclaimed(("history",)):
        return []
    entries = parse_structure(row.fields.take("history"), "'history'") or []
    if isinstance(entries, list) and any(map(is_message, entries)):
        return read_turns(entries, row.fields, "history")
    turns = []
    for pair in entries:
        if not isinstance(pair, list) or len(pair) != 2:
            raise MalformedError("'history' is not a list of [prompt, answer] pairs")
        turns += [Turn("user", text_of(pair[0], "'history'")), Turn("assistant", text_of(pair[1], "'history'"))]
    return turns


def add_context(row: Row, turns: list[Turn]) -> None:
    """Puts the context before the first user message. Records with messages have one only if `columns:` names it."""
    if "context" in row.mapped and (asking := next((turn for turn in turns if turn.role == "user"), None)):
        asking.text = paragraphs(row.text("context"), asking.text)


def prompt_turns(row: Row) -> list[Turn]:
    """The turns before the answer: the history, and the prompt with its context."""
    turns = _history(row)
    column = row.column("prompt") or ""
    values = row.take_all("prompt")
    if messages := as_messages(values[0]):
        own = read_turns(messages, row.fields, column)
        for turn in own:
            turn.trained = False
        add_context(row, own)
        return turns + own
    asked = [row.text_in(value, column) for value in values] + [row.text("input", ("input",))]
    # Dolly's form has the instruction, and then the text that it is about.
    follows = column == "instruction" and "context" not in row.mapped and row.column("context") == "context"
    context = row.text("context")
    return [*turns, Turn("user", paragraphs(*asked, context) if follows else paragraphs(context, *asked))]


def answer_turns(row: Row, value: Any, column: str) -> list[Turn]:
    if messages := as_messages(value):
        return read_turns(messages, row.fields, column)
    if column == "answers" or has_aliases(value):
        text = next(iter(accepted_answers(value, row.fields, column)), "")
    elif isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        text = row.text_in(value, column)
    else:
        text = text_of(value, f"'{column}'")
    return [Turn("assistant", text)]


def _reasoning(row: Row) -> str:
    column = row.column("reasoning")
    if column is None:
        return ""
    row.fields.take_reasoning(column)
    return row.text("reasoning")


def _answer(row: Row) -> list[Turn]:
    turns = answer_turns(row, row.take("answer"), row.column("answer") or "")
    if turns[-1].role == "assistant" and not turns[-1].reasoning:
        turns[-1].reasoning = _reasoning(row)
    return turns


def _drop_if_labelled_false(row: Row) -> None:
    """Drops an answer that KTO data marks as bad.

    A `label` of 0 may be a class, so it counts only beside `completion`.
    """
    for name in row.unclaimed(("label", "kto_tag")):
        value = row.fields.peek(name)
        is_verdict = name == "kto_tag" or "completion" in row.fields or str(value).strip().isalpha()
        if is_verdict and parse_flag(value) is not None and parse_flag(row.fields.take(name)) is False:
            raise DroppedError("labelled false")


def from_messages(row: Row) -> Iterator[Chat]:
    row.require("messages")
    _drop_if_labelled_false(row)
    turns = read_turns(row.take("messages"), row.fields, row.column("messages") or "")
    add_context(row, turns)
    if turns and (turns[-1].role != "assistant" or "answer" in row.mapped) and row.column("answer"):
        turns += [turn for turn in _answer(row) if turn.text or turn.calls]
    yield build_chat(row, turns)


def from_prompt_and_answer(row: Row) -> Iterator[Chat]:
    row.require("prompt", "answer")
    _drop_if_labelled_false(row)
    turns = prompt_turns(row)
    choices = read_choices(row)
    if choices is None:
        yield build_chat(row, turns + _answer(row))
        return
    given = row.take("answer")
    answer = text_of(given, "the answer")
    explains = len(answer.split()) > 1 and answer.strip() not in choices.labels
    if has_content(given) and not explains:
        answer = choices.texts[choices.index_of(given, row.column("answer") or "", row.conventions)]
    if turns[-1].text.strip():
        turns[-1].text += f"\n{choices.listed()}"
    yield build_chat(row, [*turns, Turn("assistant", answer, _reasoning(row))])


def from_request(row: Row) -> Iterator[Chat]:
    """The chat before the answer, as the two adapters above would build it. The record needs no answer."""
    if "messages" in row.mapped:
        row.require("messages")
        turns = read_turns(row.take("messages"), row.fields, row.column("messages") or "")
        add_context(row, turns)
        yield build_chat(row, turns[:-1] if turns and turns[-1].role == "assistant" else turns)
        return
    row.require("prompt")
    turns = prompt_turns(row)
    if (choices := read_choices(row)) and turns[-1].text.strip():
        turns[-1].text += f"\n{choices.listed()}"
    yield build_chat(row, turns)


def _objects(owner: Fields, key: str) -> Iterator[Fields]:
    values = owner.take(key)
    if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
        raise MalformedError(f"'{key}' is not a list of objects")
    return (owner.inner(value, key) for value in values)


def squad_questions(row: Row) -> Iterator[tuple[str, list[str]]]:
    """Yields each question of a SQuAD article or paragraph, with its context before it, and its accepted answers."""
    title = row.text("context") if "context" in row.mapped else ""
    for paragraph in [row.fields] if "qas" in row.fields else _objects(row.fields, "paragraphs"):
        context = text_of(paragraph.take("context"), "'context'")
        for item in _objects(paragraph, "qas"):
            question = text_of(item.take("question"), "'question'")
            answers = accepted_answers(item.take("answers"), item, "answers")
            yield (paragraphs(title, context, question) if question.strip() else ""), answers


def from_squad(row: Row) -> Iterator[Chat]:
    for question, answers in squad_questions(row):
        turns = [Turn("user", question), Turn("assistant", answers[0])] if answers else []
        yield build_chat(row, turns)


def from_chatgpt_export(row: Row) -> Iterator[Chat]:
    """Follows the branch of the conversation that the user saw last."""
    nodes = row.fields.take("mapping")
    name = row.fields.take("current_node")
    if not isinstance(nodes, dict):
        raise MalformedError("'mapping' is not an object")
    branch: dict[str, Fields] = {}
    while name is not None:
        if not isinstance(name, str) or name in branch or not isinstance(nodes.get(name), dict):
            raise MalformedError(f"'mapping' lacks the node {name!r}, or leads to it twice")
        branch[name] = node = row.fields.inner(nodes[name], "mapping")
        node.take("id")
        node.take("children")
        name = node.take("parent")
    if others := {name: node for name, node in nodes.items() if name not in branch}:
        row.fields.inner({"(other branches)": others}, "mapping")
    turns: list[Turn] = []
    for node in reversed(branch.values()):
        if message := node.take("message"):
            turns += read_turns([message], node, "message")
    add_context(row, turns)
    yield build_chat(row, [turn for turn in turns if turn.text.strip() or turn.calls])
