"""The bodies of OpenAI's responses, whole and streamed."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from pipeline.server.choices import Choice, Delta, ScoredToken


def _spelled(token: ScoredToken) -> str:
    return token.piece.decode(errors="backslashreplace")


def _chat_token(token: ScoredToken) -> dict[str, Any]:
    return {"token": _spelled(token), "logprob": token.log_prob, "bytes": list(token.piece)}


def chat_choice(delta: Delta, *, streams: bool, logprobs: bool) -> dict[str, Any]:
    message = {"role": "assistant", "content": delta.text}
    if delta.reasoning:
        message["reasoning_content"] = delta.reasoning
    tokens = [_chat_token(one) | {"top_logprobs": list(map(_chat_token, one.likeliest))} for one in delta.tokens]
    choice = {
        "index": delta.index,
        "delta" if streams else "message": message,
        "logprobs": {"content": tokens} if logprobs else None,
        "finish_reason": delta.finish_reason,
    }
    return choice if delta.confidence is None else choice | {"confidence": delta.confidence}


def text_choice(delta: Delta, *, logprobs: bool) -> dict[str, Any]:
    tokens = list(map(_spelled, delta.tokens))
    scores = {
        "tokens": tokens,
        "token_logprobs": [token.log_prob for token in delta.tokens],
        "top_logprobs": [{_spelled(one): one.log_prob for one in token.likeliest} for token in delta.tokens],
        "text_offset": list(accumulate(map(len, tokens), initial=0))[:-1],
    }
    return {
        "index": delta.index,
        "text": delta.reasoning + delta.text,
        "logprobs": scores if logprobs else None,
        "finish_reason": delta.finish_reason,
    }


def usage(choices: Sequence[Choice], per_prompt: int) -> dict[str, int]:
    prompt = sum(len(choice.completion.request.prompt) for choice in choices[::per_prompt])
    written = sum(len(choice.completion.tokens) + choice.completion.finished for choice in choices)
    return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}


def error_body(message: str, kind: str = "invalid_request_error") -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}
