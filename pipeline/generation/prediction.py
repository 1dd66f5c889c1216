"""Predictions: a model's greedy answers with their confidence, as `predict`, evaluation and calibration get them."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NotRequired, TypedDict

from pipeline.config.answers import AnswerFormat
from pipeline.data.answers.json_values import same_json
from pipeline.generation.confidence import fit_calibration
from pipeline.generation.sampling import LogProbs, Sampling
from pipeline.generation.text import Completion, chat_prompt, complete_together
from pipeline.models.folders import SavedModel
from pipeline.tokenization.chat import Chat, is_trained
from pipeline.tokenization.jinja import RefusedChatError

CHUNK = 1024
"""How many chats are held at a time. Those of a chunk are sorted into batches by their length."""


class Prediction(TypedDict):
    prediction: str | None
    confidence: float | None
    error: NotRequired[str]
    """Why there is no prediction."""


def unanswered(reason: str) -> Prediction:
    return {"prediction": None, "confidence": None, "error": reason}


def pending_prediction(saved: SavedModel, chat: Chat) -> Completion | str:
    """The completion that has yet to be generated, or else the reason why the chat cannot be answered."""
    if not any(message["content"].strip() for message in chat["messages"] if message["role"] != "system"):
        return "the input is empty"
    try:
        prompt = chat_prompt(saved, chat)
    except RefusedChatError as error:
        return str(error)
    if len(prompt) >= (longest := saved.model.settings.max_seq_len):
        return f"the input has {len(prompt):,} tokens, and the model takes fewer than {longest:,}"
    answers = saved.answers
    return Completion(saved, prompt, Sampling(answers.max_tokens), answers, LogProbs())


def predict(saved: SavedModel, chats: Iterable[Chat | str]) -> Iterator[Prediction]:
    """One prediction for each chat, in order. In place of a chat there may be the reason why a row has none."""
    remaining = iter(chats)
    while chunk := list(itertools.islice(remaining, CHUNK)):
        pending = [chat if isinstance(chat, str) else pending_prediction(saved, chat) for chat in chunk]
        complete_together(saved, [one for one in pending if isinstance(one, Completion)])
        for one in pending:
            if isinstance(one, str):
                yield unanswered(one)
            else:
                yield {"prediction": one.after_reasoning.strip(), "confidence": round(one.confidence, 4)}


def is_right(text: str, reference: str, answers: AnswerFormat) -> bool:
    """White space around an answer doesn't count, nor does the order of keys in JSON."""
    return same_json(text, reference) if answers.kind == "json" else text.strip() == reference.strip()


def calibrated(saved: SavedModel, chats: Iterable[Chat]) -> AnswerFormat:
    """The model's format, with its confidence calibrated on the last answers of these validation chats."""
    answers = saved.answers
    asked = []
    for chat in chats:
        *context, last = chat["messages"]
        if is_trained(last) and isinstance(one := pending_prediction(saved, {**chat, "messages": context}), Completion):
            asked.append((one, last["content"]))
    complete_together(saved, [completion for completion, _ in asked])
    log_probabilities = [sum(completion.log_probs.chosen) for completion, _ in asked if completion.log_probs]
    are_right = [is_right(completion.after_reasoning, reference, answers) for completion, reference in asked]
    return replace(answers, calibration=fit_calibration(log_probabilities, are_right))
