"""`snakelm serve`, through the `openai` client."""

import json
import math
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jsonschema
import openai
import pytest
import requests

import snakelm
from pipeline.config.answers import AnswerFormat
from pipeline.generation.requests import SequenceState
from pipeline.server.app import listen, server_for
from tests.answers.test_constraints import LABELS, SCHEMA, model_for
from tests.models.families import ARCHS
from tests.projects import wait_for


@contextmanager
def serving(model, key=None):
    server = server_for(model.saved, "mine", "127.0.0.1", key, 10_000)
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        try:
            with openai.OpenAI(
                base_url=url,
                api_key=key or "none",
                max_retries=0,
                http_client=openai.DefaultHttpxClient(trust_env=False),
            ) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def model():
    return model_for(None)


@pytest.fixture(scope="module")
def client(model):
    with serving(model) as client:
        yield client


def ask(client, text="Hello", **options):
    options = {"temperature": 0, "max_tokens": 12} | options
    return client.chat.completions.create(model="mine", messages=[{"role": "user", "content": text}], **options)


def post(client, **options):
    with requests.Session() as session:
        session.trust_env = False
        return session.post(f"{client.base_url}chat/completions", **{"timeout": 60} | options)


@pytest.mark.parametrize("arch", [*ARCHS, "hub"])
def test_every_family_answers_as_in_python_whole_and_streamed(arch):
    model = model_for(None, arch)
    expected = model.chat(max_tokens=6).say("Hello")
    with serving(model) as client:
        assert [one.id for one in client.models.list()] == ["mine"]
        assert ask(client, max_tokens=6).choices[0].message.content == expected
        chunks = list(ask(client, max_tokens=6, stream=True, stream_options={"include_usage": True}))
        assert "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]) == expected
        assert chunks[-1].usage.completion_tokens in range(1, 7)
        text = client.completions.create(model="mine", prompt="Once", max_tokens=6, temperature=0).choices[0].text
        assert text.split() == model.generate("Once", chat=False, max_tokens=6).split()


def test_concurrent_clients_get_what_each_would_get_alone(client):
    def answer(number):
        reply = ask(client, "Hello " * number, max_tokens=number + 2, temperature=number % 2, seed=number)
        return reply.choices[0].message.content

    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(answer, range(1, 17)))
    assert together == list(map(answer, range(1, 17)))
    assert len(set(together)) > 8


def test_a_label_comes_with_its_log_probabilities_and_its_confidence():
    model = model_for(AnswerFormat("label", LABELS))
    [expected] = model.predict("Hello")
    with serving(model) as client:
        [choice] = ask(client, temperature=None, max_tokens=None, logprobs=True, top_logprobs=20).choices
    assert (choice.message.content, choice.confidence) == (expected["prediction"], expected["confidence"])
    tokens = choice.logprobs.content
    assert bytes(byte for token in tokens for byte in token.bytes).decode() == expected["prediction"]
    assert sum(math.exp(one.logprob) for one in tokens[0].top_logprobs) == pytest.approx(1, abs=1e-4)


def test_response_format_constrains_a_model_of_free_text(client):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    for choice in ask(client, response_format=wanted, n=4, temperature=1, seed=0, max_tokens=30).choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert isinstance(json.loads(ask(client, response_format={"type": "json_object"}).choices[0].message.content), dict)


def test_a_stop_string_ends_the_answer_and_is_never_streamed(client):
    letters = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": "a"}}}
    assert ask(client, response_format=letters, stop='a"').choices[0].message.content == '"a"'
    options = {"temperature": 1, "seed": 1, "max_tokens": 60}
    whole = ask(client, **options).choices[0].message.content
    stop = whole[10:13]
    [choice] = ask(client, stop=stop, **options).choices
    assert (choice.message.content, choice.finish_reason) == (whole.partition(stop)[0], "stop")
    pieces = (chunk.choices[0].delta.content for chunk in ask(client, stop=stop, stream=True, **options))
    assert "".join(pieces) == choice.message.content


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature"),
        ({"n": 1000}, "n: "),
        ({"text": "数" * 1000}, "the prompt has"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools is not supported"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "cat"}}}}, "the schema"),
    ],
)
def test_a_bad_request_is_explained_and_the_server_goes_on(client, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        ask(client, **options)
    assert ask(client).choices


def test_a_large_request_is_refused_whether_or_not_it_states_its_size(client):
    body = json.dumps({"messages": [{"role": "user", "content": "x" * 20_000}]}).encode()
    assert post(client, data=body).status_code == 413
    assert post(client, data=iter([body]), headers={"Content-Type": "application/json"}).status_code == 413


def test_a_key_is_required_if_set_and_else_the_host_must_be_this_machine(model, client):
    assert post(client, json={}, headers={"Host": "elsewhere.example"}).status_code == 403
    with serving(model, key="secret") as guarded:
        assert ask(guarded).choices
        with pytest.raises(openai.AuthenticationError):
            guarded.with_options(api_key="guess").models.list()


@pytest.mark.parametrize("stream", [False, True])
def test_work_stops_for_a_client_that_has_left(client, monkeypatch, stream):
    sequences = []
    append = SequenceState.append

    def slowly(sequence, token):
        sequences.append(sequence)
        time.sleep(0.02)
        append(sequence, token)

    monkeypatch.setattr(SequenceState, "append", slowly)
    if stream:
        ask(client, max_tokens=400, stream=True).close()
    else:
        with pytest.raises(openai.APITimeoutError):
            ask(client, max_tokens=400, timeout=0.3)
    ask(client, max_tokens=1)
    wait_for(lambda: not any(sequence.remaining for sequence in sequences))
    assert len(sequences) < 200


def test_a_connection_sends_without_waiting_for_an_acknowledgement():
    with (
        listen("127.0.0.1", 0) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as connection,
    ):
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_port_that_is_taken_is_named():
    with listen("127.0.0.1", 0) as taken, pytest.raises(snakelm.UserError, match="Choose another with --port"):
        listen(*taken.getsockname())
