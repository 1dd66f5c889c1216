"""The one spelling in which a model for labels or JSON reads its prompts and learns its answers."""

import unicodedata

import regex

from pipeline.config.answers import AnswerFormat
from pipeline.data.answers.json_values import NOT_JSON, as_decoded, parse_answer
from pipeline.tokenization.chat import Chat, Message, is_trained

ODD_SPACE = regex.compile(r"(?! )\p{Zs}")


def spelled_answer(text: str, answers: AnswerFormat) -> str:
    """An answer as constrained decoding would write it, which is how the model must learn it."""
    if answers.schema is not None and (value := parse_answer(text)) is not NOT_JSON:
        return as_decoded(value, answers.schema)
    return text.strip() if answers.is_structured else text


def _spelled_message(message: Message, answers: AnswerFormat) -> Message:
    if is_trained(message):
        return message | {"content": spelled_answer(message["content"], answers)}
    if answers.kind == "label":  # JSON copies from its prompt, so there the prompt must stay as it is.
        return message | {"content": ODD_SPACE.sub(" ", unicodedata.normalize("NFC", message["content"]))}
    return message


def spelled_chat(chat: Chat, answers: AnswerFormat) -> Chat:
    """A prompt gets the same label however its accents are encoded, and with any kind of space."""
    if not answers.is_structured:
        return chat
    return {**chat, "messages": [_spelled_message(message, answers) for message in chat["messages"]]}
