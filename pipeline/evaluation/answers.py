"""A model's outputs on held-out chats: their loss, and its greedy answers with their exact match and token F1."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import regex

from pipeline.config.answers import AnswerKind
from pipeline.config.metrics import ANSWERS, CHAT_LOSSES
from pipeline.data.answers.copied_values import UNSPACED
from pipeline.data.batches import PackedChats
from pipeline.data.chats.jobs import HELD_OUT, read_chats
from pipeline.evaluation.held_out import HeldOut
from pipeline.evaluation.likelihood import sequence_losses
from pipeline.evaluation.packed_chats import validation_digests
from pipeline.evaluation.scoring import Outputs, OutputsByKind, identify
from pipeline.evaluation.uncertainty import Estimate, mean, seeded_sample
from pipeline.generation.prediction import is_right
from pipeline.generation.sampling import LogProbs, Sampling
from pipeline.generation.text import Completion, chat_prompt, complete_together, content_of
from pipeline.models.folders import SavedModel
from pipeline.tokenization.base import TokenIds, Tokenizer, token_ids_of
from pipeline.tokenization.chat import Chat, Message, is_trained, message_pieces, render_parts
from pipeline.tokenization.jinja import RefusedChatError

# Unlike that of `re`, this `\w` includes combining marks.
WORD = regex.compile(rf"[\w&&[{UNSPACED}]]\p{{M}}*|[\w--[{UNSPACED}]]+", regex.VERSION1)
ANSWER_ROOM = 2
"""An answer may be this many times as long as its reference. At 1, half of all good answers would be cut off."""


@dataclass(frozen=True)
class Answer:
    """The model's greedy answer to one turn of a held-out chat."""

    context: Chat
    """The chat up to that turn."""
    reference: str
    completion: Completion

    @property
    def prompt(self) -> str:
        """The last message before the answer."""
        return self.context["messages"][-1]["content"]

    @property
    def kind(self) -> AnswerKind:
        return self.completion.answers.kind

    @cached_property
    def confidence(self) -> float:
        return round(self.completion.confidence, 4)

    @cached_property
    def text(self) -> str:
        """What the model wrote, without its reasoning."""
        return self.completion.after_reasoning

    @property
    def ended(self) -> bool:
        """Whether the model ended it with an EOS token, before the limit."""
        return self.completion.finished

    @cached_property
    def is_exact(self) -> bool:
        return self.ended and is_right(self.text, self.reference, self.completion.answers)

    def as_prediction(self) -> dict[str, Any]:
        """Its line in `predictions.jsonl`."""
        texts = {"prompt": self.prompt, "reference": self.reference, "prediction": self.text.strip()}
        return texts | {"confidence": self.confidence, "correct": self.is_exact}

    def as_sample(self) -> dict[str, Any]:
        """Its entry in `samples.json`."""
        return {
            "prompt": self.prompt,
            "reference": self.reference,
            "answer": self.text,
            "exact": self.is_exact,
            "f1": token_f1(self.text, self.reference),
            "ended": self.ended,
        }


def exact_match(text: str, reference: str) -> bool:
    """Only white space around an answer is ignored."""
    return text.strip() == reference.strip()


def token_f1(text: str, reference: str) -> float:
    """F1 over lower-case words, without punctuation. In a script without spaces it is over characters."""
    words = Counter(WORD.findall(text.casefold()))
    reference_words = Counter(WORD.findall(reference.casefold()))
    if not words or not reference_words:
        return float(exact_match(text, reference))
    return 2 * (words & reference_words).total() / (words.total() + reference_words.total())


def exact_match_rate(answers: Sequence[Answer]) -> Estimate:
    return mean(answer.is_exact for answer in answers)


def mean_token_f1(answers: Sequence[Answer]) -> Estimate:
    return mean(token_f1(answer.text, answer.reference) for answer in answers)


def eos_rate(answers: Sequence[Answer]) -> Estimate:
    return mean(answer.ended for answer in answers)


def before_eos(tokenizer: Tokenizer, token_ids: TokenIds) -> TokenIds:
    stops = np.flatnonzero(np.isin(token_ids_of(token_ids), tokenizer.stop_ids(chat=True)))
    return token_ids[: stops.min(initial=len(token_ids))]


def _reference_ids(tokenizer: Tokenizer, chat: Chat, turn: int, *, include_reasoning: bool) -> TokenIds:
    """The answer at `turn` as the model should write it, without its EOS token."""
    earlier: list[Message] = [{**message, "weight": 0} for message in chat["messages"][:turn]]
    only_this_turn: Chat = {**chat, "messages": [*earlier, chat["messages"][turn]]}
    [rendered] = render_parts(tokenizer, only_this_turn, include_reasoning=include_reasoning)
    return before_eos(tokenizer, rendered.tokens[rendered.trained])


def _pending_answer(saved: SavedModel, chat: Chat, max_tokens: int) -> Answer | None:
    """The answer to the chat's last trained turn that fits the model's context. It has yet to be generated."""
    tokenizer = saved.tokenizer
    answers = saved.answers
    include_reasoning = bool(saved.training.chat and saved.training.chat.include_reasoning)
    for turn in reversed([index for index, message in enumerate(chat["messages"]) if index and is_trained(message)]):
        context: Chat = {**chat, "messages": chat["messages"][:turn]}
        try:
            reference_ids = _reference_ids(tokenizer, chat, turn, include_reasoning=include_reasoning)
        except RefusedChatError:  # Such chats were counted when they were packed.
            return None
        prompt = chat_prompt(saved, context)
        if len(prompt) + len(reference_ids) <= saved.model.settings.max_seq_len:
            # Labels and JSON get the limit that they have in `predict`, which knows no reference.
            limit = (
                answers.max_tokens if answers.is_structured else max(max_tokens, ANSWER_ROOM * len(reference_ids) + 1)
            )
            plain = "".join(message_pieces(chat["messages"][turn]))
            reference = content_of(tokenizer, reference_ids, prompt) if tokenizer.template else plain
            return Answer(context, reference, Completion(saved, prompt, Sampling(limit), answers, LogProbs()))
    return None


def answer_chats(saved: SavedModel, chats: Iterable[Chat], max_tokens: int) -> list[Answer]:
    """The model answers each chat's last trained turn that fits its context, given all that comes before."""
    answers = [answer for chat in chats if (answer := _pending_answer(saved, chat, max_tokens))]
    complete_together(saved, [answer.completion for answer in answers])
    return answers


def chat_outputs(
    saved: SavedModel, held_out: HeldOut, count: int, max_answers: int | None, max_tokens: int
) -> OutputsByKind:
    """The loss on all `count` validation chats, and the answers to a seeded sample of `max_answers` chats.

    The answers are to the test chats, if there are any.
    """
    outputs: OutputsByKind = {}
    chats: list[Chat] = []
    if folder := held_out.chats:
        chats = read_chats(folder / HELD_OUT)
        losses = sequence_losses(saved.model, PackedChats.of(folder, "val"))
        # The prompts count as text where there is text, so that runs with different system prompts compare.
        same_targets = identify(chats, validation_digests(folder, with_prompts=not chats))
        details = {"chat_tokens": sum(loss.tokens for loss in losses)}
        outputs[CHAT_LOSSES] = Outputs(losses, same_targets, count, details=details)
    chats = held_out.test_chats() or chats
    if answers := answer_chats(saved, (chats[index] for index in seeded_sample(len(chats), max_answers)), max_tokens):
        same_questions = identify([(answer.context, answer.reference) for answer in answers], max_tokens)
        outputs[ANSWERS] = Outputs(
            answers, same_questions, len(answers), len(chats), {"answered": "test" if held_out.tests else "validation"}
        )
    return outputs
