"""Wraps any snakelm model for lm-evaluation-harness. It tokenises, truncates and stops as the `hf` model does."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tokenizers
import torch

from pipeline.config.families import FOREIGN_FAMILY
from pipeline.data.batch import IGNORE, Batch
from pipeline.data.seeding import stream_seed
from pipeline.errors import UserError, needing_extra
from pipeline.evaluation.likelihood import CPU_BATCH_TOKENS, batches_by_length, row_nlls
from pipeline.generation.batching import generate_together
from pipeline.generation.constraints import constraints_for
from pipeline.generation.requests import Request
from pipeline.generation.sampling import Sampling
from pipeline.generation.text import answer_stops, chat_prompt, content_of
from pipeline.models.folders import SavedModel
from pipeline.store.atomic import read_json
from pipeline.tokenization.base import END_OF_TEXT, TokenIds, token_ids_of
from pipeline.tokenization.chat import Chat, Message
from pipeline.tokenization.jinja import RefusedChatError

with needing_extra("eval", "eval.tasks"):
    from lm_eval.api.model import LM
    from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

DEFAULT_TOP_K = 50
"""The default of `transformers`."""
SUPPORTED_OPTIONS = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p", "repetition_penalty"}
NO_OP_OPTIONS = {"num_beams": 1, "num_return_sequences": 1, "min_p": 0, "length_penalty": 1, "use_cache": True}

Window = tuple[TokenIds, int]
"""Token ids, and how many of the last ones are scored."""


def generation_options(task: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """A task's `generation_kwargs`. An unsupported one is refused, since ignoring it would change the score."""
    options = dict(normalize_gen_kwargs(dict(given), DEFAULT_MAX_GEN_TOKS))
    for key, value in options.items():
        if key not in SUPPORTED_OPTIONS and value not in (None, NO_OP_OPTIONS.get(key)):
            raise UserError(
                f"eval.tasks: {task} generates with {key}: {value}, which snakelm cannot do. "
                "Remove the task, and run the harness itself on the model's folder."
            )
    return {key: value for key, value in options.items() if value is not None}


def _as_the_harness_loads_it(saved: SavedModel) -> tuple[Callable[[str], TokenIds], TokenIds]:
    """The tokenizer's `encode`, and the prefix token that replaces an empty context.

    Unlike ours, the tokenizer that the harness loads turns the text of a special token into that token.
    """
    with TemporaryDirectory() as folder:
        saved.tokenizer.save(Path(folder), saved.training.chat)
        config = read_json(Path(folder) / "tokenizer_config.json")
        if "tokenizer_class" not in config:
            return saved.tokenizer.encode, saved.tokenizer.marker(END_OF_TEXT)
        stock = tokenizers.Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))

    def encode(text: str) -> TokenIds:
        return np.array(stock.encode(text, add_special_tokens=False).ids, dtype=np.int64)

    return encode, np.array([stock.token_to_id(config.get("bos_token") or config["eos_token"])], dtype=np.int64)


class ChatPrompt(str):
    """The harness passes prompts on as text. This one keeps its token ids, so that special tokens in it stay text."""

    tokens: TokenIds


def _without_system_turn(messages: list[Message]) -> list[Message]:
    """For templates that refuse a system message: its text goes at the start of the user's first message."""
    system, first, *rest = messages
    return [Message(role=first["role"], content=f"{system['content']}\n\n{first['content']}"), *rest]


class _Generation:
    def __init__(
        self, saved: SavedModel, prompt: TokenIds, sampling: Sampling, until: Sequence[str], *, chat: bool
    ) -> None:
        tokenizer = saved.tokenizer
        self._tokenizer = tokenizer
        self._until = [stop for stop in until if stop]
        self.chat = chat
        self.tokens = prompt[:0]
        self.ended = False
        stops = answer_stops(tokenizer) if chat else set(tokenizer.stop_ids(chat=saved.training.chat is not None))
        constraints = constraints_for(saved, stops, prompt, saved.training.answers if chat else None)
        self.request = Request(prompt, stops, sampling, self._on_token, constraints)

    def _on_token(self, token: TokenIds) -> bool:
        """Returns whether to go on. A chat model runs past a task's stop strings, since it may still be reasoning."""
        self.tokens = np.concatenate([self.tokens, token])
        self.ended = token.flat[0] in self.request.stops
        if not (self.ended or self.chat):
            self.ended = self.has_stop()
        return not self.ended

    def has_stop(self) -> bool:
        spelled = self._tokenizer.decode(self.tokens)
        return any(stop in spelled for stop in self._until)

    def text(self, hidden: Sequence[int]) -> str:
        if self.chat:
            answer = self.tokens[:-1] if self.ended else self.tokens
            shown = content_of(self._tokenizer, answer, self.request.prompt).lstrip()
        else:
            shown = self._tokenizer.decode(self.tokens[~np.isin(token_ids_of(self.tokens), hidden)])
        return str(postprocess_generated_text(shown, self._until, None))


class Adapter(LM):  # type: ignore[misc]
    checks_greedy = True
    """Whether to find out if each continuation is the greedy one, which takes a second pass."""

    def __init__(self, saved: SavedModel, seq_len: int | None = None, tuned_len: int = 0) -> None:
        """`seq_len` is the harness's `max_length`. `tuned_len` is the length of the rows of the last fine-tuning."""
        super().__init__()
        settings = saved.model.settings
        self._saved = saved
        self.seq_len = min(seq_len or settings.max_seq_len, settings.max_seq_len)
        own_length = max(saved.training.seq_len, saved.training.longest_seq_len, tuned_len)
        self.trained_len = settings.max_seq_len if settings.arch == FOREIGN_FAMILY else own_length
        self.cut: set[tuple[str, int]] = set()
        """The items, by task and number, that lost the start of a prompt or the end of an answer to `seq_len`."""
        self.past_trained: set[tuple[str, int]] = set()
        """The items of which the model read more than `trained_len` tokens at once."""
        self.unended: set[tuple[str, int]] = set()
        """The items that went through the chat template, and whose answer reached its limit without an EOS token."""
        self._encode_without_bos, self._prefix = _as_the_harness_loads_it(saved)

    def _record(self, request: Any, read: int, *, cut: bool) -> None:
        item = (request.task_name, request.doc_id)
        if cut:
            self.cut.add(item)
        if read > self.trained_len:
            self.past_trained.add(item)

    def _starts_with_prefix(self, tokens: TokenIds) -> bool:
        return np.array_equal(tokens[:1], self._prefix)

    def _encode(self, text: str) -> TokenIds:
        tokens = self._encode_without_bos(text)
        return tokens if self._starts_with_prefix(tokens) else np.concatenate([self._saved.tokenizer.bos_ids(), tokens])

    def apply_chat_template(self, chat_history: list[Message], add_generation_prompt: bool = True) -> ChatPrompt:
        """Without `add_generation_prompt`, the last message is the start of the answer."""
        tokenizer = self._saved.tokenizer
        messages = chat_history if add_generation_prompt else chat_history[:-1]
        try:
            tokens = chat_prompt(self._saved, Chat(messages=messages))
        except RefusedChatError:
            if messages[0]["role"] != "system":
                raise
            tokens = chat_prompt(self._saved, Chat(messages=_without_system_turn(messages)))
        if not add_generation_prompt:
            tokens = np.concatenate([tokens, tokenizer.encode_in_chat(chat_history[-1]["content"])])
        prompt = ChatPrompt(tokenizer.decode(tokens))
        prompt.tokens = tokens
        return prompt

    def _prompt(self, text: str) -> TokenIds:
        if isinstance(text, ChatPrompt):
            return text.tokens
        tokens = self._encode(text)
        return tokens if len(tokens) else self._prefix

    def _pair(self, context: str, continuation: str) -> tuple[TokenIds, TokenIds]:
        """A space at the context's end goes with the continuation."""
        if not context:
            after = self._encode_without_bos(continuation)
            return self._prefix, after[1:] if self._starts_with_prefix(after) else after
        stem = context.rstrip()
        after = self._encode(context + continuation)[len(self._encode(stem)) :]
        if not len(after):  # It merged into the context's last token. With no tokens it would beat every choice.
            after = self._encode_without_bos(context[len(stem) :] + continuation)
        return self._prompt(stem), after

    def _windows(self, before: TokenIds, after: TokenIds) -> list[Window]:
        """Each token of `after` is scored once. The last window reaches back as far as it can."""
        tokens = np.concatenate([before, after])
        windows = []
        for start in range(len(before), len(tokens), self.seq_len):
            end = min(start + self.seq_len, len(tokens))
            windows.append((tokens[max(0, end - self.seq_len - 1) : end], end - start))
        return windows

    def _are_greedy(self, batch: Batch) -> list[bool]:
        """Whether each row's targets are the likeliest tokens. It takes a few rows at a time, to hold fewer logits."""
        model = self._saved.model
        parts = (torch.from_numpy(part.inputs).to(model.device) for part in batch.split(CPU_BATCH_TOKENS))
        likeliest = torch.cat([model.logits(tokens_BT).argmax(-1) for tokens_BT in parts]).cpu().numpy()
        targets = token_ids_of(batch.targets, 2)
        return list(map(bool, ((likeliest == targets) | (targets == IGNORE)).all(1)))

    @torch.inference_mode()
    def _score(self, pairs: Sequence[tuple[TokenIds, TokenIds]], *, checks_greedy: bool) -> list[tuple[float, bool]]:
        model = self._saved.model
        windows = [(owner, *window) for owner, pair in enumerate(pairs) for window in self._windows(*pair)]
        sequences = [tokens for _, tokens, _ in windows]
        first_targets = [len(tokens) - count for _, tokens, count in windows]
        scores = [(0.0, checks_greedy)] * len(pairs)
        for chosen, batch in batches_by_length(model, sequences, first_targets):
            greedy = self._are_greedy(batch) if checks_greedy else [False] * len(batch)
            for index, nll, is_greedy in zip(chosen, row_nlls(model, batch).tolist(), greedy, strict=False):
                owner = windows[index][0]
                scores[owner] = (scores[owner][0] - nll, scores[owner][1] and is_greedy)
        return scores

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        pairs = [self._pair(*request.args) for request in requests]
        for request, (before, after) in zip(requests, pairs, strict=True):
            read = len(before) + len(after) - 1
            self._record(request, min(read, self.seq_len), cut=read > self.seq_len)
        return self._score(pairs, checks_greedy=self.checks_greedy)

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        pairs = [(self._prefix, self._encode(request.args[0])) for request in requests]
        for request, (_, tokens) in zip(requests, pairs, strict=True):
            self._record(request, min(len(tokens), self.seq_len), cut=False)
        return [score for score, _ in self._score(pairs, checks_greedy=False)]

    def _answer(self, request: Any, prompt: TokenIds, options: Mapping[str, Any], draw: int) -> _Generation:
        """Truncates a long prompt to leave room for the answer. Unlike in the harness, it keeps half the window.

        A chat's prompt stays whole if it fits, since a cut would break its template.
        """
        wanted = options["max_gen_toks"]
        chat = isinstance(request.args[0], ChatPrompt)
        stays_whole = chat and len(prompt) < self.seq_len
        kept = prompt if stays_whole else prompt[min(wanted, self.seq_len // 2) - self.seq_len :]
        sampling = Sampling(
            max_tokens=min(wanted, self.seq_len - len(kept)),
            temperature=float(options.get("temperature", 1.0)) if options["do_sample"] else 0.0,
            seed=stream_seed(request.task_name, request.doc_id, draw),
            top_k=options.get("top_k", DEFAULT_TOP_K),
            top_p=options.get("top_p", 1.0),
            repetition_penalty=options.get("repetition_penalty", 1.0),
        )
        return _Generation(self._saved, kept, sampling, options["until"], chat=chat)

    def generate_until(self, requests: list[Any]) -> list[str]:
        """Each sample has a seed of its own, which doesn't depend on the other tasks and items."""
        draws: Counter[tuple[str, int]] = Counter()
        asked = []
        for request in requests:
            draws[request.task_name, request.doc_id] += 1
            prompt = self._prompt(request.args[0])
            options = generation_options(request.task_name, request.args[1])
            answer = self._answer(request, prompt, options, draws[request.task_name, request.doc_id])
            asked.append((request, len(prompt), options["max_gen_toks"], answer))
        generate_together(self._saved.model, [answer.request for *_, answer in asked])
        for request, whole, wanted, answer in asked:
            kept = len(answer.request.prompt)
            ran_out = not answer.ended and len(answer.tokens) < wanted
            self._record(request, kept + len(answer.tokens) - 1, cut=kept < whole or ran_out)
            if answer.chat and not answer.ended and not answer.has_stop():
                self.unended.add((request.task_name, request.doc_id))
        hidden = list(self._saved.tokenizer.all_special_ids())
        return [answer.text(hidden) for *_, answer in asked]
