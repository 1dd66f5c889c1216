"""The endpoints of the server."""

import asyncio
import json
import socket
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from pipeline.errors import UserError
from pipeline.generation.batching import continuations
from pipeline.generation.sampling import LogProbs, Sampling
from pipeline.generation.text import Completion, chat_prompt, text_prompt
from pipeline.models.folders import SavedModel
from pipeline.server.choices import Choice, Delta, Deltas
from pipeline.server.guard import Guard, is_loopback
from pipeline.server.protocol import MOST_CHOICES, ChatRequest, CompletionRequest, Generation
from pipeline.server.responses import chat_choice, error_body, text_choice, usage
from pipeline.server.scheduler import Scheduler
from pipeline.tokenization.jinja import RefusedChatError

CHAT_TOKENS = 1024
TEXT_TOKENS = 16
"""The default limits of an answer and of a continuation. The second is OpenAI's."""
OPENAI_TEMPERATURE = 1.0
CLIENT_LEFT = 499

AsChoice = Callable[[Delta], dict[str, Any]]


async def _has_left(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


class _Reply:
    """The choices of one request. They are decoded for as long as their deltas are read."""

    def __init__(self, api: "Api", body: Generation, completions: Sequence[Completion], kind: str) -> None:
        self._api = api
        self._body = body
        self._deltas = Deltas()
        self._choices = [
            Choice(index, completion, api.saved.tokenizer, body.stop, self._deltas, streams=body.stream)
            for index, completion in enumerate(completions)
        ]
        self._head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": api.name}

    async def _decoded(self) -> AsyncIterator[Delta]:
        for choice in self._choices:
            self._api.scheduler.submit(choice.job)
        unfinished = len(self._choices)
        while unfinished:
            delta = await self._deltas.get()
            if isinstance(delta, Exception):
                raise HTTPException(500, f"decoding failed: {delta}")
            unfinished -= delta.finish_reason is not None
            yield delta

    def _abandon(self) -> None:
        for choice in self._choices:
            choice.is_abandoned = True

    async def _events(self, as_choice: AsChoice) -> AsyncIterator[str]:
        def event(body: dict[str, Any]) -> str:
            return f"data: {json.dumps(body)}\n\n"

        try:
            async for delta in self._decoded():
                yield event(self._head | {"choices": [as_choice(delta)]})
            if self._body.stream_options.include_usage:
                yield event(self._head | {"choices": [], "usage": usage(self._choices, self._body.n)})
            yield "data: [DONE]\n\n"
        except HTTPException as error:
            yield event(error_body(error.detail, "server_error"))
        finally:
            self._abandon()

    async def _whole(self, as_choice: AsChoice) -> Response:
        deltas = sorted([delta async for delta in self._decoded()], key=lambda delta: delta.index)
        choices = list(map(as_choice, deltas))
        return JSONResponse(self._head | {"choices": choices, "usage": usage(self._choices, self._body.n)})

    async def send(self, request: Request, as_choice: AsChoice) -> Response:
        if self._body.stream:
            return StreamingResponse(self._events(as_choice), media_type="text/event-stream")
        whole = asyncio.create_task(self._whole(as_choice))
        left = asyncio.create_task(_has_left(request))
        try:
            await asyncio.wait((whole, left), return_when=asyncio.FIRST_COMPLETED)
            return whole.result() if whole.done() else Response(status_code=CLIENT_LEFT)
        finally:
            self._abandon()
            whole.cancel()
            left.cancel()


class Api:
    def __init__(self, saved: SavedModel, name: str) -> None:
        self.saved = saved
        self.name = name
        self._created = int(time.time())
        continuations(saved.model, [text_prompt(saved, "")], Sampling(1))  # So the first client waits for no compiler.
        self.scheduler = Scheduler(saved.model)

    def _check(self, completions: Sequence[Completion]) -> None:
        longest = self.saved.model.settings.max_seq_len
        if len(completions) > MOST_CHOICES:
            raise UserError(f"a request may ask for {MOST_CHOICES} choices, and this one asks for {len(completions)}")
        if (length := max(len(completion.request.prompt) for completion in completions)) > longest:
            raise UserError(f"the prompt has {length:,} tokens, and the model takes at most {longest:,}")

    async def model(self) -> dict[str, Any]:
        return {"id": self.name, "object": "model", "created": self._created, "owned_by": "snakelm"}

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.model()]}

    async def chat(self, body: ChatRequest, request: Request) -> Response:
        own = self.saved.answers
        answers = body.answer_format(own)
        prompt = chat_prompt(self.saved, body.chat)
        defaults: dict[str, Any] = {
            "max_tokens": max(CHAT_TOKENS, own.max_tokens),
            "temperature": own.temperature(OPENAI_TEMPERATURE),
        }
        completions = [
            Completion(self.saved, prompt, body.sampling(choice, **defaults), answers, LogProbs(body.top_logprobs))
            for choice in range(body.n)
        ]
        self._check(completions)
        reply = _Reply(self, body, completions, "chat.completion.chunk" if body.stream else "chat.completion")
        return await reply.send(request, partial(chat_choice, streams=body.stream, logprobs=body.logprobs))

    async def complete(self, body: CompletionRequest, request: Request) -> Response:
        completions = [
            Completion(
                self.saved,
                prompt,
                body.sampling(choice, max_tokens=TEXT_TOKENS, temperature=OPENAI_TEMPERATURE),
                log_probs=None if body.logprobs is None else LogProbs(body.logprobs),
            )
            for prompt in (text_prompt(self.saved, text) for text in body.prompt)
            for choice in range(body.n)
        ]
        self._check(completions)
        reply = _Reply(self, body, completions, "text_completion")
        return await reply.send(request, partial(text_choice, logprobs=body.logprobs is not None))


def _as_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        kind = "server_error" if error.status_code >= 500 else "invalid_request_error"
        return JSONResponse(error_body(error.detail, kind), error.status_code)
    problem = str(error)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc'][1:])) or 'the request'}: {first['msg']}"
    return JSONResponse(error_body(problem.encode(errors="replace").decode()), 400)


def build_app(saved: SavedModel, name: str) -> FastAPI:
    api = Api(saved, name)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        api.scheduler.stop()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.get("/v1/models")(api.models)
    app.get("/v1/models/{name:path}")(api.model)
    app.post("/v1/chat/completions")(api.chat)
    app.post("/v1/completions")(api.complete)
    for kind in (HTTPException, RequestValidationError, UserError, RefusedChatError):
        app.add_exception_handler(kind, _as_response)
    return app


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {host}, port {port}: {error}. Choose another with --port.") from None
    # Its connections inherit this. Without it, a response's body waits 40 ms for the client to acknowledge the headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def server_for(saved: SavedModel, name: str, host: str, key: str | None, max_bytes: int) -> uvicorn.Server:
    app = Guard(build_app(saved, name), key, max_bytes, is_local=is_loopback(host))
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5))
