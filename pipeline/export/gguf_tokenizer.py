"""A saved tokenizer as a server gets it: the vocabulary, the tokens that start and end a text, and the template."""

import json
import re
from pathlib import Path
from typing import Any

import gguf

from pipeline.errors import UserError
from pipeline.export.gguf_vocabulary import Vocabulary
from pipeline.store.atomic import read_json
from pipeline.tokenization.base import ChatStyle, load_tokenizer
from pipeline.tokenization.chat import Chat, Message, render_prompt
from pipeline.tokenization.jinja import Jinja

TODAY = re.compile(r"\bdate_string\b")
GREETING = [Message(role="user", content="Hello there")]
TURNS = [*GREETING, Message(role="assistant", content="Good day."), Message(role="user", content="Who are you?")]
PADDED = [Message(role="user", content=" Hello there\n")]
Keys = gguf.Keys.Tokenizer


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class ServedTokenizer:
    def __init__(self, folder: Path, chat: ChatStyle | None, model_ids: int = 0) -> None:
        if not (folder / "tokenizer.json").is_file():
            raise UserError("export: llama.cpp needs a tokenizer that has a tokenizer.json, such as the default")
        self._tokenizer = load_tokenizer(folder)
        self.chat = chat
        size = max(model_ids, self._tokenizer.vocab_size)
        description = read_json(folder / "tokenizer.json")
        self.vocabulary = Vocabulary(description, size)
        config = read_json(folder / "tokenizer_config.json")
        self._names = {key: token for key, token in config.items() if key.endswith("_token") and isinstance(token, str)}
        self.stops = self._tokenizer.stop_ids(chat=chat is not None)
        lead = self._tokenizer.lead().tolist()
        named = self.vocabulary.ids.get(self._names.get("bos_token", ""), self._tokenizer.end_of_text)
        self._bos: int = lead[0] if lead else named
        # A server puts the BOS before chats too, and takes it out of what the template wrote.
        self._adds_bos = bool(lead) and (chat is None or self.prompt_ids(Chat(messages=GREETING))[:1] == lead)
        template = self._with_names((folder / "chat_template.jinja").read_text(encoding="utf-8"))
        self.template = template
        # llama.cpp puts a space after every marker, or not even before the text. `transformers` mostly puts one only
        # there. Chats matter most, and both are right where the template itself has those spaces and can drop them.
        if chat and self.vocabulary.space_prefix and not self._agrees(TURNS):
            self.template = self._without_spaces(template)
            if not self._agrees(TURNS):
                self.template = template
                self.vocabulary = Vocabulary(description, size, space_prefix=False)

    def _without_spaces(self, template: str) -> str:
        """One with tools stays as it is, since llama-server learns from it how a call is spelled."""
        if "tools" in template:
            return template
        ids = self.prompt_ids(Chat(messages=TURNS))
        markers = sorted({self.vocabulary.tokens[index] for index in ids if self.vocabulary.is_marker(index)})
        filters = "".join(f" | replace({_literal(marker + ' ')}, {_literal(marker)})" for marker in markers)
        body = template.removesuffix("\n")
        return f"{{% set whole_chat %}}\n{body}{{% endset %}}{{{{ whole_chat{filters} }}}}"

    def _with_names(self, template: str) -> str:
        """Unlike `transformers`, llama.cpp defines `date_string`, but not absent `tools` or most tokens' names."""
        template = TODAY.sub(r"own_\g<0>", template)
        known = {"bos_token": self._bos, "eos_token": self._ends[0]}
        header = "{%- set tools = tools | default(none) -%}" if re.search(r"\btools is (not )?none", template) else ""
        for name, token in (dict.fromkeys(known, "") | self._names).items():
            if re.search(rf"\b{name}\b", template) and known.get(name) != self.vocabulary.ids.get(token):
                header += f"{{%- set {name} = {_literal(token)} -%}}"
        return header + template

    @property
    def _ends(self) -> list[int]:
        """The stops, with the tokenizer's own `eos_token` first."""
        return sorted(self.stops, key=lambda stop: self.vocabulary.tokens[stop] != self._names.get("eos_token"))

    def prompt_ids(self, chat: Chat) -> list[int]:
        return list(render_prompt(self._tokenizer, chat).tolist())

    def prompt_text(self, chat: Chat) -> str:
        """What a server has to tokenize to get those ids."""
        return self.vocabulary.spell(self.prompt_ids(chat)[int(self._adds_bos) :])

    @property
    def document_start(self) -> str:
        """What a server has to put before a text that is to be continued."""
        return "" if self._adds_bos else self.vocabulary.tokens[self._tokenizer.end_of_text]

    def served_ids(self, text: str) -> list[int]:
        return [self._bos] * self._adds_bos + self.vocabulary.encode(text)

    def rendered(self, messages: list[Message], *, prompt: bool) -> str:
        """By the Jinja template."""
        text = Jinja(self.template, self._names).text(Chat(messages=messages), len(messages), prompt=prompt)
        return text.removeprefix(self.vocabulary.tokens[self._bos]) if self._adds_bos else text

    def _agrees(self, messages: list[Message]) -> bool:
        return self.served_ids(self.rendered(messages, prompt=True)) == self.prompt_ids(Chat(messages=messages))

    def caveats(self) -> list[str]:
        if self.chat and not self._agrees(TURNS):
            return ["llama-server gives a chat other ids than in training: it treats white space at markers otherwise."]
        if self.chat and not self._agrees(PADDED):
            return ["llama.cpp gives a message that starts or ends with white space other ids than in training."]
        return []

    def fields(self) -> dict[str, Any]:
        # llama.cpp takes three ends, and finds the usual ones by their spelling. Ollama reads the list, and takes a
        # fixed id for the end of a turn if there is none.
        ends = dict(zip((Keys.EOS_ID, Keys.EOT_ID, Keys.EOM_ID), self._ends, strict=False))
        ends.setdefault(Keys.EOT_ID, self._ends[0])
        return {
            **self.vocabulary.fields(),
            **ends,
            "tokenizer.ggml.eos_token_ids": self._ends,
            Keys.BOS_ID: self._bos,
            Keys.ADD_BOS: self._adds_bos,
            Keys.PAD_ID: self._tokenizer.end_of_text,
            Keys.CHAT_TEMPLATE: self.template,
        }
