"""The records of a JSON document of any size, through ijson's streaming parser."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

import ijson

from pipeline.data.records import MAX_NESTING, MAX_RECORD_CHARS, JsonNumber, Record
from pipeline.errors import MalformedError, UserError

SLICE = 2**16
TOO_LONG = f"the record exceeds the limit of {MAX_RECORD_CHARS // 2**20} Mi characters"
TOO_DEEP = f"the record is nested more than {MAX_NESTING} levels deep"
# ijson refuses the NaN and Infinity that Python writes, hides or refuses a broken character, and forgets how an
# exponent was spelled. So that a document reads like JSON Lines, these pass through the parser in a disguise.
_DISGUISES = {"NaN": "0E-78097078", "Infinity": "0E-73110102"}
# Searching a line for a class of characters is slow. So each class is first translated to a single character: digits
# and signs to `0`, what may surround a value to `,`, and control characters to a zero byte.
_CLASSES = bytes.maketrans(
    b"123456789+-E" + b" \n:[]}" + bytes([*range(10), *range(11, 32)]), b"00000000000e" + b",,,,,," + bytes(31)
)
_EXPONENT = re.compile(rb"0e0{1,9}(?![^,\0])")
_MANTISSA = re.compile(rb"(?<![^,\0])[0.]{1,200}\Z")
_NUMBER = re.compile(rb"-?(0|[1-9][0-9]*)(\.[0-9]+)?[eE][-+]?[0-9]+")
_SPELLING_PREFIX = "0.69120112111"
"""A number with an exponent is disguised as this, followed by the bytes of its spelling as one integer."""
_DISGUISED_SPELLING = re.compile(re.escape(_SPELLING_PREFIX) + "([0-9]+)")
_BROKEN = "\ufdef"
_BROKEN_CHARACTER = re.compile(r"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2}|[\ud800-\udfff])")
_CONTROL_CHARACTER = re.compile(r"[\0-\t\x0b-\x1f]")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')


def _with_escapes(string: re.Match[str]) -> str:
    """Escapes the control characters in a JSON string, such as a raw tab, which ijson would refuse."""
    return _CONTROL_CHARACTER.sub(lambda found: f"\\u{ord(found[0]):04x}", string[0])


def _with_disguised_exponents(data: bytes, classes: bytes) -> bytes:
    pieces = []
    done = 0
    for exponent in _EXPONENT.finditer(classes):
        mantissa = _MANTISSA.search(classes, max(done, exponent.start() - 200), exponent.start() + 1)
        if mantissa and (number := _NUMBER.fullmatch(data, mantissa.start(), exponent.end())):
            pieces += [data[done : number.start()], f"{_SPELLING_PREFIX}{int.from_bytes(number[0])}".encode()]
            done = number.end()
    return b"".join([*pieces, data[done:]]) if pieces else data


def _disguised(line: str) -> bytes:
    if "\\ud" in line or "\\uD" in line or not line.isascii():
        line = _BROKEN_CHARACTER.sub(lambda found: _BROKEN if found[1] else found[0], line)
    data = line.encode()
    classes = data.translate(_CLASSES)
    data = _with_disguised_exponents(data, classes)
    if b"\0" in classes.lstrip(b"\0"):
        data = _STRING.sub(_with_escapes, data.decode()).encode()
    for word, number in _DISGUISES.items():
        data = data.replace(word.encode(), number.encode())
    return data


def _spelling(disguised: re.Match[str]) -> str:
    number = int(disguised[1])
    return number.to_bytes((number.bit_length() + 7) // 8).decode("latin-1")


def _undisguised(value: Any) -> Any:
    if isinstance(value, Decimal):
        if str(value).lstrip("-") in _DISGUISES.values():
            return None
        return JsonNumber(_undisguised(f"{value:f}" if value.adjusted() in range(-999, 999) else str(value)))
    if not isinstance(value, str):
        return value
    if _SPELLING_PREFIX in value:
        value = _DISGUISED_SPELLING.sub(_spelling, value)
    for word, number in _DISGUISES.items():
        value = value.replace(number, word)
    return value.replace(_BROKEN, "\udcff")


class _Document:
    def __init__(self, lines: Iterator[str], name: str) -> None:
        self._name = name
        self.line = 1
        self.events = self._parse(lines)
        self._bytes_since_record = 0
        self._repeated_key: str | None = None

    def _fail(self, problem: str) -> UserError:
        """An error that `on_error` cannot skip, because the next record cannot be found after it."""
        return UserError(f"{self._name}:{self.line}: {problem}")

    @contextmanager
    def _reporting_syntax_errors(self) -> Iterator[None]:
        try:
            yield
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            message = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            problem = message.partition("\n")[0].rpartition("error: ")[2].rstrip(".")
            if "unallowed token" in problem or "invalid object key" in problem:
                problem += ". Look for a comma after the last item"
            cut = "the file ends inside a value, so it was cut off"
            raise self._fail(cut if "premature" in problem else f"not valid JSON: {problem}") from None

    def _parse(self, lines: Iterator[str]) -> Iterator[tuple[str, Any]]:
        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, multiple_values=True)
        size = SLICE
        with self._reporting_syntax_errors():
            for line in lines:
                data = _disguised(line)
                at = 0
                while at < len(data):
                    parser.send(piece := data[at : at + size])
                    at += size
                    self._bytes_since_record += len(piece)
                    if self._bytes_since_record > 4 * MAX_RECORD_CHARS:
                        raise self._fail(TOO_LONG)
                    # The parser starts an unfinished string anew with each slice.
                    size = SLICE if events else max(size, 2 * len(piece))
                    yield from events
                    events.clear()
                self.line += line.endswith("\n")
            parser.close()
        yield from events

    def value(self, event: str, scalar: Any, depth: int = 0) -> Any:
        """Reads the whole value that starts with this parser event."""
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
            value = MalformedError(f"the key '{self._repeated_key}' appears twice in one object")
        self._repeated_key = None
        self._bytes_since_record = 0
        return Record(f":{line}", value)

    def items(self) -> Iterator[Record]:
        """Yields the remaining items of the current list as records."""
        for item in self.until("end_array"):
            yield self.record(self.line, self.value(*item))


def _object(
    document: _Document, holds_records: Callable[[str, Any], bool], on_unused_key: Callable[[str, Any], None]
) -> Iterator[Record]:
    """Yields an object as one record.

    If it wraps lists of records, as `{"data": […]}` does, it yields those instead.
    """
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
            if len(items) == 1 and holds_records(key, items[0]):
                is_wrapper = True
                yield document.record(line, items.pop())
                yield from document.items()
                break
        document.add(members, key, items)
    if not is_wrapper:
        yield document.record(start, members)
        return
    for key, value in members.items():
        on_unused_key(key, value)


def read_values(
    lines: Iterator[str],
    name: str,
    holds_records: Callable[[str, Any], bool],
    on_unused_key: Callable[[str, Any], None],
) -> Iterator[Record]:
    """Yields the records of a JSON document.

    `holds_records(key, first_item)` says whether the list under a key of a top-level object holds the records.
    `on_unused_key(key, value)` is then called for that object's other keys.
    """
    document = _Document(lines, name)
    for event, scalar in document.events:
        if event == "start_array":
            yield from document.items()
        elif event == "start_map":
            yield from _object(document, holds_records, on_unused_key)
        else:
            yield document.record(document.line, _undisguised(scalar))
