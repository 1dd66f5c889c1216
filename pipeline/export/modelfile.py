"""The Modelfile from which `ollama create` makes a model of the GGUF file beside it."""

from collections.abc import Iterator

from pipeline.export.chat_layout import END, START, ChatLayout, find_layout
from pipeline.export.gguf_tokenizer import ServedTokenizer
from pipeline.export.go_template import go_template, plain_template

# Ollama reserves the memory for the whole context at once, and many models allow 128k tokens.
USUAL_CONTEXT = 4096
# As in `snakelm chat`. Ollama's own penalty of 1.1 counts against every word that an answer takes from the question.
SAMPLING = {"temperature": 0.7, "repeat_penalty": 1}


class Modelfile:
    def __init__(self, tokenizer: ServedTokenizer, architecture: str) -> None:
        """`architecture` is llama.cpp's name."""
        self._tokenizer = tokenizer
        self._architecture = architecture
        self._layout = find_layout(tokenizer) if tokenizer.chat else None

    @staticmethod
    def _is_whole(layout: ChatLayout) -> bool:
        return {(START, "user"), ("user", "assistant"), ("assistant", "user"), ("user", END)} <= layout.gaps.keys()

    def caveats(self) -> Iterator[str]:
        """Where a plain text or chat gets other ids in Ollama."""
        pattern = self._tokenizer.vocabulary.pattern
        if self._architecture == "qwen3" and pattern != "qwen2":
            yield "Ollama 0.24 splits the text of every qwen3 model by Qwen2's pattern, and this one has another."
        elif pattern == "qwen35":
            yield "Ollama 0.24 lacks this tokenizer's pattern, qwen35, and splits text otherwise."
        if self._layout and not self._is_whole(self._layout):
            yield "The chat template cannot be written for Ollama. Write a TEMPLATE by hand, or use llama-server."
        elif self._layout and not self._layout.exact:
            yield "The Modelfile's template only comes near the chat template, so Ollama gives some chats other ids."

    def _limits(self, layout: ChatLayout) -> Iterator[str]:
        if layout.takes_system:
            yield "All system messages are joined into one system prompt."
        else:
            yield "The chat template has no place for a system prompt, so one is left out."
        if layout.tool_separator is None:
            yield "Tools are not carried. llama-server has those that the chat template has."
        else:
            yield "In tools and earlier calls, Ollama sorts the arguments by name, and escapes <, > and &."
        yield "Reasoning of earlier turns is left out, and so are the chat template's switches, such as for thinking."

    def _markers(self, layout: ChatLayout) -> set[str]:
        """Those that mean something in a chat. A vocabulary can have a thousand spare ones."""
        vocabulary = self._tokenizer.vocabulary
        gaps = "".join(gap for cases in layout.gaps.values() for gap in cases.values())
        used = {*self._tokenizer.served_ids(gaps + self._tokenizer.template), *self._tokenizer.stops}
        return {vocabulary.tokens[index] for index in used if vocabulary.is_special(index)}

    def text(self, gguf: str, context: int, caveats: list[str]) -> str:
        """`caveats` are all that is known, of the network too."""
        layout = self._layout if self._layout and self._is_whole(self._layout) else None
        notes = [*caveats, *(self._limits(layout) if layout else ())]
        lines = ["# ollama create NAME --file Modelfile", *(f"# {note}" for note in notes), "", f"FROM ./{gguf}", ""]
        lines += [f"PARAMETER {name} {value}" for name, value in ({"num_ctx": context} | SAMPLING).items()]
        stops = [self._tokenizer.vocabulary.tokens[stop] for stop in self._tokenizer.stops]
        lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
        if layout and layout.default_system:
            lines += ["", f'SYSTEM """{layout.default_system}"""']
        template = (
            go_template(layout, self._markers(layout)) if layout else plain_template(self._tokenizer.document_start)
        )
        return "\n".join([*lines, "", f'TEMPLATE """{template}"""', ""])
