"""A saved tokenizer as llama.cpp and Ollama get it: the vocabulary, the BOS and EOS tokens, and the chat template."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import gguf

from pipeline.errors import UserError
from pipeline.export import gguf_template
from pipeline.export.architectures.base import Architecture, OllamaRenderer
from pipeline.export.gguf_vocabulary import RSTRIP_NAME, GgufVocabulary
from pipeline.store.atomic import read_json
from pipeline.tokenization.base import ChatStyle, load_tokenizer
from pipeline.tokenization.chat import Chat, Message, render_prompt
from pipeline.tokenization.jinja import TemplateRenderer

GREETING = [Message(role="user", content="Hello there")]
TURNS = [*GREETING, Message(role="assistant", content="Good day."), Message(role="user", content="Who are you?")]
INSTRUCTED = [Message(role="system", content="Be brief."), *TURNS]
PADDED = [Message(role="user", content=" Hello there\n")]
Keys = gguf.Keys.Tokenizer


class ServedTokenizer:
    def __init__(self, folder: Path, chat: ChatStyle | None, architecture: Architecture, model_ids: int = 0) -> None:
        if not (folder / "tokenizer.json").is_file():
            raise UserError("export: llama.cpp needs a tokenizer that has a tokenizer.json, such as the default")
        self._tokenizer = load_tokenizer(folder)
        self.chat = chat
        self.architecture = architecture
        size = max(model_ids, self._tokenizer.vocab_size)
        description = read_json(folder / "tokenizer.json")
        words = set(self._tokenizer.added_words)
        for token in description["added_tokens"]:
            if token["id"] in words:  # Such as a user's labels. The servers hide special tokens in answers.
                token["special"] = False
        self.vocabulary = GgufVocabulary(description, size)
        config = read_json(folder / "tokenizer_config.json")
        self._names = {key: token for key, token in config.items() if key.endswith("_token") and isinstance(token, str)}
        self.stops = self._tokenizer.stop_ids(chat=chat is not None)
        lead = self._tokenizer.bos_ids().tolist()
        named = self.vocabulary.ids.get(self._names.get("bos_token", ""), self._tokenizer.end_of_text)
        self._bos: int = lead[0] if lead else named
        # A server that adds a BOS also adds it to chats, after removing any that the template wrote.
        self._adds_bos = bool(lead) and (chat is None or self.prompt_ids(Chat(messages=GREETING))[:1] == lead)
        self._adds_bos |= architecture.adds_bos
        # A base model's folder has a chat template too, which Ollama would prefer to the Modelfile's.
        self.template = gguf_template.completion_template(self.document_start)
        if chat:
            self.template = (folder / "chat_template.jinja").read_text(encoding="utf-8")
            self._fit_variables()
            self._fit_spaces(description, size)
        if chat and self._tokenizer.template:  # snakelm's own template already escapes special tokens.
            self._fit_messages()

    def _fit_variables(self) -> None:
        """Makes the template see the same variables in llama.cpp as in `transformers`."""
        known = {"bos_token": self._bos, "eos_token": self._eos_ids[0]}
        named = dict.fromkeys(known, "") | self._names
        unknown = {name: token for name, token in named.items() if known.get(name) != self.vocabulary.ids.get(token)}
        template = gguf_template.with_variables(gguf_template.with_own_variable(self.template, "date_string"), unknown)
        # The servers turn thinking on. In training, the template had its own default.
        thinking = "{%- set enable_thinking = true %}" + template
        if self._render(thinking, GREETING, prompt=True) != self._render(template, GREETING, prompt=True):
            template = gguf_template.with_own_variable(template, "enable_thinking")
        self.template = template

    def _fit_spaces(self, description: dict[str, Any], size: int) -> None:
        """Makes SentencePiece's prefix space agree between llama.cpp and `transformers`.

        llama.cpp adds a space at the start and after every special token, or none at all. `transformers` mostly adds
        one only at the start. If the template itself writes spaces after special tokens, they are removed, and both
        chats and plain text get the right ids. Otherwise the prefix space is turned off, since chats matter most.
        """
        if not self.vocabulary.space_prefix or self._agrees(self.template, TURNS):
            return
        ids = self.prompt_ids(Chat(messages=TURNS))
        markers = {self.vocabulary.tokens[index] for index in ids if self.vocabulary.is_marker(index)}
        unspaced = gguf_template.without_spaces(self.template, markers)
        # One with tools stays as it is, since llama-server learns from it how a call is spelled.
        if "tools" not in self.template and self._agrees(unspaced, TURNS):
            self.template = unspaced
        else:
            self.vocabulary = GgufVocabulary(description, size, space_prefix=False)

    def _fit_messages(self) -> None:
        """Escapes special tokens in messages, and strips the white space that `rstrip` tokens would drop."""
        plain = partial(gguf_template.with_plain_messages, self.template, self.markers(), system=self._takes_system)
        rstrips = not self._agrees(self.template, PADDED) and self._agrees(plain(lstrip=True), PADDED)
        self.template = plain(lstrip=rstrips)

    @property
    def _takes_system(self) -> bool:
        with suppress(UserError):
            return INSTRUCTED[0]["content"] in self.rendered(INSTRUCTED, prompt=True)
        return False

    def markers(self) -> set[str]:
        """The special tokens that the chat template uses. A vocabulary can have a thousand unused ones."""
        chat = Chat(messages=INSTRUCTED if self._takes_system else TURNS)
        used = {*self.served_ids(self.template), *self.prompt_ids(chat), *self.stops}
        return {self.vocabulary.tokens[index] for index in used if self.vocabulary.is_special(index)}

    @property
    def _eos_ids(self) -> list[int]:
        """The ids that stop generation, with the tokenizer's own `eos_token` first."""
        return sorted(self.stops, key=lambda stop: self.vocabulary.tokens[stop] != self._names.get("eos_token"))

    def prompt_ids(self, chat: Chat) -> list[int]:
        """The token ids of a prompt, as in training."""
        return list(render_prompt(self._tokenizer, chat).tolist())

    def prompt_text(self, chat: Chat) -> str:
        """The text that a server must tokenize to get `prompt_ids`."""
        return self.vocabulary.spell(self.prompt_ids(chat)[int(self._adds_bos) :])

    @property
    def document_start(self) -> str:
        """What a server has to put before a text that is to be continued."""
        return "" if self._adds_bos else self.vocabulary.tokens[self._tokenizer.end_of_text]

    def served_ids(self, text: str) -> list[int]:
        """The token ids that a server gets for a text."""
        return [self._bos] * self._adds_bos + self.vocabulary.encode(text)

    def _render(self, template: str, messages: list[Message], *, prompt: bool) -> str:
        text = TemplateRenderer(template, self._names).text(Chat(messages=messages), len(messages), prompt=prompt)
        return self._without_bos(text)

    def rendered(self, messages: list[Message], *, prompt: bool) -> str:
        """The messages as the exported Jinja template renders them."""
        return self._render(self.template, messages, prompt=prompt)

    def _without_bos(self, text: str) -> str:
        """Removes a leading BOS token if the server will add one."""
        return text.removeprefix(self.vocabulary.tokens[self._bos]) if self._adds_bos else text

    @property
    def renderer(self) -> OllamaRenderer | None:
        """Where Ollama uses only its built-in renderers: the one that matches the chat template, if any."""
        for renderer in self.architecture.ollama.renderers:
            prompt = renderer.prompt.format(GREETING[0]["content"])
            if self._without_bos(prompt) == self.rendered(GREETING, prompt=True):
                return renderer
        return None

    def _agrees(self, template: str, messages: list[Message]) -> bool:
        """Whether a server with this template gives the messages the token ids that they had in training."""
        served = self.served_ids(self._render(template, messages, prompt=True))
        return served == self.prompt_ids(Chat(messages=messages))

    def caveats(self) -> list[str]:
        if self.chat and not self._agrees(self.template, TURNS):
            return ["llama-server tokenizes chats differently from training: it adds a BOS, or changes white space."]
        if self.chat and not self._agrees(self.template, PADDED):
            return ["llama.cpp tokenizes a message that starts or ends with white space differently from training."]
        return []

    def fields(self) -> dict[str, Any]:
        # llama.cpp takes three EOS ids, and finds other common ones by their text. Ollama reads the list, and assumes
        # a fixed id for the end of a turn if none is given.
        eos_fields = dict(zip((Keys.EOS_ID, Keys.EOT_ID, Keys.EOM_ID), self._eos_ids, strict=False))
        eos_fields.setdefault(Keys.EOT_ID, self._eos_ids[0])
        # Ollama before 0.30 would add a second BOS. llama.cpp always adds one for these architectures.
        renders_bos = self.renderer and self.renderer.prompt.startswith(self.vocabulary.tokens[self._bos])
        return {
            gguf.Keys.General.NAME: f"snakelm {RSTRIP_NAME}" if self.vocabulary.rstrips_markers else "snakelm",
            **self.vocabulary.fields(self.architecture.pieces),
            **eos_fields,
            "tokenizer.ggml.eos_token_ids": self._eos_ids,
            Keys.BOS_ID: self._bos,
            Keys.ADD_BOS: self._adds_bos and not renders_bos,
            Keys.PAD_ID: self._tokenizer.end_of_text,
            Keys.CHAT_TEMPLATE: self.template,
        }
