"""How often the syllable counts agree with the CMU dictionary, and how fast the syllable tokenizer encodes.

python -m benchmarks.syllables CORPUS.jsonl cmudict.dict

Words are weighted by their frequency in the corpus. Any of a word's pronunciations counts.
"""

import json
import re
import sys
import time
from collections import Counter
from pathlib import Path

from pipeline.config.syllables import SyllableSettings
from pipeline.tokenization.base import Corpus, build_tokenizer
from pipeline.tokenization.syllabification import syllabify


def _texts(corpus: Path) -> list[str]:
    return [json.loads(line)["text"] for line in corpus.read_bytes().splitlines()]


def agreement(corpus: Path, dictionary: Path) -> tuple[float, Counter[str]]:
    """The share, and the words that disagree."""
    known: dict[str, set[int]] = {}
    for line in dictionary.read_text(encoding="utf-8").splitlines():
        word, *phones = line.partition("#")[0].split()
        known.setdefault(word.partition("(")[0], set()).add(sum(phone[-1].isdigit() for phone in phones))
    # A word with an apostrophe is left out: the tokenizer takes its halves as two words.
    words = Counter(re.findall(r"[a-z]+(?:['’][a-z]+)*", " ".join(_texts(corpus)).lower()))
    judged = Counter({word: count for word, count in words.items() if word.isalpha() and word in known})
    wrong = Counter({word: count for word, count in judged.items() if len(syllabify(word)) not in known[word]})
    return 1 - wrong.total() / judged.total(), wrong


def main() -> None:
    corpus, dictionary = map(Path, sys.argv[1:])
    share, wrong = agreement(corpus, dictionary)
    print(f"{share:.2%} agree. The commonest that don't: {', '.join(word for word, _ in wrong.most_common(20))}")
    texts = _texts(corpus)
    size = sum(len(text.encode()) for text in texts)
    tokenizer, started = build_tokenizer(SyllableSettings(), Corpus(size, lambda _: iter([texts]))), time.process_time()
    rows = sum(len(tokenizer.encode(text)) for text in texts)
    print(
        f"{size / 1e6 / (time.process_time() - started):.1f} MB per second and core from an empty cache, "
        f"{size / rows:.2f} bytes per token"
    )


if __name__ == "__main__":
    main()
