"""The Python API: load a model, generate, chat and score. docs/using.md documents it as `snakelm`."""

import importlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, overload

from pipeline.config.foreign import importer_of
from pipeline.config.loading import changed_model
from pipeline.config.own_code import trusting
from pipeline.devices.finding import pick_device
from pipeline.errors import UserError
from pipeline.evaluation.text import score_texts
from pipeline.generation.conversation import Conversation
from pipeline.generation.prediction import Prediction, predict
from pipeline.generation.sampling import Sampling
from pipeline.generation.text import Completion, chat_prompt, complete_together, text_prompt
from pipeline.models.folders import SavedModel, load_model
from pipeline.models.native.decoding import decode_in, native_forward
from pipeline.models.native.weights import Matmul
from pipeline.store.jobs import STORE
from pipeline.store.runs import RUN_ID, find_run
from pipeline.tokenization.base import NO_TEXT
from pipeline.tokenization.chat import Chat, Message

__all__ = ["Conversation", "Model", "load"]

CHAT_HINT = (
    "This is a chat model, and the prompt is continued as plain text. To have it answered, pass chat=True. "
    "chat=False hides this hint."
)


def _asking(text: object) -> Chat | str:
    """A gap in a column of pandas is no text."""
    return Chat(messages=[Message(role="user", content=text)]) if isinstance(text, str) else "the input is not text"


class Model:
    """A loaded model. The methods that generate take the fields of `Sampling` as keywords, such as `temperature`."""

    def __init__(self, saved: SavedModel) -> None:
        self.saved = saved

    def completion(self, prompt: str, *, chat: bool | None = None, **sampling: Any) -> Completion:
        if chat is None and self.saved.training.chat:
            warnings.warn(CHAT_HINT, stacklevel=2)
        asked = Chat(messages=[Message(role="user", content=prompt)])
        tokens = chat_prompt(self.saved, asked) if chat else text_prompt(self.saved, prompt)
        return Completion(self.saved, tokens, Sampling(**sampling), self.saved.training.answers if chat else None)

    def stream(self, prompt: str, *, chat: bool | None = None, **sampling: Any) -> Iterator[str]:
        """Yields the continuation of the prompt in pieces. With `chat`, it yields the answer to the prompt."""
        return self.completion(prompt, chat=chat, **sampling).stream()

    @overload
    def generate(self, prompt: str, *, chat: bool | None = None, **sampling: Any) -> str: ...

    @overload
    def generate(self, prompt: Iterable[str], *, chat: bool | None = None, **sampling: Any) -> list[str]: ...

    def generate(self, prompt: str | Iterable[str], *, chat: bool | None = None, **sampling: Any) -> str | list[str]:
        """Several prompts are decoded in batches, and each gets the text that it would get alone."""
        if isinstance(prompt, str):
            return "".join(self.stream(prompt, chat=chat, **sampling))
        completions = [self.completion(one, chat=chat, **sampling) for one in prompt]
        complete_together(self.saved, completions)
        return [completion.shown for completion in completions]

    def predict(self, texts: str | Iterable[str]) -> list[Prediction]:
        """For each text, the greedy answer as `prediction`, and its `confidence`. Or None for both, and an `error`."""
        return list(predict(self.saved, map(_asking, [texts] if isinstance(texts, str) else texts)))

    def chat(self, system: str | None = None, **sampling: Any) -> Conversation:
        if not self.saved.tokenizer.has_text:
            raise UserError(NO_TEXT)
        return Conversation(self.saved, Sampling(**sampling), system)

    def score(self, texts: str | Iterable[str], seq_len: int | None = None) -> dict[str, Any]:
        """`bits_per_byte`, with the `bytes`, `documents` and `tokens` that it covers."""
        return score_texts(self.saved, [texts] if isinstance(texts, str) else texts, seq_len)


def _load_run(name: str, changes: Mapping[str, Any] | None) -> SavedModel:
    from pipeline.stages.planning.registry import the_pipeline
    from pipeline.training.unfinished import checkpoint_folder

    run = find_run(STORE, name)
    if run.finished:
        return load_model(run.entry.out / "model", changes)
    with checkpoint_folder(run, the_pipeline()) as folder:
        return load_model(folder, changes)


def load(
    name: str | os.PathLike[str],
    device: str = "auto",
    changes: Mapping[str, Any] | None = None,
    *,
    quantize: Literal["int8"] | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Loads a model folder of snakelm, `transformers` or tiny-agent, a stored run by its id, or a Hub model.

    `changes` replaces keys of the `model:` section, such as `{"grammar": {"mode": "balanced"}}`. With `quantize`,
    it decodes from 8-bit weights on a CPU. `score` always uses the saved weights.
    """
    if quantize not in (None, "int8"):
        raise UserError(f"quantize: expected int8, found {quantize}")
    place = pick_device(device)
    if quantize and place.type != "cpu":
        raise UserError(f"quantize: 8-bit decoding runs on a CPU, and the device is {place}. Choose the device cpu.")
    folder = Path(name).expanduser()
    with trusting(trust_remote_code):
        if RUN_ID.fullmatch(str(name)) and not folder.exists():
            saved = _load_run(str(name), changes)
        elif importer := importer_of(str(name)):
            saved = importlib.import_module(importer).adopt(str(folder), chats=False)[0]
            if place.type != "cpu" or not native_forward(saved.model):  # The kernels read 16 bits, and are exact.
                saved.model.float()
            saved.model.settings = changed_model(saved.model.settings, changes or {})
        else:
            saved = load_model(folder, changes, to_decode=place.type == "cpu")
    saved.model.to(place)
    if quantize:
        saved.model.requires_grad_(False)  # Only frozen weights are multiplied in 8 bits.
    decode_in(saved.model, Matmul(int8=bool(quantize)), is_final=True)
    return Model(saved)
