"""The bodies of OpenAI's requests. A field that would change the answer and is not supported is refused."""

import secrets
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, model_validator

from pipeline.config.answers import AnswerFormat
from pipeline.config.data import as_list
from pipeline.generation.sampling import Sampling
from pipeline.tokenization.chat import Chat, Message

MOST_CHOICES = 128
MOST_LOGPROBS = 20
UNSUPPORTED = ("tools", "functions", "logit_bias", "frequency_penalty", "presence_penalty", "echo", "suffix", "audio")

Text = Annotated[str, Field(min_length=0)]
"""With a constraint, pydantic also refuses a string that is no valid Unicode."""
Alternatives = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]


class _Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        """Clients send null for a default."""
        return (
            {key: value for key, value in values.items() if value is not None} if isinstance(values, dict) else values
        )


class _StreamOptions(_Body):
    include_usage: bool = False


class Generation(_Body):
    """The fields that both endpoints take. `top_k` and `repetition_penalty` are as in vLLM and llama.cpp."""

    max_tokens: NonNegativeInt | None = None
    temperature: float | None = None
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    seed: int | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list), Field(max_length=16)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, values: Any) -> Any:
        for name in UNSUPPORTED:
            if isinstance(values, dict) and values.get(name):
                raise ValueError(f"{name} is not supported")
        return values

    def sampling(self, choice: int, *, max_tokens: int, temperature: float) -> Sampling:
        """The keywords are the defaults."""
        seed = secrets.randbits(63) if self.seed is None else (self.seed + choice) % 2**63
        return Sampling(
            max_tokens if self.max_tokens is None else self.max_tokens,
            temperature if self.temperature is None else self.temperature,
            seed,
            self.top_k,
            self.top_p,
            self.repetition_penalty,
        )


class _TextPart(_Body):
    type: Literal["text"]
    text: Text


class _Message(_Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | list[_TextPart] = ""

    def as_message(self) -> Message:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return Message(role="system" if self.role == "developer" else self.role, content=text)


class _JsonSchema(_Body):
    schema_: dict[str, Any] = Field({}, alias="schema")


class _ResponseFormat(_Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema = _JsonSchema()


class ChatRequest(Generation):
    messages: list[_Message] = Field(min_length=1)
    response_format: _ResponseFormat = _ResponseFormat()
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @model_validator(mode="before")
    @classmethod
    def _newer_name(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("max_completion_tokens") is not None:
            return values | {"max_tokens": values["max_completion_tokens"]}
        return values

    @property
    def chat(self) -> Chat:
        return Chat(messages=[message.as_message() for message in self.messages])

    def answer_format(self, own: AnswerFormat) -> AnswerFormat:
        """`own` is the model's. It holds unless the request asks for other JSON."""
        wanted = self.response_format
        if wanted.type == "text" or (wanted.type == "json_object" and own.kind == "json"):
            return own
        schema = wanted.json_schema.schema_ if wanted.type == "json_schema" else {"type": "object"}
        return own if schema == own.schema else AnswerFormat("json", schema=schema)


class CompletionRequest(Generation):
    prompt: Annotated[list[Text], BeforeValidator(as_list), Field(min_length=1, max_length=MOST_CHOICES)]
    logprobs: Alternatives | None = None
