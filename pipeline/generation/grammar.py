"""A stack machine over bytes that tracks (), [], {}, double quotes with their escapes, and code fences."""

from typing import NamedTuple

QUOTE, BACKSLASH, TICK = b'"\\`'
OPENER_OF = dict(zip(b")]}", b"([{", strict=True))
SYNTAX = b'()[]{}"\\`'
FENCE_TICKS = 3


class Syntax(NamedTuple):
    open: bytes = b""
    """One byte per open item, the innermost last. A backtick stands for a fence."""
    escaped: bool = False
    ticks: int = 0

    @property
    def owed(self) -> int:
        """The one-byte tokens that it takes to close everything."""
        begun = self.ticks if self.open.endswith(b"`") else 0
        return len(self.open) + (FENCE_TICKS - 1) * self.open.count(TICK) - begun + self.escaped


class Reading(NamedTuple):
    after: Syntax
    wrong: bool
    """Something closed what was not the innermost item. The machine passed over it."""
    closed_top: bool
    deepest: int


def read(syntax: Syntax, text: bytes) -> Reading:
    stack, escaped, ticks = bytearray(syntax.open), syntax.escaped, syntax.ticks
    wrong, shallowest, deepest = False, len(stack), len(stack)
    for byte in text:
        top = stack[-1] if stack else None
        if top == QUOTE:
            if byte == QUOTE and not escaped:
                stack.pop()
            escaped = byte == BACKSLASH and not escaped
        else:
            ticks = ticks + 1 if byte == TICK else 0
            fence, ticks = ticks == FENCE_TICKS, ticks % FENCE_TICKS
            if byte in b'([{"' or (fence and TICK not in stack):
                stack.append(byte)
            elif (fence or byte in OPENER_OF) and top == OPENER_OF.get(byte, TICK):
                stack.pop()
            elif fence or byte in OPENER_OF:
                wrong = True
        shallowest, deepest = min(shallowest, len(stack)), max(deepest, len(stack))
    return Reading(Syntax(bytes(stack), escaped, ticks), wrong, shallowest < len(syntax.open), deepest)
