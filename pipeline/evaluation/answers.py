"""Exact match and token F1 of greedy answers to held-out chats."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import regex

from pipeline.generation.sampling import Sampling
from pipeline.generation.text import Completion, chat_prompt, complete_together
from pipeline.models.folders import SavedModel
from pipeline.tokenization.chat import Chat, body, is_trained, render_prompt

UNSPACED = "".join(rf"\p{{{script}}}" for script in ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar"))
# Unlike that of `re`, this `\w` takes in combining marks.
WORD = regex.compile(rf"[\w&&[{UNSPACED}]]\p{{M}}*|[\w--[{UNSPACED}]]+", regex.VERSION1)


def exact_match(given: str, reference: str) -> bool:
    """Only white space around an answer is forgiven."""
    return given.strip() == reference.strip()


def token_f1(given: str, reference: str) -> float:
    """Over lower-case words, without punctuation. In a script without spaces, over characters."""
    ours, theirs = (Counter(WORD.findall(text.casefold())) for text in (given, reference))
    if not ours or not theirs:
        return float(exact_match(given, reference))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def _question(saved: SavedModel, chat: Chat, max_tokens: int, *, reasons: bool) -> tuple[int, Completion] | None:
    """The last trained turn that fits the model's context, and the model's answer in its place."""
    for turn in reversed([index for index, message in enumerate(chat["messages"]) if index and is_trained(message)]):
        context: Chat = {**chat, "messages": chat["messages"][:turn]}
        whole = len(saved.tokenizer.encode("".join(body(chat["messages"][turn], reasons))))
        asked = len(render_prompt(saved.tokenizer, context, include_reasoning=reasons))
        if asked + whole <= saved.model.settings.max_seq_len:
            sampling = Sampling(max_tokens=max(min(max_tokens, 2 * whole + 8), whole + 1))
            return turn, Completion(saved, chat_prompt(saved, context), sampling)
    return None


def _scored(chat: Chat, turn: int, completion: Completion) -> dict[str, Any]:
    given = completion.after_reasoning
    reference = "".join(body(chat["messages"][turn]))
    return {
        "prompt": chat["messages"][turn - 1]["content"],
        "reference": reference,
        "answer": given,
        "exact": completion.finished and exact_match(given, reference),
        "f1": token_f1(given, reference),
        "ended": completion.finished,
        "completion": completion,
    }


def answer_chats(saved: SavedModel, chats: Iterable[Chat], max_tokens: int, *, reasons: bool) -> list[dict[str, Any]]:
    """The model answers each chat's last trained turn that fits its context, given all that comes before."""
    asked = [(chat, *found) for chat in chats if (found := _question(saved, chat, max_tokens, reasons=reasons))]
    complete_together(saved, [completion for _, _, completion in asked])
    return [_scored(*one) for one in asked]
