"""Changes to a Jinja chat template, after which llama-server writes the prompts that the model was trained on."""

import json
import re
from collections.abc import Iterable, Mapping

from pipeline.tokenization.transformers_files import ESCAPE

# What a template may read of a message that is not the assistant's, besides its role and content.
OTHER_KEYS = ("name", "tool_call_id")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _replacing(pairs: Iterable[tuple[str, str]]) -> str:
    return "".join(f" | replace({_literal(old)}, {_literal(new)})" for old, new in pairs)


def completion_template(start: str) -> str:
    """The template of a base model: the messages' plain text after the token `start`."""
    return f"{{{{- {_literal(start)} -}}}}{{%- for message in messages -%}}{{{{- message.content -}}}}{{%- endfor -%}}"


def with_own_variable(template: str, name: str) -> str:
    """Renames a variable to `own_NAME`, because llama-server sets some that `transformers` leaves unset."""
    return re.sub(rf"\b{name}\b", f"own_{name}", template)


def with_variables(template: str, tokens: Mapping[str, str]) -> str:
    """Defines what `transformers` defines and llama.cpp doesn't: `tools` as none, and tokens such as `pad_token`."""
    header = "{%- set tools = tools | default(none) -%}" if re.search(r"\btools is (not )?none", template) else ""
    for name, token in tokens.items():
        if re.search(rf"\b{name}\b", template):
            header += f"{{%- set {name} = {_literal(token)} -%}}"
    return header + template


def without_spaces(template: str, markers: Iterable[str]) -> str:
    """Drops the space after each marker."""
    filters = _replacing((f"{marker} ", marker) for marker in sorted(markers))
    body = template.removesuffix("\n")
    return f"{{% set whole_chat %}}\n{body}{{% endset %}}{{{{ whole_chat{filters} }}}}"


def with_plain_messages(template: str, markers: Iterable[str], *, system: bool, lstrip: bool) -> str:
    """Escapes the special tokens `markers` in messages, so that a user cannot inject them.

    With `lstrip`, white space at the start of a message is dropped. The assistant's messages stay as they are, because
    they have many keys and llama.cpp's Jinja cannot copy a message. System messages are read only if `system` is set,
    because llama.cpp concludes that a template supports them if it reads one.
    """
    roles = ["user", "tool", "system"] if system else ["user", "tool"]
    filters = _replacing((marker, marker[0] + ESCAPE + marker[1:]) for marker in sorted(markers))
    others = "".join(f', "{key}": message.{key}' for key in OTHER_KEYS if re.search(rf"\b{key}\b", template))
    statements = (
        "set plain_chat = namespace(messages=[])",
        "for message in messages",
        f"set is_text = message.role in {json.dumps(roles)} and message.content is string",
        f"set plain_text = (message.content{'.lstrip()' if lstrip else ''}{filters}) if is_text else none",
        "if is_text and plain_text != message.content",
        f'set plain_chat.messages = plain_chat.messages + [{{"role": message.role, "content": plain_text{others}}}]',
        "else",
        "set plain_chat.messages = plain_chat.messages + [message]",
        "endif",
        "endfor",
    )
    header = "".join(f"{{%- {statement} -%}}\n" for statement in statements)
    return f"{header}{{% set messages = plain_chat.messages %}}\n{template}"
