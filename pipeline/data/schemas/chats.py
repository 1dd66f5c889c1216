"""One adapter for each shape of a chat."""

from collections.abc import Iterator
from typing import Any

from pipeline.data.records import DroppedError
from pipeline.data.schemas.choices import alternatives, has_aliases, read_choices
from pipeline.data.schemas.columns import Row, paragraphs
from pipeline.data.schemas.content import text_of
from pipeline.data.schemas.fields import Fields, has_content, structure
from pipeline.data.schemas.messages import Turn, as_messages, chat_of, flag, is_message, read_tools, read_turns
from pipeline.errors import MalformedError
from pipeline.tokenization.chat import Chat


def finished(row: Row, turns: list[Turn]) -> Chat:
    return chat_of(turns, row.text("system"), read_tools(row.take("tools")) if row.column("tools") else [])


def _history(row: Row) -> list[Turn]:
    if not row.free(("history",)):
        return []
    entries = structure(row.fields.take("history"), "'history'") or []
    if isinstance(entries, list) and any(map(is_message, entries)):
        return read_turns(entries, row.fields, "history")
    turns = []
    for pair in entries:
        if not isinstance(pair, list) or len(pair) != 2:
            raise MalformedError("'history' is not a list of [prompt, answer] pairs")
        turns += [Turn("user", text_of(pair[0], "'history'")), Turn("assistant", text_of(pair[1], "'history'"))]
    return turns


def add_context(row: Row, turns: list[Turn]) -> None:
    """To messages, only a context that `columns:` names."""
    if "context" in row.mapped and (asking := next((turn for turn in turns if turn.role == "user"), None)):
        asking.text = paragraphs(row.text("context"), asking.text)


def prompt_turns(row: Row) -> list[Turn]:
    """All that comes before the answer."""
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
        text = next(iter(alternatives(value, row.fields, column)), "")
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


def _refuse_undesirable(row: Row) -> None:
    """KTO's data marks the bad answers. A `label` of 0 may well be a class, so it counts only in TRL's own columns."""
    for name in row.free(("label", "kto_tag")):
        value = row.fields.peek(name)
        is_verdict = name == "kto_tag" or "completion" in row.fields or str(value).strip().isalpha()
        if is_verdict and flag(value) is not None and flag(row.fields.take(name)) is False:
            raise DroppedError("labelled false")


def from_messages(row: Row) -> Iterator[Chat]:
    row.require("messages")
    _refuse_undesirable(row)
    turns = read_turns(row.take("messages"), row.fields, row.column("messages") or "")
    add_context(row, turns)
    if turns and (turns[-1].role != "assistant" or "answer" in row.mapped) and row.column("answer"):
        turns += [turn for turn in _answer(row) if turn.text or turn.calls]
    yield finished(row, turns)


def from_prompt_and_answer(row: Row) -> Iterator[Chat]:
    row.require("prompt", "answer")
    _refuse_undesirable(row)
    turns = prompt_turns(row)
    choices = read_choices(row)
    if choices is None:
        yield finished(row, turns + _answer(row))
        return
    given = row.take("answer")
    answer = text_of(given, "the answer")
    explains = len(answer.split()) > 1 and answer.strip() not in choices.labels
    if has_content(given) and not explains:
        answer = choices.texts[choices.right(given, row.column("answer") or "", row.conventions)]
    if turns[-1].text.strip():
        turns[-1].text += f"\n{choices.listed()}"
    yield finished(row, [*turns, Turn("assistant", answer, _reasoning(row))])


def _objects(owner: Fields, key: str) -> Iterator[Fields]:
    values = owner.take(key)
    if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
        raise MalformedError(f"'{key}' is not a list of objects")
    return (owner.inner(value, key) for value in values)


def squad_questions(row: Row) -> Iterator[tuple[str, list[str]]]:
    """Of an article or a paragraph: each question after its context, and its right answers."""
    title = row.text("context") if "context" in row.mapped else ""
    for paragraph in [row.fields] if "qas" in row.fields else _objects(row.fields, "paragraphs"):
        context = text_of(paragraph.take("context"), "'context'")
        for item in _objects(paragraph, "qas"):
            question = text_of(item.take("question"), "'question'")
            answers = alternatives(item.take("answers"), item, "answers")
            yield (paragraphs(title, context, question) if question.strip() else ""), answers


def from_squad(row: Row) -> Iterator[Chat]:
    for question, answers in squad_questions(row):
        turns = [Turn("user", question), Turn("assistant", answers[0])] if answers else []
        yield finished(row, turns)


def from_chatgpt_export(row: Row) -> Iterator[Chat]:
    """The branch that the user saw last."""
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
    yield finished(row, [turn for turn in turns if turn.text.strip() or turn.calls])
