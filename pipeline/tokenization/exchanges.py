"""Finds the text of an answer in a rendered chat, since a chat template does not say which part is trained.

The prompt is exactly the one that the model sees at inference. The answer is what the template adds when that turn is
the last of the chat, because many templates write earlier turns differently.
"""

import re
from itertools import takewhile
from typing import NamedTuple

from pipeline.tokenization.chat import Chat, Message
from pipeline.tokenization.jinja import THINK, THINK_END, TemplateRenderer

PLACEHOLDER = "\ufdd1"
UNIT = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)


class Exchange(NamedTuple):
    prompt: str
    answer: str


def _shared_start(first: str, second: str) -> str:
    """The common prefix of two texts, without ending inside a word or a special token."""
    pairs = zip(UNIT.findall(first), UNIT.findall(second), strict=False)
    return "".join(unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _replacing_turn(chat: Chat, turn: int, message: Message) -> Chat:
    return {**chat, "messages": [*chat["messages"][:turn], message, *chat["messages"][turn + 1 :]]}


def _after_the_question(renderer: TemplateRenderer, chat: Chat, turn: int) -> tuple[str, str]:
    """What follows the user's last message: in the prompt, and in the chat with its answer.

    This is for templates that write the text before that point differently in the two.
    """
    question = chat["messages"][turn - 1]
    text = question["content"].rstrip()
    marked = _replacing_turn(
        chat, turn - 1, {**question, "content": question["content"].replace(text, text + PLACEHOLDER, 1)}
    )
    prompt_end = renderer.text(marked, turn, prompt=True)
    return prompt_end.rpartition(PLACEHOLDER)[2], renderer.text(marked, turn + 1).rpartition(PLACEHOLDER)[2]


def exchange(renderer: TemplateRenderer, chat: Chat, turn: int) -> Exchange:
    """Renders the prompt and the answer of the assistant's message at the index `turn`, which must not be 0."""
    message = chat["messages"][turn]
    reasoning = message.get("reasoning", "")
    prompt = renderer.text(chat, turn, prompt=True)
    with_answer = renderer.text(chat, turn + 1)
    prompt_end, rest = (
        (prompt, with_answer) if with_answer.startswith(prompt) else _after_the_question(renderer, chat, turn)
    )
    continues = rest.startswith(prompt_end)
    answer = rest.removeprefix(prompt_end if continues else _shared_start(prompt_end, rest))
    opens_block = prompt.rstrip().endswith(THINK)
    if reasoning and not opens_block and (prompt.rstrip().endswith(THINK_END) or not continues):
        # The prompt leaves no room for reasoning, so the answer is trained without it.
        return exchange(renderer, _replacing_turn(chat, turn, {**message, "reasoning": ""}), turn)
    if THINK_END not in answer and (opens_block or (reasoning and renderer.reasoning_in_content)):
        # The template removes the reasoning even from the last answer, though the model writes it.
        inline = message["content"].rpartition(THINK_END)[0].replace(THINK, "", 1)
        opening = "" if opens_block else f"{THINK}\n"
        answer = f"{opening}{(reasoning or inline).strip()}\n{THINK_END}\n\n{answer.lstrip()}"
    return Exchange(prompt, answer)
