"""Finding held-out examples in documents, and cutting them out."""

import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.data import documents
from pipeline.data.cleaning.cuts import find_cuts, without
from pipeline.data.cleaning.passages import PassageFinder
from pipeline.data.cleaning.prompts import Example, normal_form, unspaced
from pipeline.data.documents import Document, read_documents, write_documents
from tests.projects import stories

RESPELLINGS = [
    str.upper,
    lambda text: unicodedata.normalize("NFD", text),
    lambda text: text.replace("'", "’"),
    lambda text: text.rstrip("?"),
    lambda text: text.replace(" ", "\u00a0 ").replace("+", " + "),
    lambda text: f"“{text}”\n",
    lambda text: text.replace("1", "１").replace(",", ""),
    lambda text: text.replace("well-known", "well known"),
    lambda text: text.replace("name of", "**name** of"),
]
LAYOUTS = [
    "system: Be brief.\n\nuser: {}\n\nassistant: {}".format,
    "Q: {}\nA: {}".format,
    "{} {}".format,
    "### Instruction:\n{}\n\n### Response:\n{}".format,
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>".format,
    lambda prompt, answer: json.dumps({"prompt": prompt.strip(), "answer": answer.strip()}, ensure_ascii=False),
]
EXAMPLES = [
    Example("What's the name of the well-known café, at number 12 of the long road?", "The Blue Cup"),
    Example("What's 11+1?", "12"),
    Example("Straße oder Weg, was ist länger?", "Die Straße."),
    Example("北京有多少个区，其中最大的是哪一个？", "十六个"),
]
BOOK = "\n\n".join(stories(12))
LONG = "Which of the lockers in the long hall holds the key to the gym?"
FARMER = "Far in the North there lived a farmer, who had seven sons and one daughter."


def found(example, text):
    return [text[passage.start : passage.end] for passage in PassageFinder([example]).find([text])]


@pytest.mark.parametrize(
    "texts",
    [
        ("2+3", "2-3", "2*3", "23", "2 3", "2.3", "2,3", "2/3", "2:3", "2³", "-23", "2!3"),
        ("(2+3)*4", "2+3*4", "2+(3*4)"),
        ("not (true and false)", "not true and false"),
        ("0,125", "0125", "1,250,12", "1250,12"),
        ("x-y", "x y", "x != y", "x = y"),
        ("f(x)", "f'(x)", "f''(x)"),
        ("y = y", "y' = y", "y'' = y"),
        ("n/k", "n!/k"),
        ("x - sin x", "x sin x", "2 - sqrt(x)", "2 sqrt(x)", "2**x", "2x"),
        ("Is it 5%?", "Is it $5?", "Is it 5?", "Is it .5?"),
        ("🙂", "🙁", "?", "..."),
        ("किताब", "कताब"),
    ],
)
def test_different_problems_have_different_normal_forms(texts):
    assert len({unspaced(normal_form(text)) for text in texts}) == len(texts)


@settings(derandomize=True)
@given(
    st.sampled_from(EXAMPLES),
    st.lists(st.sampled_from(RESPELLINGS), max_size=3, unique=True),
    st.sampled_from(LAYOUTS),
    st.integers(0, 12),
)
def test_an_example_is_found_in_any_spelling_and_layout_and_the_text_around_it_stays(example, respellings, layout, at):
    prompt, answer = example.prompt, example.answer
    for respell in respellings:
        prompt, answer = respell(prompt), respell(answer)
    paragraphs = BOOK.split("\n\n")
    text = "\n\n".join([*paragraphs[:at], layout(prompt, answer), *paragraphs[at:]])
    passages = list(PassageFinder(EXAMPLES).find(["Other text.", text]))
    assert {(passage.document, passage.example) for passage in passages} == {(1, EXAMPLES.index(example))}
    rest = text[: min(passage.start for passage in passages)] + text[max(passage.end for passage in passages) :]
    assert prompt.strip("“”\n") not in rest
    assert answer.strip("“”\n") not in rest
    assert all(paragraph in rest for paragraph in paragraphs)


@pytest.mark.parametrize(
    ("example", "text"),
    [
        (Example("What is 2+3?", "5"), "What is 2-3? 5"),
        (Example("What is 2-3?", "-1"), "What is 23? 1"),
        (Example("Sort 12345", "12345"), "user: Sort 123456\n\nassistant: 123456"),
        (Example("A fox ran through the forest at night.\n\nWho ran?", "A fox"), "An owl ran.\n\nWho ran? A fox"),
        (Example(f"{stories(1)[0]}\n\nWho is it about?", "Mia"), BOOK),
        (Example("turn right", "I_TURN_RIGHT"), "user: turn right twice\n\nassistant: I_TURN_RIGHT I_TURN_RIGHT"),
        (Example("run twice", "I_RUN I_RUN"), "Q: walk after run twice\nA: I_RUN I_RUN I_WALK"),
        (Example("run", "I_RUN"), "user: run thrice\n\nassistant: I_RUN I_RUN I_RUN"),
        (Example(LONG.rstrip("?"), "7"), f"user: {LONG.replace('?', ' next door?')}\n\nassistant: 8"),
        (Example(f"{FARMER}\n\nWho had seven sons?", "A farmer"), f"{FARMER}\n\nWho had a daughter? A farmer"),
        (Example("Hello", "Hi!"), f'{BOOK}\n"Hello!"\n"Hi," she said.'),
        (Example("What happened next?", "The end came."), f"What happened next? {BOOK} The end came."),
        (Example("What is the matter?", "Nothing."), f'"What is the matter with you?" he said. "Nothing." {BOOK}'),
        (Example(LONG, "Locker 7", is_stock=True), f"user: {LONG}\n\nassistant: Locker 8"),
        (
            Example("Hi", "Hello! How can I help you today?", is_stock=True),
            f"Hi! Hello, how can I help you today? {BOOK}",
        ),
    ],
)
def test_other_problems_and_ordinary_language_are_left_alone(example, text):
    assert found(example, text) == []


@pytest.mark.parametrize(
    ("example", "passage"),
    [
        (Example(LONG, "7"), f"{LONG}\nIt is the seventh."),
        (Example("Where is room 4?", "Upstairs"), "user: Where is room 4?\n\nassistant: On the first floor."),
        (Example(f"A map hangs here.\n\n{LONG}", "7"), f"{LONG}\nContext: A map hangs here.\nAnswer: 7"),
        (Example(LONG, "7", "And whose is the locker beside it?"), f"{LONG} 7. And whose is the locker beside it?"),
    ],
)
def test_a_passage_includes_another_answer_reordered_paragraphs_and_later_turns(example, passage):
    (cut,) = found(example, f"{BOOK}\n\n{passage}\n\n{BOOK}")
    assert cut.startswith(passage)
    assert len(cut) < len(passage) + 500


@pytest.mark.parametrize(
    ("example", "text"),
    [
        (Example(LONG, "7"), LONG.replace("lockers", "lock-\ners")),
        (Example(LONG, "7"), f"she asked {LONG.lower().rstrip('?')} and left"),
        (Example(LONG, "7"), f"user: Answer this. {LONG} Be brief."),
        (Example(LONG, "Locker 7"), f"Q: {LONG.rstrip('?')} Locker 7"),
        (Example(f"A map hangs here.\n{LONG}", "7"), json.dumps(f"A map hangs here.\n{LONG}")),
        (Example(f"{FARMER}\n\nWho had seven sons?", "A farmer"), f"{FARMER}\n\nWho had seven sons? He did."),
        (Example(f"___ {LONG[:-1]} ___", "7"), f"Q: ___ {LONG[:-1]} ___\nA: 8"),
        (Example("Who made you?", "Ann did."), "user: Who made you?\n\nassistant: Bob."),
        (Example("Hello", "Fig"), f"system: {FARMER}\n\nuser: Hello.\n\nassistant: Fig"),
    ],
)
def test_a_prompt_is_found_when_it_is_hyphenated_escaped_or_among_other_words(example, text):
    assert found(example, f"{BOOK}\n\n{text}\n\n{BOOK}")


def test_a_greeting_counts_as_a_document_of_its_own():
    assert found(Example("Hello", "Hi!"), "Hello\n\nHi") == ["Hello\n\nHi"]


@pytest.mark.parametrize("shards", [1, 2, 5])
def test_short_documents_are_dropped_and_a_passage_is_cut_across_pieces_batches_and_shards(
    tmp_path, monkeypatch, shards
):
    monkeypatch.setattr(documents, "GROUP_BYTES", 1)
    texts = [f"A note. {LONG} Locker 7. Its end.", BOOK + " " + LONG[:30], LONG[30:] + " Locker 7 " + BOOK, "Other."]
    path = tmp_path / "documents.parquet"
    write_documents(path, [Document(text, "a", len(text), index != 1) for index, text in enumerate(texts)])
    kept = []
    for shard in ((index, shards) for index in range(shards)):
        cuts = find_cuts(path, shard, PassageFinder([Example(LONG, "Locker 7")]))
        kept += [without(one, cuts.get(index, [])).text for index, one in enumerate(read_documents(path, shard))]
    assert kept == ["", f"{BOOK} ", f" {BOOK}", "Other."]
