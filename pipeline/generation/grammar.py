"""A stack machine over bytes that tracks (), [], {}, double quotes with their escapes, and code fences."""

from typing import NamedTuple

QUOTE, BACKSLASH, BACKTICK = b'"\\`'
OPENER_OF = dict(zip(b")]}", b"([{", strict=True))
SYNTAX = b'()[]{}"\\`'
FENCE_LENGTH = 3


class SyntaxState(NamedTuple):
    open: bytes = b""
    """One byte for each open item, the innermost last. A backtick stands for a code fence."""
    escaped: bool = False
    """Whether the last byte was a backslash in a string."""
    backticks: int = 0
    """The backticks at the end of the text that are not yet a whole fence."""

    @property
    def tokens_to_close(self) -> int:
        """How many tokens of one byte it takes to close everything."""
        begun = self.backticks if self.open.endswith(b"`") else 0
        return len(self.open) + (FENCE_LENGTH - 1) * self.open.count(BACKTICK) - begun + self.escaped


class ScanResult(NamedTuple):
    after: SyntaxState
    mismatched: bool
    """Whether a byte tried to close something other than the innermost item. Such a byte is ignored."""
    closed_innermost: bool
    """Whether the text closed the item that was innermost before it."""
    max_depth: int


def scan(state: SyntaxState, text: bytes) -> ScanResult:
    stack = bytearray(state.open)
    escaped = state.escaped
    backticks = state.backticks
    mismatched = False
    min_depth = max_depth = len(stack)
    for byte in text:
        innermost = stack[-1] if stack else None
        if innermost == QUOTE:
            if byte == QUOTE and not escaped:
                stack.pop()
            escaped = byte == BACKSLASH and not escaped
        else:
            backticks = backticks + 1 if byte == BACKTICK else 0
            is_fence = backticks == FENCE_LENGTH
            backticks %= FENCE_LENGTH
            if byte in b'([{"' or (is_fence and BACKTICK not in stack):
                stack.append(byte)
            elif (is_fence or byte in OPENER_OF) and innermost == OPENER_OF.get(byte, BACKTICK):
                stack.pop()
            elif is_fence or byte in OPENER_OF:
                mismatched = True
        min_depth = min(min_depth, len(stack))
        max_depth = max(max_depth, len(stack))
    return ScanResult(SyntaxState(bytes(stack), escaped, backticks), mismatched, min_depth < len(state.open), max_depth)
