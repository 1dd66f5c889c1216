"""Writes a `ChatLayout` as a Go template, which is what Ollama runs.

Each line is an action that trims the white space before it, so only quoted text reaches the prompt.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from pipeline.export.chat_layout import END, START, SYSTEM, TOOLS, ChatLayout, GapContext
from pipeline.tokenization.transformers_files import ESCAPE

CONDITIONS = ("$instructed", "$.Tools", "eq $index $last")
"""The Go condition for each field of `GapContext`."""
# Go's templates can neither trim, replace nor add. `slice $text 1` drops a byte, so its length is the last index.
TRIMMING = r"""
define "{method}"
$text := .
range len .
if eq (slice $text 0 1) " " "\n" "\r" "\t"
$text = slice $text 1{at_the_end}
else
break
end
end
template "text" $text
end
"""
AT_THE_END = {
    "strip": r"""
else if eq (slice $text (len (slice $text 1))) " " "\n" "\r" "\t"
$text = slice $text 0 (len (slice $text 1))""",
    "lstrip": "",
}
# Python puts a space after each comma and colon, and the model was trained on that.
SPACED = r"""
define "spaced"
$text := json .
$quoted := false
$escaped := false
range $at := len $text
$byte := slice (slice $text $at) 0 1
$byte
if $escaped
$escaped = false
else if eq $byte "\\"
$escaped = true
else if eq $byte "\""
$quoted = not $quoted
else if and (not $quoted) (eq $byte "," ":")
" "
end
end
end
"""
# Ollama would write a tool's keys in another order than the model was trained on.
TOOL = r"""
define "tool"
"{\"type\": "
json .Type
", \"function\": {\"name\": "
json .Function.Name
", \"description\": "
json .Function.Description
", \"parameters\": {\"type\": "
json .Function.Parameters.Type
", \"properties\": "
template "spaced" .Function.Parameters.Properties
with .Function.Parameters.Required
", \"required\": "
template "spaced" .
end
"}}}"
end
"""
SCAN_MESSAGES = """
$instructed := false
$last := 0
range $index, $message := .Messages
if eq .Role "system"
$instructed = true
else if eq .Role "user"
$last = $index
end
end
"""


def quoted(text: str) -> str:
    """A Go string literal that survives a Modelfile: it has only printable characters, and no three quotes in a row."""
    simple = {"\n": r"\n", '"': r"\"", "\\": r"\\"}
    return '"' + "".join(simple.get(c) or (c if c.isprintable() else rf"\U{ord(c):08x}") for c in text) + '"'


def _escaping(markers: Iterable[str]) -> Iterator[str]:
    """Defines the template `text`, which escapes special tokens with a noncharacter, as our Jinja template does."""
    markers = sorted(
        (marker for marker in markers if len(marker) > 1 and marker[0].isascii()), key=lambda m: (len(m), m)
    )
    yield 'define "text"'
    if not markers:
        yield from (".", "end")
        return
    yield from ("$text := .", "range $at := len .", "$rest := slice $text $at", "slice $rest 0 1")
    yield f"if eq (slice $rest 0 1) {' '.join(map(quoted, sorted({marker[0] for marker in markers})))}"
    tests = [
        f'(eq (printf "%.{length}s" $rest) {" ".join(map(quoted, same))})' for length, same in groupby(markers, len)
    ]
    yield from (f"if or {' '.join(tests)}", quoted(ESCAPE), "end", "end", "end", "end")


def _text(layout: ChatLayout, role: str, value: str) -> str:
    return f'template "{layout.trimmed.get(role, "text")}" {value}'


def _gap(layout: ChatLayout, gap: str) -> Iterator[str]:
    for part in filter(None, re.split(f"({SYSTEM}|{TOOLS})", gap)):
        if part == SYSTEM:
            yield _text(layout, "system", "$.System")
        elif part == TOOLS:
            separator = quoted(layout.tool_separator or "")
            yield from ("range $number, $tool := $.Tools", "if $number", separator, "end", 'template "tool" .', "end")
        else:
            yield quoted(part)


def _choice(layout: ChatLayout, cases: dict[GapContext, str], field: int = 0) -> list[str]:
    """The actions that choose a gap's text. They test only the conditions that it depends on."""
    if len(set(cases.values())) == 1:
        return list(_gap(layout, next(iter(cases.values()))))
    sides = [{case: gap for case, gap in cases.items() if case[field] == wanted} for wanted in (True, False)]
    choices = [_choice(layout, side, field + 1) for side in sides if side]
    if choices[0] == choices[-1]:
        return choices[0]
    return [f"if {CONDITIONS[field]}", *choices[0], "else", *choices[1], "end"]


def _before(layout: ChatLayout, kind: str) -> Iterator[str]:
    """The actions that write the gap before a piece of this kind."""
    befores: dict[tuple[str, ...], list[str]] = {}
    for (before, after), cases in layout.gaps.items():
        if after == kind:
            befores.setdefault(tuple(_choice(layout, cases)), []).append(before)
    for number, (actions, kinds) in enumerate(befores.items()):
        yield f"{'else if' if number else 'if'} eq $before {' '.join(map(quoted, kinds))}"
        yield from actions
    yield from ("end", f"$before = {quoted(kind)}")


def _messages(layout: ChatLayout) -> Iterator[str]:
    """The loop over the messages.

    Ollama drops the oldest messages when the context is full, so an answer or a tool's result may come first.
    """
    tools = layout.tool_separator is not None
    started = f"(ne $before {quoted(START)})"
    yield from (f"$before := {quoted(START)}", "range $index, $message := .Messages", 'if eq .Role "user"')
    yield from (*_before(layout, "user"), _text(layout, "user", ".Content"))
    may_start = (START, "assistant") in layout.gaps
    yield f'else if and (eq .Role "assistant") {"(or .Content " + started + ")" if may_start else started}'
    answer = [*_before(layout, "assistant"), _text(layout, "assistant", ".Content")]
    if tools:
        yield from ("if or .Content (not $message.ToolCalls)", *answer, "end", "range .ToolCalls")
        yield from (*_before(layout, "name"), 'template "text" .Function.Name')
        yield from (*_before(layout, "arguments"), 'template "spaced" .Function.Arguments', "end")
        yield f'else if and (eq .Role "tool") {started}'
        yield from (*_before(layout, "tool"), _text(layout, "tool", ".Content"))
    else:
        yield from answer
    yield from ("end", "end", *list(_before(layout, END))[:-1])


def _is_bare(text: str) -> bool:
    """Whether the text can stand in a template without quotes."""
    return text.isprintable() and not set(text) & set('{}"')


def _parser_hints(layout: ChatLayout) -> Iterator[str]:
    """Dead branches from whose text Ollama learns how to parse tool calls and reasoning out of an answer."""
    if layout.tool_separator is not None:
        tag = next(iter(layout.gaps["assistant", "name"].values())).partition("{")[0].strip()
        if tag and _is_bare(tag):
            yield f"if and false .ToolCalls }}}}{tag}{{{{ end"
    if layout.thinking and all(map(_is_bare, layout.thinking)):
        opening, closing = layout.thinking
        yield from ("range .Messages", f"if false }}}}{opening}{{{{ .Thinking }}}}{closing}{{{{ end", "end")


def _indented(actions: Sequence[str]) -> Iterator[str]:
    depth = 0
    for action in actions:
        word = action.split()[0]
        depth -= word in ("else", "end")
        yield f"{'  ' * depth}{{{{- {action} }}}}"
        depth += word in ("define", "if", "range", "with", "else") and not action.endswith("{{ end")


def plain_template(start: str) -> str:
    """The template of a base model: the prompt after the token `start`."""
    return (f"{{{{ {quoted(start)} }}}}" if start else "") + "{{ .Prompt }}"


def go_template(layout: ChatLayout, markers: Iterable[str]) -> str:
    """The whole template. The special tokens `markers` are escaped wherever a message's text contains them."""
    methods = sorted(set(layout.trimmed.values()))
    helpers = "".join(TRIMMING.format(method=method, at_the_end=AT_THE_END[method]) for method in methods)
    if layout.tool_separator is not None:
        helpers += SPACED + TOOL
    actions = [
        *SCAN_MESSAGES.splitlines(),
        *_messages(layout),
        *_parser_hints(layout),
        *_escaping(markers),
        *helpers.splitlines(),
    ]
    return "\n".join(_indented(list(filter(None, actions))))
