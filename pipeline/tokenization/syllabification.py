"""Cuts an English word into syllables by its spelling. The onset rules follow NLTK's legality principle."""

import re
from itertools import pairwise

_CLUSTERS = "bl br ch cl cr dr dw fl fr gl gr ph pl pr qu sc sh sk sl sm sn sp st sw th tr tw wh wr"
_TRIPLES = "chr phr sch scr shr spl spr squ str thr"
ONSETS = frozenset([*"bcdfghjklmnpqrstvwyz", *_CLUSTERS.split(), *_TRIPLES.split()])

# u after q is no vowel. y is one, unless it starts the word or comes before another.
_VOWELS = re.compile(r"(?:[aeio]|(?<!q)u|(?<=.)y(?![aeiou]))+")
_CONSONANT = "[b-df-hj-np-tv-xz]"
_SOUNDED_L = "(?<![b-df-hj-km-np-qs-tvxz]l)"  # table and tables, but not smile, whirled or called
# The e that each of these matches has no sound.
_SILENT_E = re.compile(
    rf"{_SOUNDED_L}(?<=[^aeiou])e$"
    rf"|{_SOUNDED_L}(?<=[^aeioutd])(?<![bdc]r)e(?=d$)"  # walked, but not wanted or hundred
    rf"|{_SOUNDED_L}(?<=[^aeioucgsxz])(?<![cs]h)e(?=s$)"  # makes, but not horses or wishes
    rf"|(?<=[aeiouy]{_CONSONANT})e(?=(?:ly|ful|fully|less|ness|ments?)$)"  # lovely, careful
    r"|(?<=^som)e(?=[bhtw])|(?<=^ther)e(?=[bfu])|(?<=^ev)e(?=ry.|ning)"  # something, therefore, everything
    r"|(?<=[gq])ue(?=[ds]?$)"  # tongue
)
# Two syllables meet after the first letter of each of these.
_HIATUS = re.compile(
    r"[aeou](?=ings?$)|(?<![cstgxhnl])i(?=[ao])|(?<=qu)i(?=et)|(?<=^l)i(?=on)|(?<=[^qg])u(?=al|el$)|(?<=^id)e(?=a)"
)
_Y_BEFORE_ING = re.compile(rf"(?<={_CONSONANT})y(?=ing|one)")


def nuclei(word: str) -> list[tuple[int, int]]:
    """The spans of the vowel runs that carry a syllable, in a lower-case word."""
    spans = [match.span() for match in _VOWELS.finditer(word)]
    silent = {match.span() for match in _SILENT_E.finditer(word)}
    spans = [span for index, span in enumerate(spans) if index == 0 or span not in silent]
    for match in _HIATUS.finditer(word):
        cut = match.end()
        spans = [part for a, b in spans for part in (((a, cut), (cut, b)) if a < cut < b else ((a, b),))]
    return sorted(spans + [match.span() for match in _Y_BEFORE_ING.finditer(word)])


def syllabify(word: str) -> list[str]:
    """Of the consonants between two nuclei, the longest legal onset opens the next syllable."""
    spans = nuclei(word)
    cuts = [0]
    for (_, end), (start, _) in pairwise(spans):
        cuts.append(next((cut for cut in range(end, start) if word[cut:start] in ONSETS), start))
    return [word[start:end] for start, end in zip(cuts, [*cuts[1:], len(word)], strict=True)]


def parts(syllable: str) -> tuple[str, str, str]:
    """The onset, the first vowel run and the coda. With no vowel, all of it is onset."""
    run = _VOWELS.search(syllable)
    return (syllable[: run.start()], run[0], syllable[run.end() :]) if run else (syllable, "", "")
