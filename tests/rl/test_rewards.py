import itertools
import json
import sys
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import snakelm
from pipeline.config.loading import RawConfig
from pipeline.config.rl import AnsweringSettings
from pipeline.errors import UserError
from pipeline.evaluation.rewarding import pass_at
from pipeline.rl.final_number import final_number
from pipeline.rl.problems import Problem
from pipeline.rl.rewards import Rewards
from tests.data.sources import read, save

ASKED = [{"role": "user", "content": "2 + 2?"}]


def reward(answer, expected="4", ended=True, record=None, **settings):
    rewards = Rewards(AnsweringSettings(**settings))
    problem = Problem("sums.csv:3", {"messages": ASKED}, expected, record or {})
    return rewards.total(rewards.parts(problem, answer, ended))


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("She has 48/2 = <<48/2=24>>24 clips.\n#### 72", "72"),
        ("#### 1,234 dollars in 3 days", "1234"),
        ("It costs $1,250.50.", "1250.5"),
        ("So 7 - 10 = -3", "-3"),
        ("It owes -$4", "-4"),
        ("It is −2.", "-2"),
        ("pages 3-5", "5"),
        ("1,2,3", "3"),
        ("about .5", "0.5"),
        ("The end.5", "5"),
        (r"\boxed{18}", "18"),
        ("9" * 5000, "9" * 5000),
        ("#### Step 1\nThe answer is 4", "4"),
        ("It is 3/4", "0.75"),
        (r"-\frac{1}{2}", "-0.5"),
        ("1{,}000", "1000"),
        ("1e-07", "0.0000001"),
        ("1/0", None),
        ("no idea", None),
        ("#### 1. Add them\nThat gives 4.", "4"),
        ("#### 5\nNo: \\boxed{6}", "6"),
        (r"\boxed{x = -\dfrac{3}{4}} for 2 reasons", "-0.75"),
        (r"\boxed{\textbf{12}\text{ cm}^2}", "12"),
        (r"\boxed{45^\circ}", "45"),
        (r"\(x \approx 2.5\)", "2.5"),
        ("It is 24 m².", "24"),
        ("It takes 2½ hours", "2.5"),
        ("-1 1/2", "-1.5"),
        ("1,00,000 rupees", "100000"),
        ("1.234,5 €", "1234.5"),
        ("3,5", "3.5"),
        ("１２個", "12"),
        ("2^{10}", "1024"),
        ("1.5 × 10⁻³", "0.0015"),
        ("$1.2 million", "1200000"),
        ("It is 25%.", "25"),
        ("She earns $5/hour", "5"),
        ("Total:\n- 18 eggs", "18"),
        ("So it is *18*!", "18"),
        ("It is 60km/h", "60"),
        ("0,125", "0.125"),
        ("$2 Million", "2e6"),
        ("$1.5M", "1.5e6"),
        ("3万", "3e4"),
        ("1-1/2", "1.5"),
        ("1 and 1/2", "1.5"),
        ("negative 5", "-5"),
        ("18 g of H2O", "18"),
        (r"\boxed{x = 3 + 4 = 7}", "7"),
        ("9.8 m/s^2", "9.8"),
        ("__42__", "42"),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == (number and Decimal(number))


def test_no_part_of_an_expression_is_its_number():
    roots = [r"\sqrt{2}", "√2", r"\sqrt[3]{8}", r"\frac{1}{\sqrt{2}}", r"2\pi", "2π", r"\frac{\pi}{3}"]
    terms = ["x^2 + 1", "3x", "x-1", "2 + 3", "e^{2}", "2^{x}", "101_2", "9^{9999999}"]
    several = ["(1, 2)", "(1,2)", "3:30", r"\boxed{1, 2}", r"\boxed{\text{none}} of the 3", r"\boxed{12"]
    boxed = [rf"\boxed{{{text}}}" for text in ("5!", "x>5", "f(3)", "|-3|", "x=1, x=2")]
    assert [text for text in roots + terms + several + boxed if final_number(text) is not None] == []


@given(
    st.fractions(-(10**7), 10**7, max_denominator=12),
    st.sampled_from(["{}", "It is **{}**.", "答案是{}。", "$\\boxed{{{}}}$ after 3 steps", "#### {}\nSee 2."]),
    st.sampled_from([",", "{,}", ",\\!", "\\,", "\u202f", ""]),
    st.sampled_from(["{whole} {rest}/{below}", "{whole}\\frac{{{rest}}}{{{below}}}", "\\frac{{{above}}}{{{below}}}"]),
)
def test_a_number_is_read_back_from_any_of_its_spellings(value, sentence, separator, form):
    above, below = abs(value).as_integer_ratio()
    whole, rest = divmod(above, below)
    grouped = f"{above:,}".replace(",", separator)
    spelled = form.format(whole=whole, rest=rest, above=grouped, below=below) if rest else grouped
    assert final_number(sentence.format("-" * (value < 0) + spelled)) == value


def cases(name):
    return [json.loads(line) for line in (Path(__file__).parent / name).read_text().splitlines()]


def test_the_public_rewards():
    for case in cases("number-boxed.jsonl") + cases("number-forms.jsonl"):
        assert snakelm.rewards.number(case["given"], case["answer"]) == case["right_reward"], case
    for case in cases("number-answers.jsonl"):
        assert final_number(case["answer"]) == Fraction(case["number"])
    expected = ["145", 145, 145.0, ["a", "145"], "14", None]
    assert [snakelm.rewards.exact(" 145\n", one) for one in expected] == [1, 1, 1, 1, 0, 0]
    assert reward("It is 4.", reward="snakelm.rewards:number") == 1


def test_the_number_of_each_gsm8k_answer_is_the_one_after_its_mark(real_data):
    for line in (real_data / "benchmarks" / "gsm8k-test.jsonl").read_text().splitlines():
        answer = json.loads(line)["answer"]
        assert final_number(answer) == int(answer.rpartition("#### ")[2].replace(",", ""))


def test_the_built_in_rewards():
    assert [reward(answer) for answer in (" 4\n", "4.", "four")] == [1, 0, 0]
    assert [reward(one, "2 and 2.\n#### 4", reward="number") for one in ("It is 4.0.", "4, or 5", "")] == [1, 0, 0]
    texts = ('{"a": 1}', "[]", "{'a': 1}", '{"a": NaN}', '{"a": 1} Done', "[" * 100_000, "__import__('os')")
    assert [reward(one, reward="json") for one in texts] == [1, 1, 0, 0, 0, 0, 0]
    schema = {"type": "object", "required": ["a"], "properties": {"a": {"type": "integer"}}}
    assert [reward(one, reward="json", json_schema=schema) for one in ('{"a": 1}', '{"a": "1"}', "[]")] == [1, 0, 0]
    assert reward("4", ended=False, reward=["exact", "number", "json"]) == 0
    assert reward("4.0", reward={"exact": 1, "number": 0.5, "json": -0.125}) == 0.375


@pytest.fixture
def own(tmp_path, monkeypatch):
    def write(source):
        (tmp_path / "own_rewards.py").write_text(source)
        return "own_rewards:score"

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield write
    sys.modules.pop("own_rewards", None)


@pytest.mark.parametrize(
    "source",
    [
        "def score(prompt, answer, level): return (prompt, answer, level) == ('2 + 2?', 'five', 3)",
        "def score(prompt, answer, expected, ended): return (answer, expected, ended) == ('five', '4', True)",
        "def score(prompt, answer, **columns): return answer == 'five' and columns['my column'].pop() == 1",
        "def score(question, reply, answer): return (reply, answer) == ('five', 4)",
        "def score(prompt, answer, messages): return len(messages) == 1",
        "import numpy\ndef score(prompt, answer): return numpy.float32(1)",
    ],
)
def test_an_own_reward_gets_the_columns_that_it_names(own, source):
    record = {"prompt": "2 + 2?", "answer": 4, "Level": 3, "my column": [1], "messages": [*ASKED, "4"]}
    assert reward("five", record=record, reward=own(source)) == 1
    assert record["my column"] == [1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", r"raised ZeroDivisionError in .*own_rewards.py:2: division by zero. The model's answer was 'five'"),
        ("float('nan')", "must return a finite number, and returned nan"),
        ("None", "returned None"),
        ("'1'", "returned '1'"),
        ("[1.0]", r"returned \[1.0\]"),
    ],
)
def test_a_faulty_reward_names_the_record(own, body, message):
    with pytest.raises(UserError, match=f"^sums.csv:3: rl.reward: own_rewards:score .*{message}"):
        reward("five", reward=own(f"def score(prompt, answer):\n    return {body}"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rl": {"reward": "exakt"}}, "rl.reward: unknown reward 'exakt'.*exact"),
        ({"rl": {"reward": {"exact": 0}}}, "needs a weight above 0"),
        ({"rl": {"group_size": 1}}, "rl.group_size"),
        ({"rl": {"json_schema": {}}}, "needs the reward json"),
        ({"data": {"text": "a", "problems": "p"}}, "data.problems: needs a chat model"),
        ({"data": {"text": "a"}, "rl": {"init": "a/b"}}, "rl.init: needs data.problems"),
        ({"data": {"text": "a", "problem_validation": "p"}}, "needs data.problems"),
    ],
)
def test_a_config_that_cannot_work_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        RawConfig({"data": {"text": "a", "chats": "c", "problems": "p"}} | changes, {}).validate()


@pytest.mark.parametrize(
    ("name", "content", "keys", "expected"),
    [
        ("a.jsonl", {"prompt": "2 + 2?", "completion": "4", "level": 3}, {}, "4"),
        ("a.jsonl", {"question": "2 + 2?", "answer": 4, "level": 3}, {}, "4"),
        ("a.jsonl", {"messages": [*ASKED, {"role": "assistant", "content": "4"}], "level": 3}, {}, "4"),
        ("a.jsonl", {"prompt": ASKED, "answer": "4", "level": 3}, {}, "4"),
        ("a.jsonl", {"messages": ASKED, "level": 3}, {}, None),
        ("a.jsonl", {"prompt": "2 + 2?", "level": 3}, {}, None),
        ("a.csv", "Task;Result;level\n2 + 2?;4;3\n", {"columns": {"prompt": "Task", "answer": "Result"}}, "4"),
        ("a.csv", "Task,level\n2 + 2?,3\n", {"columns": {"prompt": "Task"}}, None),
    ],
)
def test_problems_come_in_the_shapes_of_chats_and_may_lack_an_answer(tmp_path, name, content, keys, expected):
    path = save(tmp_path, name, content if isinstance(content, str) else json.dumps(content))
    (document,), _, stats = read(path, role="problems", **keys)
    problem = Problem.of(json.loads(document.text) | {"origin": document.origin})
    assert (problem.chat, problem.expected, str(problem.record["level"])) == ({"messages": ASKED}, expected, "3")
    assert not stats.warnings("problems")


def test_a_first_record_without_an_answer_hides_no_later_ones_and_any_of_a_list_is_right(tmp_path):
    path = save(tmp_path, "a.jsonl", '{"question": "a?"}\n{"question": "b?", "answers": ["yes", "aye"]}')
    first, second = (Problem.of(json.loads(one.text) | {"origin": ""}) for one in read(path, role="problems")[0])
    assert (first.accepted, second.accepted) == ((), ("yes", "aye"))
    assert Rewards(AnsweringSettings()).parts(second, "aye", True) == {"exact": 1}


def test_pass_at_k_is_the_share_of_the_subsets_with_a_right_answer():
    for right, k in itertools.product(range(7), range(1, 7)):
        subsets = list(itertools.combinations(range(6), k))
        assert pass_at(k, 6, right) == pytest.approx(sum(min(one) < right for one in subsets) / len(subsets))
