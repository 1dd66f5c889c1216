"""Any model of ours as a model of lm-evaluation-harness. It tokenises and cuts as the harness's `hf` model does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pipeline.data.batches import IGNORE, Batch
from pipeline.errors import needing_extra
from pipeline.evaluation.likelihood import CPU_BATCH_TOKENS, batched, row_nlls
from pipeline.generation.sampling import Sampling
from pipeline.generation.text import Completion, complete_together
from pipeline.models.folders import SavedModel
from pipeline.tokenization.base import END_OF_TEXT, Ids, ids_of

with needing_extra("eval", "eval.tasks"):
    from lm_eval.api.model import LM
    from lm_eval.models.utils import normalize_gen_kwargs

USUAL_NEW_TOKENS = 256


class Adapter(LM):  # type: ignore[misc]
    checks_greedy = True
    """Whether to find out if each continuation is the greedy one, which takes a second pass."""

    def __init__(self, saved: SavedModel) -> None:
        super().__init__()
        self._saved, self._longest = saved, saved.model.settings.max_seq_len
        self._before_documents = saved.tokenizer.marker(END_OF_TEXT)

    def _encode(self, text: str) -> Ids:
        tokenizer = self._saved.tokenizer
        return np.concatenate([tokenizer.lead(), tokenizer.encode(text)]) if text else self._before_documents

    def _pair(self, context: str, continuation: str) -> tuple[Ids, int]:
        """The tokens, and how many of the last are scored. A space at the context's end goes with the continuation."""
        before = self._encode(context.rstrip())
        after = self._encode(context + continuation)[len(before) :]
        if not context.strip():
            after = self._saved.tokenizer.encode(context + continuation)
        return np.concatenate([before, after])[-self._longest - 1 :], min(len(after), self._longest)

    def _are_greedy(self, batch: Batch) -> list[bool]:
        """A few rows at a time, since this holds all their logits."""
        model = self._saved.model
        parts = (torch.from_numpy(part.inputs).to(model.device) for part in batch.split(CPU_BATCH_TOKENS))
        likeliest = torch.cat([model.logits(tokens_BT).argmax(-1) for tokens_BT in parts]).cpu().numpy()
        targets = ids_of(batch.targets, 2)
        return list(map(bool, ((likeliest == targets) | (targets == IGNORE)).all(1)))

    @torch.inference_mode()
    def _score(self, pairs: Sequence[tuple[Ids, int]]) -> list[tuple[float, bool]]:
        model, scores = self._saved.model, [(0.0, True)] * len(pairs)
        real = [index for index, (_, count) in enumerate(pairs) if count]
        sequences, firsts = [pairs[i][0] for i in real], [len(pairs[i][0]) - pairs[i][1] for i in real]
        for chosen, batch in batched(model, sequences, firsts):
            greedy = self._are_greedy(batch) if self.checks_greedy else [False] * len(batch)
            for index, nll, is_greedy in zip(chosen, row_nlls(model, batch).tolist(), greedy, strict=False):
                scores[real[index]] = -nll, is_greedy
        return scores

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return self._score([self._pair(*request.args) for request in requests])

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        """Each token is scored once. The last window reaches back as far as it can."""
        totals = []
        for request in requests:
            tokens = np.concatenate([self._before_documents, self._encode(request.args[0])])
            ends = [(min(start + self._longest, len(tokens)), start) for start in range(1, len(tokens), self._longest)]
            windows = [(tokens[max(0, end - self._longest - 1) : end], end - start) for end, start in ends]
            totals.append(sum(score for score, _ in self._score(windows)))
        return totals

    def _completion(self, context: str, options: dict[str, Any]) -> Completion:
        options = normalize_gen_kwargs(options, USUAL_NEW_TOKENS)
        count, stops = min(options["max_gen_toks"], self._longest - 1), [stop for stop in options["until"] if stop]
        temperature = options.get("temperature", 1.0) if options["do_sample"] else 0.0
        sampling = Sampling(count, temperature, top_k=options.get("top_k", 0), top_p=options.get("top_p", 1.0))
        return Completion(self._saved, self._encode(context)[count - self._longest :], sampling, stops)

    def generate_until(self, requests: list[Any]) -> list[str]:
        completions = [self._completion(*request.args) for request in requests]
        complete_together(self._saved, completions)
        return [completion.before_until for completion in completions]
