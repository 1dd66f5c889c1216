"""The records of a JSON document of any size, through ijson's streaming parser."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

import ijson

from pipeline.data.records import MAX_NESTING, MAX_RECORD_CHARS, Record
from pipeline.errors import MalformedError, UserError

SLICE = 2**16
TOO_LONG = f"the record exceeds the limit of {MAX_RECORD_CHARS // 2**20} Mi characters"
TOO_DEEP = f"the record is nested more than {MAX_NESTING} levels deep"
# The parser stops at the NaN and Infinity that Python writes, and hides or stops at a broken character.
# So these cross it in disguise, and cost no more than they do in JSON Lines.
_DISGUISES = {"NaN": "0E-78097078", "Infinity": "0E-73110102"}
_BROKEN = "\ufdef"
_BROKEN_CHARACTER = re.compile(r"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2}|[\ud800-\udfff])")
_CONTROL_CHARACTER = re.compile(r"[\0-\t\x0b-\x1f]")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')


def _with_escapes(string: re.Match[str]) -> str:
    """JSON Lines may have a raw tab in a string, and the parser of a whole document would refuse it."""
    return _CONTROL_CHARACTER.sub(lambda found: f"\\u{ord(found[0]):04x}", string[0])


def _disguised(line: str) -> bytes:
    if _CONTROL_CHARACTER.search(line.lstrip()):
        line = _STRING.sub(_with_escapes, line)
    for word, number in _DISGUISES.items():
        line = line.replace(word, number)
    if "\\ud" in line or "\\uD" in line or not line.isascii():
        line = _BROKEN_CHARACTER.sub(lambda found: _BROKEN if found[1] else found[0], line)
    return line.encode()


def _undisguised(value: Any) -> Any:
    if isinstance(value, str):
        for word, number in _DISGUISES.items():
            value = value.replace(number, word)
        return value.replace(_BROKEN, "\udcff")
    if isinstance(value, Decimal):
        return None if str(value).lstrip("-") in _DISGUISES.values() else float(value)
    return value


class _Document:
    def __init__(self, lines: Iterator[str], name: str) -> None:
        self._name = name
        self.line = 1
        self.events = self._parse(lines)
        self._unrecorded = 0
        self._repeated_key: str | None = None

    def _fail(self, problem: str) -> UserError:
        """The next record cannot be found then, so `on_error` cannot skip it."""
        return UserError(f"{self._name}:{self.line}: {problem}")

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            said = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            problem = said.partition("\n")[0].rpartition("error: ")[2].rstrip(".")
            cut = "the file ends inside a value, so it was cut off"
            raise self._fail(cut if "premature" in problem else f"not valid JSON: {problem}") from None

    def _parse(self, lines: Iterator[str]) -> Iterator[tuple[str, Any]]:
        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, multiple_values=True)
        size = SLICE
        with self._naming_faults():
            for line in lines:
                data = _disguised(line)
                at = 0
                while at < len(data):
                    parser.send(piece := data[at : at + size])
                    at += size
                    self._unrecorded += len(piece)
                    if self._unrecorded > 4 * MAX_RECORD_CHARS:
                        raise self._fail(TOO_LONG)
                    # The parser starts an unfinished string anew with each slice.
                    size = SLICE if events else max(size, 2 * len(piece))
                    yield from events
                    events.clear()
                self.line += line.endswith("\n")
            parser.close()
        yield from events

    def value(self, event: str, scalar: Any, depth: int = 0) -> Any:
        """The one that this event starts."""
        if depth > MAX_NESTING:
            raise self._fail(TOO_DEEP)
        if event == "start_array":
            return [self.value(*item, depth + 1) for item in self.until("end_array")]
        if event != "start_map":
            return _undisguised(scalar)
        members: dict[str, Any] = {}
        for _, key in self.until("end_map"):
            self.add(members, key, self.value(*next(self.events), depth + 1))
        return members

    def add(self, members: dict[str, Any], key: str, value: Any) -> None:
        key = _undisguised(key)
        if key in members:
            self._repeated_key = key
        members[key] = value

    def until(self, end: str) -> Iterator[tuple[str, Any]]:
        return iter(self.events.__next__, (end, None))

    def record(self, line: int, value: Any) -> Record:
        if self._repeated_key is not None:
            value = MalformedError(f"the key '{self._repeated_key}' stands twice in one object")
        self._repeated_key = None
        self._unrecorded = 0
        return Record(f":{line}", value)

    def items(self) -> Iterator[Record]:
        """The rest of a list."""
        for item in self.until("end_array"):
            yield self.record(self.line, self.value(*item))


def _object(
    document: _Document, wraps: Callable[[str, Any], bool], leave: Callable[[str, Any], None]
) -> Iterator[Record]:
    """It is one record, unless it wraps lists of them."""
    start = document.line
    members: dict[str, Any] = {}
    is_wrapper = False
    for _, key in document.until("end_map"):
        event, scalar = next(document.events)
        if event != "start_array":
            document.add(members, key, document.value(event, scalar, 1))
            continue
        items = []
        for item in document.until("end_array"):
            line = document.line
            items.append(document.value(*item, 2))
            if len(items) == 1 and wraps(key, items[0]):
                is_wrapper = True
                yield document.record(line, items.pop())
                yield from document.items()
                break
        document.add(members, key, items)
    if not is_wrapper:
        yield document.record(start, members)
        return
    for key, value in members.items():
        leave(key, value)


def read_values(
    lines: Iterator[str], name: str, wraps: Callable[[str, Any], bool], leave: Callable[[str, Any], None]
) -> Iterator[Record]:
    """`wraps` tells from a key and its first item whether that list holds records. `leave` gets the keys beside it."""
    document = _Document(lines, name)
    for event, scalar in document.events:
        if event == "start_array":
            yield from document.items()
        elif event == "start_map":
            yield from _object(document, wraps, leave)
        else:
            yield document.record(document.line, _undisguised(scalar))
