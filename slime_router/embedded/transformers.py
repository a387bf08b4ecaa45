"""An engine that samples a real model, with continuous batching."""

import asyncio
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import DynamicCache

from slime_router.core.errors import RouterError
from slime_router.core.sampling import GREEDY_BELOW
from slime_router.embedded.generation import RunningRequest, Sample, SamplingParams
from slime_router.models.weights import forward, load_weights, score

UNSUPPORTED = (
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "stop_regex",
    "json_schema",
    "regex",
    "ebnf",
    "structural_tag",
)

# For each layer, keys and values of shape [batch, heads, positions, size].
Layers = list[tuple[Any, Any]]


def _layers(cache: Any) -> Layers:
    return [(layer.keys, layer.values) for layer in cache.layers]


def _sample(logits: Any, generation: RunningRequest) -> Sample:
    """As in SGLang, the logprob includes the temperature but not top-k or top-p, and greedy counts as temperature 1."""
    sampling = generation.sampling
    if len(generation.output) < sampling.min_new_tokens:
        logits[[*generation.model.stop_ids, *(sampling.stop_token_ids or ())]] = -torch.inf
    greedy = sampling.temperature < GREEDY_BELOW
    logprobs = (logits if greedy else logits / sampling.temperature).log_softmax(-1)
    if greedy:
        token = int(logprobs.argmax())
    elif sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p:
        weights, order = logprobs.exp().sort(descending=True)
        weights[(weights.cumsum(0) - weights > sampling.top_p) | (weights < sampling.min_p * weights[0])] = 0
        token = int(order[torch.multinomial(weights[: sampling.top_k if sampling.top_k > 0 else None], 1)])
    else:
        token = int(torch.multinomial(logprobs.exp(), 1))
    values, tokens = logprobs.topk(min(generation.body.get("top_logprobs_num") or 0, len(logprobs)))
    return Sample(token, float(logprobs[token]), tuple(zip(values.tolist(), tokens.tolist(), strict=True)))


class TransformersEngine:
    """Keeps one left-padded KV cache for the batch. The scheduler makes one call at a time."""

    def __init__(self, name: str, device: str | None = None, trust_remote_code: bool = False) -> None:
        self._device, self._trust = device, trust_remote_code
        self._model = load_weights(name, device, trust_remote_code)
        self._batch: list[RunningRequest] = []
        self._cache: Layers = []

    def check(self, sampling: SamplingParams) -> None:
        refused = [name for name in UNSUPPORTED if getattr(sampling, name)] + ["repetition_penalty"] * (
            sampling.repetition_penalty != 1
        )
        if refused:
            raise RouterError(f"the transformers engine does not support {refused[0]}")

    async def step(self, generations: Sequence[RunningRequest], version: str) -> list[Sample]:
        return await asyncio.to_thread(self._step, generations)

    async def score(self, ids: Sequence[int], version: str) -> list[float]:
        return await asyncio.to_thread(score, self._model, ids, [1.0] * len(ids))

    async def load(self, path: str) -> None:
        self._model = await asyncio.to_thread(load_weights, path, self._device, self._trust)
        self._batch, self._cache = [], []

    def _step(self, generations: Sequence[RunningRequest]) -> list[Sample]:
        with torch.inference_mode():
            rows = [row for row, generation in enumerate(self._batch) if generation in generations]
            batch, parts, logits = [self._batch[row] for row in rows], [], []
            if batch:
                cache, last = self._decode(batch, rows)
                parts, logits = [cache], list(last)
            prefilled: dict[tuple[int, ...], tuple[Layers, Any]] = {}
            for generation in [generation for generation in generations if generation not in batch]:
                context = (*generation.prompt, *generation.output)
                if context not in prefilled:
                    ids = torch.tensor([context], device=self._model.device)
                    last = forward(self._model, ids, fresh := DynamicCache(), logits_to_keep=1)[0, -1]
                    prefilled[context] = _layers(fresh), last
                batch.append(generation)
                parts.append(prefilled[context][0])
                logits.append(prefilled[context][1].clone())
            self._batch, self._cache = batch, self._join(parts)
            return [_sample(logits[batch.index(generation)], generation) for generation in generations]

    def _decode(self, batch: list[RunningRequest], rows: list[int]) -> tuple[Layers, Any]:
        device, cache = self._model.device, DynamicCache()
        lengths = torch.tensor([len(generation.prompt) + len(generation.output) for generation in batch], device=device)
        width, index = int(lengths.max()), slice(None) if len(rows) == len(self._batch) else rows
        for layer, (keys, values) in enumerate(self._cache):
            cache.update(keys[index, :, 1 - width :], values[index, :, 1 - width :], layer)
        logits = forward(
            self._model,
            torch.tensor([generation.output[-1:] for generation in batch], device=device),
            cache,
            attention_mask=(torch.arange(width, device=device) >= width - lengths[:, None]).long(),
            position_ids=lengths[:, None] - 1,
        )
        return _layers(cache), logits[:, -1]

    @staticmethod
    def _join(parts: list[Layers]) -> Layers:
        if len(parts) == 1:
            return parts[0]
        width = max(part[0][0].shape[2] for part in parts)

        def stack(tensors: Sequence[Any]) -> Any:
            return torch.cat([pad(tensor, (0, 0, width - tensor.shape[2], 0)) for tensor in tensors])

        return [
            (stack([keys for keys, _ in layer]), stack([values for _, values in layer]))
            for layer in zip(*parts, strict=True)
        ]
