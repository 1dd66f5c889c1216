"""Finds an answer in a chat template, which doesn't say what is trained.

The prompt is the very one that the answer has at inference. The answer is what the template adds for it as the last
turn of a chat, since many templates write an earlier turn differently.
"""

import re
from itertools import takewhile
from typing import NamedTuple

from pipeline.tokenization.chat import Chat, Message
from pipeline.tokenization.jinja import THINK, THINK_END, TemplateRenderer

PLACE = "\ufdd1"
UNIT = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)


class Exchange(NamedTuple):
    prompt: str
    answer: str


def _shared_start(first: str, second: str) -> str:
    """It ends within no word and no marker."""
    pairs = zip(UNIT.findall(first), UNIT.findall(second), strict=False)
    return "".join(unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _with(chat: Chat, turn: int, message: Message) -> Chat:
    return {**chat, "messages": [*chat["messages"][:turn], message, *chat["messages"][turn + 1 :]]}


def _after_the_question(jinja: TemplateRenderer, chat: Chat, turn: int) -> tuple[str, str]:
    """The end of the prompt, and of the chat with its answer. A template may write all before that differently."""
    question = chat["messages"][turn - 1]
    text = question["content"].rstrip()
    marked = _with(chat, turn - 1, {**question, "content": question["content"].replace(text, text + PLACE, 1)})
    cue = jinja.text(marked, turn, prompt=True)
    return cue.rpartition(PLACE)[2], jinja.text(marked, turn + 1).rpartition(PLACE)[2]


def exchange(jinja: TemplateRenderer, chat: Chat, turn: int) -> Exchange:
    """`turn` is the index of an assistant's message that follows another message."""
    message = chat["messages"][turn]
    reasoning = message.get("reasoning", "")
    prompt = jinja.text(chat, turn, prompt=True)
    through = jinja.text(chat, turn + 1)
    cue, rest = (prompt, through) if through.startswith(prompt) else _after_the_question(jinja, chat, turn)
    continues = rest.startswith(cue)
    answer = rest.removeprefix(cue if continues else _shared_start(cue, rest))
    opens_block = prompt.rstrip().endswith(THINK)
    if reasoning and not opens_block and (prompt.rstrip().endswith(THINK_END) or not continues):
        # The prompt has closed the place for reasoning.
        return exchange(jinja, _with(chat, turn, {**message, "reasoning": ""}), turn)
    if THINK_END not in answer and (opens_block or (reasoning and jinja.reasons_inline)):
        # The template cuts the reasoning even from the last answer, though the model writes it.
        inline = message["content"].rpartition(THINK_END)[0].replace(THINK, "", 1)
        opening = "" if opens_block else f"{THINK}\n"
        answer = f"{opening}{(reasoning or inline).strip()}\n{THINK_END}\n\n{answer.lstrip()}"
    return Exchange(prompt, answer)
