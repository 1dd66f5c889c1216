"""The Modelfile from which `ollama create` makes a model of the GGUF file beside it."""

from collections.abc import Iterator

from pipeline.export.chat_layout import END, START, ChatLayout, find_layout
from pipeline.export.gguf_tokenizer import ServedTokenizer
from pipeline.export.go_template import go_template, plain_template
from pipeline.export.sampling import ServedSampling

# Ollama reserves the memory for the whole context at once, and many models allow 128k tokens.
DEFAULT_CONTEXT = 4096


class Modelfile:
    def __init__(self, tokenizer: ServedTokenizer) -> None:
        self._tokenizer = tokenizer
        self._ollama = tokenizer.architecture.ollama
        self._layout = find_layout(tokenizer) if tokenizer.chat and not self._ollama.renderers else None
        self._renderer = tokenizer.renderer

    @staticmethod
    def _covers_plain_chats(layout: ChatLayout) -> bool:
        return {(START, "user"), ("user", "assistant"), ("assistant", "user"), ("user", END)} <= layout.gaps.keys()

    def caveats(self) -> Iterator[str]:
        """Warnings about texts or chats that Ollama would tokenize differently from training."""
        pattern = self._tokenizer.vocabulary.pattern
        old_pattern = self._ollama.old_pattern
        if pattern == "qwen35" or (old_pattern and pattern != old_pattern):
            yield "Use Ollama 0.30 or newer: older ones split some text differently from this tokenizer."
        if self._ollama.renderers and not self._renderer:
            yield "Ollama has its own chat layout for this architecture, and this model has another. Use llama-server."
        if self._layout and not self._covers_plain_chats(self._layout):
            yield "The chat template cannot be written for Ollama. Write a TEMPLATE by hand, or use llama-server."
        elif self._layout and not self._layout.exact:
            yield "The Modelfile's template only approximates the chat template, so Ollama changes some prompts."

    def _limits(self, layout: ChatLayout) -> Iterator[str]:
        """Comments for the Modelfile on what its template cannot do."""
        if layout.takes_system:
            yield "All system messages are joined into one system prompt."
        else:
            yield "The chat template has no place for a system prompt, so one is left out."
        if layout.tool_separator is None:
            yield "This template has no tools. If the GGUF file's has, Ollama 0.30 and newer take that one instead."
        else:
            yield "In tools and earlier calls, Ollama sorts the arguments by name, and escapes <, > and &."
        yield "Reasoning of earlier turns is left out, and so are the chat template's switches, such as for thinking."

    def _template(self, layout: ChatLayout | None) -> Iterator[str]:
        if self._renderer:
            yield from (f"RENDERER {self._renderer.name}", f"PARSER {self._renderer.parser}")
        elif layout:
            if layout.default_system:
                yield from (f'SYSTEM """{layout.default_system}"""', "")
            yield f'TEMPLATE """{go_template(layout, self._tokenizer.markers())}"""'
        else:
            yield f'TEMPLATE """{plain_template(self._tokenizer.document_start)}"""'

    def text(self, gguf: str, context: int, sampling: ServedSampling, caveats: list[str]) -> str:
        """The Modelfile's content. `caveats` become comments at its top."""
        layout = self._layout if self._layout and self._covers_plain_chats(self._layout) else None
        notes = [*caveats, *(self._limits(layout) if layout else ())]
        lines = ["# ollama create NAME --file Modelfile", *(f"# {note}" for note in notes), "", f"FROM ./{gguf}", ""]
        parameters = {"num_ctx": context} | sampling.parameters(context)
        lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
        stops = [self._tokenizer.vocabulary.tokens[stop] for stop in self._tokenizer.stops]
        lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
        return "\n".join([*lines, "", *self._template(layout), ""])
