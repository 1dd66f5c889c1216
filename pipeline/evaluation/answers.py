"""Exact match and token F1 of greedy answers to held-out chats."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import regex

from pipeline.generation.sampling import Sampling
from pipeline.generation.text import Completion, chat_prompt, complete_together, content_of
from pipeline.models.folders import SavedModel
from pipeline.tokenization.base import TokenIds, Tokenizer, token_ids_of
from pipeline.tokenization.chat import Chat, Message, is_trained, message_pieces, render_parts
from pipeline.tokenization.jinja import RefusedChatError

UNSPACED = "".join(rf"\p{{{script}}}" for script in ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar"))
# Unlike that of `re`, this `\w` takes in combining marks.
WORD = regex.compile(rf"[\w&&[{UNSPACED}]]\p{{M}}*|[\w--[{UNSPACED}]]+", regex.VERSION1)
ANSWER_ROOM = 2
"""Times the reference's length. With no more room than that length, half of all good answers would be cut."""


def exact_match(given: str, reference: str) -> bool:
    """Only white space around an answer is forgiven."""
    return given.strip() == reference.strip()


def token_f1(given: str, reference: str) -> float:
    """Over lower-case words, without punctuation. In a script without spaces, over characters."""
    ours, theirs = (Counter(WORD.findall(text.casefold())) for text in (given, reference))
    if not ours or not theirs:
        return float(exact_match(given, reference))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def before_stop(tokenizer: Tokenizer, answer: TokenIds) -> TokenIds:
    stops = np.flatnonzero(np.isin(token_ids_of(answer), tokenizer.stop_ids(chat=True)))
    return answer[: stops.min(initial=len(answer))]


def _written(tokenizer: Tokenizer, chat: Chat, turn: int, *, reasons: bool) -> TokenIds:
    """The answer at `turn` as the model should write it, without the token that ends it."""
    earlier: list[Message] = [{**message, "weight": 0} for message in chat["messages"][:turn]]
    alone: Chat = {**chat, "messages": [*earlier, chat["messages"][turn]]}
    [rendered] = render_parts(tokenizer, alone, include_reasoning=reasons)
    return before_stop(tokenizer, rendered.tokens[rendered.trained])


def _question(saved: SavedModel, chat: Chat, max_tokens: int) -> tuple[str, str, Completion] | None:
    """Of the last trained turn that fits the model's context: the question, the answer, and the model's own."""
    tokenizer = saved.tokenizer
    reasons = bool(saved.training.chat and saved.training.chat.include_reasoning)
    for turn in reversed([index for index, message in enumerate(chat["messages"]) if index and is_trained(message)]):
        context: Chat = {**chat, "messages": chat["messages"][:turn]}
        try:
            written = _written(tokenizer, chat, turn, reasons=reasons)
        except RefusedChatError:  # Counted when the chats were packed.
            return None
        prompt = chat_prompt(saved, context)
        if len(prompt) + len(written) <= saved.model.settings.max_seq_len:
            sampling = Sampling(max_tokens=max(max_tokens, ANSWER_ROOM * len(written) + 1))
            plain = "".join(message_pieces(chat["messages"][turn]))
            reference = content_of(tokenizer, written, prompt) if tokenizer.template else plain
            return chat["messages"][turn - 1]["content"], reference, Completion(saved, prompt, sampling)
    return None


def _scored(question: str, reference: str, completion: Completion) -> dict[str, Any]:
    given = completion.after_reasoning
    return {
        "prompt": question,
        "reference": reference,
        "answer": given,
        "exact": completion.finished and exact_match(given, reference),
        "f1": token_f1(given, reference),
        "ended": completion.finished,
        "completion": completion,
    }


def answer_chats(saved: SavedModel, chats: Iterable[Chat], max_tokens: int) -> list[dict[str, Any]]:
    """The model answers each chat's last trained turn that fits its context, given all that comes before."""
    asked = [found for chat in chats if (found := _question(saved, chat, max_tokens))]
    complete_together(saved, [completion for _, _, completion in asked])
    return [_scored(*one) for one in asked]
