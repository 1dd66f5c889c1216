"""A prompt as a template whose slots are the values that its JSON answer copies, and the crossover of two templates."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from random import Random
from typing import Any, NamedTuple

from pipeline.data.answers.copied_values import places_of, spelled_leaf
from pipeline.data.answers.json_values import Field, leaves_of, parse_answer, with_leaves
from pipeline.data.augmentation.chats import Example
from pipeline.data.augmentation.words import WORD
from pipeline.data.schemas.fields import as_written

ATTEMPTS = 4


class Slot(NamedTuple):
    field: Field
    value: Any


class Template(NamedTuple):
    answer: Any
    slots: list[Slot]
    """In the order of the prompt."""
    between: list[str]
    """The prompt's text before, between and after the slots."""
    rest: str
    """What the answer says besides its copied fields."""
    is_whole: bool
    """Whether it copies something, and all of that is in the slots. Only then can noise not hit a value."""


def template_of(example: Example, copied_fields: set[Field]) -> Template:
    """A value gets a slot only if it has one clear place in the prompt."""
    answer = parse_answer(example.answer)
    leaves = leaves_of(answer)
    copied = [Slot(field, value) for field, value in leaves if field in copied_fields]
    texts = [spelled_leaf(slot.value) for slot in copied]
    slots: dict[tuple[int, int], Slot] = {}
    for slot, text in zip(copied, texts, strict=True):
        is_part_of_another = sum(text in other or other in text for other in texts) > 1
        if text.strip() and not is_part_of_another and len(places := places_of(text, example.prompt)) == 1:
            slots[places[0], places[0] + len(text)] = slot
    spans = sorted(slots)
    edges = [0, *(edge for span in spans for edge in span), len(example.prompt)]
    if edges != sorted(edges):
        return Template(answer, [], [example.prompt], "", is_whole=False)
    between = [example.prompt[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    rest = as_written([[field.path, value] for field, value in leaves if field not in copied_fields])
    return Template(answer, [slots[span] for span in spans], between, rest, is_whole=0 < len(slots) == len(copied))


class _Cut(NamedTuple):
    """A place in a template: after so many characters of the text `between[gap]`."""

    template: Template
    gap: int
    characters: int


Context = tuple[str, Field | str | None, str | None, Field | None]


def _cuts(template: Template) -> Iterator[tuple[Context, _Cut]]:
    """After a slot, the context is its field. After a word, it is also what comes before it, and the next field.

    So the words that lead up to a slot, such as "back on", are never joined to a slot of another field.
    """
    fields = [None, *(slot.field for slot in template.slots), None]
    for gap, text in enumerate(template.between):
        before: Field | str | None = fields[gap]
        if gap:
            yield (template.rest, before, None, None), _Cut(template, gap, 0)
        for word in WORD.finditer(text):
            yield (template.rest, before, word[0], fields[gap + 1]), _Cut(template, gap, word.end())
            before = word[0]


def _fields(slots: Iterable[Slot]) -> tuple[str, ...]:
    return tuple(sorted(slot.field.path for slot in slots))


def _can_cross(template: Template) -> bool:
    """The values of a list share a field, so a field alone would not say where in the answer a value belongs."""
    return template.is_whole and len({slot.field for slot in template.slots}) == len(template.slots)


class Crossover:
    """Joins the start of one template to the end of another, at a place where both have the same context.

    A model then cannot learn a prompt's fields by heart. The result always has a set of fields that some chat has.
    """

    def __init__(self, templates: Iterable[Template]) -> None:
        self._cuts: dict[Context, list[_Cut]] = defaultdict(list)
        self._answers: dict[tuple[str, tuple[str, ...]], Any] = {}
        for template in filter(_can_cross, templates):
            self._answers[template.rest, _fields(template.slots)] = template.answer
            for context, cut in _cuts(template):
                self._cuts[context].append(cut)

    def _joined(self, start: _Cut, end: _Cut) -> Template | None:
        first = start.template
        second = end.template
        slots = first.slots[: start.gap] + second.slots[end.gap :]
        answer = self._answers.get((first.rest, _fields(slots)))
        if first is second or answer is None:
            return None
        joint = first.between[start.gap][: start.characters] + second.between[end.gap][end.characters :]
        between = [*first.between[: start.gap], joint, *second.between[end.gap + 1 :]]
        return Template(with_leaves(answer, dict(slots).get), slots, between, first.rest, is_whole=True)

    def crossed(self, template: Template, random: Random) -> Template:
        """The template itself, if no other is found that fits."""
        if not _can_cross(template):
            return template
        cuts = list(_cuts(template))
        for context, start in random.choices(cuts, k=ATTEMPTS):
            if joined := self._joined(start, random.choice(self._cuts[context])):
                return joined
        return template
