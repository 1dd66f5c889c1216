import json
from dataclasses import replace

import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import snakelm
from pipeline.evaluation.adapter import Adapter
from pipeline.models.folders import save_model
from tests.generation.test_chat import saved
from tests.models.families import ARCHS
from tests.models.foreign import foreign_folder
from tests.models.standins import stand_in
from tests.projects import stories

# Importing the harness alone takes seconds.
pytestmark = pytest.mark.slow
LONG = " ".join(stories(6))


def requests(*arguments):
    return [Instance("loglikelihood", {}, one, 0, ("task", item, 1)) for item, one in enumerate(arguments)]


def items(noted):
    return sorted(item for _, item in noted)


def both(folder, seq_len=None):
    stock = HFLM(str(folder), device="cpu", dtype="float32", max_length=seq_len)
    return Adapter(snakelm.load(folder).saved, seq_len), stock


def with_unadded_bos(folder):
    """As SmolLM2-Instruct has: a BOS that nothing adds, beside an `<|endoftext|>`."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text().replace("<eot>", "<|endoftext|>"))
    description = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(description | {"post_processor": None}))
    taken = snakelm.load(folder).saved
    save_model(folder / "adopted", taken.model, taken.model.trained_state(), taken.tokenizer, taken.training)
    return folder / "adopted"


@pytest.mark.parametrize("kind", ["ours", "added BOS", "unadded BOS", "SentencePiece"])
def test_a_stock_model_scores_the_same_through_the_harness_s_own_class(finished_once, tmp_path, kind):
    if kind == "ours":
        folder = finished_once.results / "sft" / "model"
    elif kind == "SentencePiece":
        folder = stand_in(tmp_path, "phi3")
    else:
        folder = foreign_folder(tmp_path) if kind == "added BOS" else with_unadded_bos(foreign_folder(tmp_path))
    adapter, theirs = both(folder, 100)
    bos, eos = theirs.tokenizer.bos_token, theirs.tokenizer.eos_token
    openings = requests(
        ("Mia was", {"until": ["."], "max_gen_toks": 9}),
        (LONG, {"until": [], "max_new_tokens": 30, "num_beams": 1}),
        (f"{bos}Mia was", {"until": ["e", " t"], "max_gen_toks": 30}),
        ("Mia was", {"until": [], "max_gen_toks": 30, "repetition_penalty": 3.0}),
    )
    greedy = theirs.generate_until(openings)
    assert adapter.generate_until(openings) == greedy
    asked = requests(
        ("", " Mia was a fox."),
        ("", f"{bos}Mia"),
        ("Mia was ", "a fox"),
        (f"{bos}Mia{eos}Mia was", " a fox"),
        ("Q: é?\nA:", " 🙂"),
        (LONG, " The end"),
        ("Mia was", greedy[0][:3] or "."),
        *[("\n", "Mia")] * (kind == "added BOS"),
    )
    scores, expected = adapter.loglikelihood(asked), theirs.loglikelihood(asked)
    assert [score for score, _ in scores] == pytest.approx([score for score, _ in expected], abs=1e-3)
    assert [flag for _, flag in scores] == [flag for _, flag in expected]
    texts = requests((LONG,), ("Mia",), ("",))
    assert adapter.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts), rel=1e-5)


def test_an_answer_stops_at_the_markers_where_the_harness_s_own_class_stops(tmp_path):
    adapter, theirs = both(foreign_folder(tmp_path))
    prompt = torch.tensor([theirs.tok_encode("Mia was")])
    third = theirs.model.generate(prompt, max_new_tokens=3)[0, -1]
    marker = theirs.tokenizer.convert_tokens_to_ids("<eot>")
    with torch.no_grad():
        rows = theirs.model.get_output_embeddings().weight
        rows[marker] = 1.01 * rows[third]
    theirs.model.save_pretrained(tmp_path)
    adapter, theirs = both(tmp_path)
    asked = requests(*(("Mia was", {"until": until, "max_gen_toks": 20}) for until in ([], ["<eot>"])))
    going_on, stopped = theirs.generate_until(asked)
    assert len(going_on) > len(stopped)
    assert adapter.generate_until(asked) == [going_on, stopped]


def test_a_long_answer_leaves_the_prompt_half_the_window(tmp_path):
    adapter, theirs = both(foreign_folder(tmp_path), 64)
    short = 64 - len(theirs.tok_encode("Mia was"))
    expected = theirs.generate_until(requests((LONG, {"max_gen_toks": 32}), ("Mia was", {"max_gen_toks": short})))
    asked = requests((LONG, {"max_gen_toks": 63}), ("Mia was", {"max_gen_toks": 256}), ("Mia", {"max_gen_toks": 9}))
    assert adapter.generate_until(asked)[:2] == expected
    assert items(adapter.cut) == [0, 1]


def test_a_continuation_counts_in_full_where_the_harness_s_own_class_gives_up(tmp_path):
    adapter, theirs = both(with_unadded_bos(foreign_folder(tmp_path)), 64)
    assert len(theirs.tok_encode(" th")) >= len(theirs.tok_encode(" the"))
    (long, _), (merged, _) = adapter.loglikelihood(requests(("", LONG), (" th", "e")))
    assert long == pytest.approx(theirs.loglikelihood_rolling(requests((LONG,)))[0], rel=1e-5)
    apart = [(None, theirs.tok_encode(" th"), theirs.tok_encode("e"))]
    assert merged == pytest.approx(theirs._loglikelihood_tokens(apart)[0][0], abs=1e-3)
    assert items(adapter.cut) == [0]


def test_items_past_the_trained_length_are_counted(tmp_path):
    model = saved()
    pair = ("Mia was a fox", " and a little owl.")
    read = len(model.tokenizer.encode("".join(pair))) - 1
    for trained, expected in ((read, []), (read - 1, [1])):
        adapter = Adapter(replace(model, training=replace(model.training, seq_len=trained)))
        adapter.loglikelihood(requests(("Mia", " was"), pair))
        assert (items(adapter.past_trained), items(adapter.cut)) == (expected, [])
    hub = snakelm.load(foreign_folder(tmp_path)).saved
    assert Adapter(replace(hub, training=replace(hub.training, seq_len=8))).trained_len == 512


def test_each_sample_has_its_own_seed_and_draws_from_the_50_likeliest(tmp_path):
    adapter, theirs = both(foreign_folder(tmp_path))
    first, second = requests(*[("Mia was", {"do_sample": True, "temperature": 1.0, "max_gen_toks": 12})] * 2)
    answers = adapter.generate_until([first, first, second])
    assert len(set(answers)) == 3
    assert adapter.generate_until([second]) == answers[2:]
    flat = requests(("Mia was", {"do_sample": True, "temperature": 100.0, "max_gen_toks": 1}))
    torch.manual_seed(0)
    drawn = theirs.model.generate(
        torch.tensor([theirs.tok_encode("Mia was")] * 800), do_sample=True, temperature=100.0, max_new_tokens=1
    )
    assert set(adapter.generate_until(flat * 800)) == {theirs.tok_decode(row[-1:]) for row in drawn}


@pytest.mark.parametrize("arch", ARCHS)
def test_the_adapter_serves_every_family(arch):
    model = saved(arch)
    adapter, expected = Adapter(model), snakelm.Model(model).score("Mia was a Fox.")
    (whole, _), (first, _) = adapter.loglikelihood(requests(("", "Mia was a Fox."), ("", "Mia was")))
    assert whole == pytest.approx(-expected["loss"] * expected["tokens"], rel=1e-4)
    assert whole < first < 0
    assert adapter.generate_until(requests(("Mia was", {"max_gen_toks": 40, "temperature": 50.0}))) != [""]
