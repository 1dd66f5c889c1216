"""A conversation with a chat model. It keeps the turns, and leaves out the oldest when the context is full."""

from collections.abc import Generator
from dataclasses import replace

from pipeline.errors import UserError
from pipeline.generation.sampling import Sampling
from pipeline.generation.text import Completion, chat_prompt
from pipeline.models.folders import SavedModel
from pipeline.tokenization.base import TokenIds
from pipeline.tokenization.chat import Chat, Message


class Conversation:
    def __init__(self, saved: SavedModel, sampling: Sampling, system: str | None = None) -> None:
        self._saved = saved
        self._sampling = sampling
        self._system = [Message(role="system", content=system)] if system else []
        self.messages: list[Message] = []
        """All turns so far, also those that no longer fit."""

    def reset(self) -> None:
        self.messages = []

    def _prompt(self, messages: list[Message]) -> TokenIds:
        """The latest turns that leave room for an answer."""
        longest = self._saved.model.settings.max_seq_len
        room = longest - min(self._sampling.max_tokens, longest // 2)
        fitting = None
        for first in range(len(messages) - 1, -1, -2):
            prompt = chat_prompt(self._saved, Chat(messages=self._system + messages[first:]))
            if fitting is not None and len(prompt) > room:
                break
            fitting = prompt
        if fitting is None or len(fitting) > longest:
            raise UserError(f"the message is too long: the model takes at most {longest} tokens")
        return fitting

    def stream(self, text: str) -> Generator[str, None, None]:
        """Yields the answer in pieces. If it is interrupted, the conversation keeps the part that was generated."""
        messages = [*self.messages, Message(role="user", content=text)]
        sampling = replace(self._sampling, seed=(self._sampling.seed + len(self.messages) // 2) % 2**63)
        answers = self._saved.answers
        # A model for labels or JSON has learnt to answer one message, and earlier ones would mislead it.
        context = messages[-1:] if answers.is_structured else messages
        completion = Completion(self._saved, self._prompt(context), sampling, answers)
        try:
            yield from completion.stream()
        finally:
            self.messages = [*messages, Message(role="assistant", content=completion.visible()[-1])]

    def say(self, text: str) -> str:
        return "".join(self.stream(text))
