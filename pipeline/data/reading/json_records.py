"""JSON and JSON Lines, streamed. People mix up the two extensions, so the content tells which it is."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from pipeline.data.reading.records import MAX_NESTING, MAX_RECORD_CHARS, MalformedError, Record
from pipeline.data.reading.streams import BLOCK
from pipeline.errors import UserError

_SPACE = re.compile(r"\s*")
_WRAPPERS = ("data", "train", "records", "rows", "items", "examples", "documents", "chats")
_TOO_LONG = f"the record exceeds the limit of {MAX_RECORD_CHARS // 2**20} Mi characters"
_TOO_DEEP = f"the record is nested more than {MAX_NESTING} levels deep"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        twice = next(key for key, following in itertools.pairwise(keys) if key == following)
        raise MalformedError(f"the key '{twice}' stands twice in one object")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def _decode(text: str, start: int) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise MalformedError(_TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError as error:  # A number with thousands of digits.
        raise MalformedError(str(error)) from None
    if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            nested = [item for item in level if isinstance(item, dict | list)]
            level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
        if level:
            raise MalformedError(_TOO_DEEP)
    return value, end


def _syntax(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    return f"not valid JSON: {error.msg}, found {repr(found) if found else 'the end of the line'}"


def _parse_line(line: str) -> Any:
    if len(line) > MAX_RECORD_CHARS:
        return MalformedError(_TOO_LONG)
    try:
        value, end = _decode(line, len(line) - len(line.lstrip()))
    except json.JSONDecodeError as error:
        return MalformedError(_syntax(error))
    except MalformedError as error:
        return error
    return MalformedError(f"more follows the JSON value (column {end + 1})") if line[end:].strip() else value


def _read_lines(lines: Iterator[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line and not line.isspace():
            yield Record(f":{number}", _parse_line(line))
        while len(line) > MAX_RECORD_CHARS and not line.endswith("\n"):
            line = next(lines, "")  # noqa: PLW2901


class _Scanner:
    """JSON values from a window that slides over the lines."""

    def __init__(self, lines: Iterator[str], name: str) -> None:
        self._lines, self._name = lines, name
        self._text, self._at, self.line = "", 0, 1

    def _fill(self) -> bool:
        held, size, wanted = [self._text[self._at :]], 0, max(BLOCK, len(self._text) - self._at)
        while size < wanted and (line := next(self._lines, None)) is not None:
            held.append(line)
            size += len(line)
        self._text, self._at = "".join(held), 0
        return size > 0

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def fail(self, problem: str) -> UserError:
        """After a syntax error the next record cannot be found, so `on_error` cannot skip it."""
        return UserError(f"{self._name}:{self.line}: {problem}")

    def record(self) -> Record:
        self.peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                at_edge = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                line = self.line + self._text.count("\n", self._at, error.pos)
                if at_edge and len(self._text) - self._at > MAX_RECORD_CHARS:
                    raise self.fail(_TOO_LONG) from None
                if not (at_edge and self._fill()):
                    self.line = line
                    raise self.fail(_syntax(error)) from None
            except MalformedError as error:
                raise self.fail(str(error)) from None
            else:
                record = Record(f":{self.line}", value)
                self._advance(end)
                return record


def _read_values(lines: Iterator[str], name: str) -> Iterator[Record]:
    scanner = _Scanner(lines, name)
    while scanner.peek():
        if not scanner.take("["):
            yield scanner.record()
            continue
        while not scanner.take("]"):
            if not scanner.peek():
                raise scanner.fail("the file ends inside its list, so it was cut off")
            yield scanner.record()
            if not scanner.take(",") and scanner.peek() not in ("]", ""):
                raise scanner.fail("not valid JSON: expected a comma between two records")


def _unwrap(records: Iterator[Record]) -> Iterator[Record]:
    """A file that is one object such as `{"data": [...]}` stands for that list."""
    head = list(itertools.islice(records, 2))
    if len(head) == 1 and isinstance(head[0].value, dict):
        lists = {key: value for key, value in head[0].value.items() if isinstance(value, list)}
        if len(lists) == 1 and next(iter(lists)).lower() in _WRAPPERS:
            head = [Record(f" item {number}", item) for number, item in enumerate(next(iter(lists.values())), 1)]
    return itertools.chain(head, records)


def read_json(lines: Iterator[str], name: str, *, expect_lines: bool) -> Iterator[Record]:
    head, filled = [], []
    for line in lines:
        head.append(line)
        filled += [line] if line.strip() else []
        if len(filled) == 2 or len(line) > MAX_RECORD_CHARS:
            break
    whole = [not isinstance(_parse_line(line), MalformedError) for line in filled]
    if expect_lines:
        by_line = not filled or (filled[0].strip() not in ("[", "{") and (any(whole) or filled[0].lstrip()[0] != "["))
        by_line &= not (len(filled) == 1 and filled[0].lstrip()[0] == "[" and '"role"' not in filled[0][:20])
    else:
        by_line = len(filled) == 2 and whole[0]
    every_line = itertools.chain(head, lines)
    return _unwrap(_read_lines(every_line) if by_line else _read_values(every_line, name))
