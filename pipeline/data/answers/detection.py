"""Finds what the answers of the training chats are, or checks them against what the user has declared."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from pipeline.config.answers import AnswerFormat, AnswerKind, AnswerSettings
from pipeline.config.base import suggestion
from pipeline.data.answers.copied_values import copied_keys
from pipeline.data.answers.json_values import NOT_JSON, parse_answer
from pipeline.data.answers.schema_inference import infer_schema
from pipeline.data.documents import Document
from pipeline.errors import UserError
from pipeline.tokenization.chat import Chat, is_trained

log = logging.getLogger(__name__)

LONGEST_LABEL = 80
LONGEST_LABEL_WORDS = 8
FEWEST_PER_LABEL = 4
"""On average."""
UNSEEN_LABELS = 0.02
"""The share of answers that occur only once is the chance that the next one is new (Good, 1953). This is its limit."""
MOST_NUMBER_LABELS = 10
"""Where the prompts hold numbers, more numeric answers than this are taken for results, and not for classes."""
SENTENCE_ENDS = tuple(".!?。！？।")


class Example(NamedTuple):
    origin: str
    prompt: str
    answer: str
    system: str | None


def _could_be_structured(chat: Chat, *, include_reasoning: bool) -> bool:
    """Whether the chat is one request with one short answer, or with one that starts like JSON."""
    *earlier, last = chat["messages"]
    if chat.get("tools") or not is_trained(last) or any(one["role"] not in ("system", "user") for one in earlier):
        return False
    if last.get("tool_calls") or (include_reasoning and last.get("reasoning")):
        return False
    answer = last["content"].strip()
    return len(answer) <= LONGEST_LABEL or answer.startswith(("{", "["))


def _examples_of(chat: Chat, origin: str) -> Iterable[Example]:
    messages = chat["messages"]
    system = messages[0]["content"] if messages[0]["role"] == "system" else None
    for before, message in pairwise(messages):
        if is_trained(message):
            yield Example(origin, before["content"], message["content"].strip(), system)


def _are_copied(examples: Sequence[Example]) -> bool:
    """Whether answers stand in their own prompts far more often than in others, which a list of choices doesn't."""
    middle = len(examples) // 2
    others = [*examples[middle:], *examples[:middle]]
    in_own = sum(one.answer in one.prompt for one in examples)
    in_other = sum(one.answer in other.prompt for one, other in zip(examples, others, strict=True))
    return in_own - in_other > len(examples) / 2


def _are_results(examples: Sequence[Example], labels: Sequence[str]) -> bool:
    numbers = sum(not any(map(str.isalpha, label)) for label in labels)
    with_numbers = sum(any(map(str.isdigit, one.prompt)) for one in examples)
    return numbers > MOST_NUMBER_LABELS and with_numbers > len(examples) / 2


def _is_like_a_label(answer: str) -> bool:
    words = len(answer.split())
    return 0 < words <= LONGEST_LABEL_WORDS and len(answer) <= LONGEST_LABEL and "\n" not in answer


def _are_labels(examples: Sequence[Example]) -> bool:
    counts = Counter(one.answer for one in examples)
    sentences = sum(answer.endswith(SENTENCE_ENDS) and (" " in answer or not answer.isascii()) for answer in counts)
    return (
        1 < len(counts) <= len(examples) / FEWEST_PER_LABEL
        and all(map(_is_like_a_label, counts))
        and sentences <= len(counts) / 2
        and sum(count == 1 for count in counts.values()) <= UNSEEN_LABELS * len(examples)
        and not _are_copied(examples)
        and not _are_results(examples, list(counts))
    )


def _detected_kind(examples: Sequence[Example]) -> AnswerKind:
    others = [one for one in examples if not isinstance(parse_answer(one.answer), dict | list)]
    if not others:
        return "json"
    if len(others) < len(examples) / 10:
        log.warning(
            f"Warning: the answers count as free text, because {len(others):,} of {len(examples):,} are not JSON. "
            f"The first is at {others[0].origin}. Mend or remove those to get a model that always writes JSON."
        )
        return "text"
    return "label" if _are_labels(examples) else "text"


def _labels(examples: Sequence[Example], given: Sequence[str]) -> list[str]:
    labels = dict.fromkeys(map(str.strip, given) if given else sorted({one.answer for one in examples} - {""}))
    for one in examples:
        if one.answer not in labels:
            hint = suggestion(one.answer, labels) if one.answer else ""
            raise UserError(f"{one.origin}: the answer '{one.answer[:80]}' is none of the labels. {hint}".strip())
    return list(labels)


def _schema(examples: Sequence[Example], given: object) -> dict[str, object]:
    from jsonschema.exceptions import best_match
    from jsonschema.validators import validator_for
    from referencing import Registry

    values = [parse_answer(one.answer) for one in examples]
    for one, value in zip(examples, values, strict=True):
        if value is NOT_JSON:
            raise UserError(f"{one.origin}: the answer is not JSON, which the config says it is: {one.answer[:80]}")
    if not isinstance(given, dict):
        return infer_schema(values)
    validator = validator_for(given)(given, registry=Registry())
    for one, value in zip(examples, values, strict=True):
        if error := best_match(validator.iter_errors(value)):
            raise UserError(
                f"{one.origin}: the answer doesn't fit answers.schema at {error.json_path}: {error.message}"
            )
    return given


def find_format(documents: Iterable[Document], settings: AnswerSettings, *, include_reasoning: bool) -> AnswerFormat:
    """`documents` are the training chats. Those of a chat model are told apart after the first few."""
    declared = settings.declared_kind
    if declared == "text":
        return AnswerFormat(is_declared=True)
    examples: list[Example] = []
    for document in documents:
        chat = json.loads(document.text)
        if not (declared or _could_be_structured(chat, include_reasoning=include_reasoning)):
            return AnswerFormat()
        examples += _examples_of(chat, document.origin)
    kind = (declared or _detected_kind(examples)) if examples else "text"
    if kind == "text":
        return AnswerFormat()
    systems = {one.system for one in examples}
    return AnswerFormat(
        kind,
        labels=_labels(examples, settings.labels) if kind == "label" else [],
        schema=_schema(examples, settings.schema) if kind == "json" else None,
        copied_keys=copied_keys((one.prompt, one.answer) for one in examples) if kind == "json" else [],
        is_declared=bool(declared),
        system=systems.pop() if len(systems) == 1 else None,
    )


def describe(answers: AnswerFormat) -> str:
    if answers.kind == "label":
        return f"each answer is one of {len(answers.labels):,} labels"
    if answers.kind == "json":
        keys = len((answers.schema or {}).get("properties", ()))
        return "each answer is JSON" + (f" with {keys:,} possible keys" if keys > 1 else "")
    return "the answers are free text"
