"""Tokenizing without blocking the event loop, and without repeating a prompt's work."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from cachetools import LRUCache

from radix.encoder import Encoder
from radix.turn import ID_BYTES
from slime_router.core.config import MB, Config
from slime_router.core.errors import PromptTooLong, RouterError
from slime_router.core.pacing import Pacer

# Up to here, a thread costs more than the few milliseconds that it would spare the loop.
INLINE_BYTES = 24_000
SHORTEST_CACHED_PART = 256
ENTRY_BYTES = 250
USUAL_TOKEN_BYTES = 4
SLICE_BYTES = 2**16
# Cutting a text adds at most about this many tokens.
SEAM_TOKENS = 32

Text = TypeVar("Text", str, bytes)


class CachedPart(NamedTuple):
    ids: bytes
    size: int


class Tokenizer:
    def __init__(
        self, encoder: Encoder, cache_bytes: float, pacer: Pacer, max_mb: float = Config.max_prompt_mb
    ) -> None:
        self._encoder = encoder
        self._pacer = pacer
        self._threads = ThreadPoolExecutor(2, "tokenize")
        self._parts: LRUCache[str, CachedPart] = LRUCache(cache_bytes, lambda part: part.size)
        self._max_mb = max_mb

    def check_size(self, size: int, most_tokens: int | None = None) -> None:
        """Tokenizing takes some hundred times a text's size in memory."""
        if size <= self._max_mb * MB:
            return
        if most_tokens and size // USUAL_TOKEN_BYTES > most_tokens:
            raise PromptTooLong(size // USUAL_TOKEN_BYTES, most_tokens - 1)
        raise RouterError(f"the prompt is larger than {self._max_mb:g} MB (--max-prompt-mb)", 413)

    async def check_fit(self, text: bytes, known_tokens: int, most_tokens: int | None) -> None:
        """Refuse a long text as soon as its first slices are seen to pass the context. The error has an estimate."""
        if most_tokens is None or len(text) <= max(most_tokens * USUAL_TOKEN_BYTES, SLICE_BYTES):
            return
        tokens = 0
        for end in range(SLICE_BYTES, len(text), SLICE_BYTES):
            ids = await self._run(self._encoder.encode, text[end - SLICE_BYTES : end].decode(errors="ignore"))
            tokens += len(ids) // ID_BYTES - SEAM_TOKENS
            if known_tokens + tokens >= most_tokens:
                raise PromptTooLong(known_tokens + tokens * len(text) // end, most_tokens - 1)

    async def _run(self, encode: Callable[[Text], bytes], text: Text) -> bytes:
        if len(text) <= INLINE_BYTES:
            return encode(text)
        return await asyncio.get_running_loop().run_in_executor(self._threads, encode, text)

    async def after(self, rest: bytes) -> bytes:
        """The packed ids of text that follows known tokens."""
        self.check_size(len(rest))
        return await self._run(self._encoder.encode_after, rest)

    async def prompt(self, text: str) -> tuple[bytes, int]:
        """The packed ids of a whole prompt, and how many were cached. Parts are cut at special tokens."""
        self.check_size(len(text))
        parts = []
        cached = 0
        for part in self._encoder.split(text, SHORTEST_CACHED_PART):
            if part not in self._parts:
                await self._pacer.step(len(part))  # Meanwhile another of its group may tokenize the same part.
            known = self._parts.get(part)
            if known is None:
                ids = await self._run(self._encoder.encode, part)
                self._remember(part, ids)
            else:
                ids = known.ids
                cached += len(ids) // ID_BYTES
            parts.append(ids)
        return self._encoder.frame(b"".join(parts)), cached

    def _remember(self, part: str, ids: bytes) -> None:
        size = len(part) + len(ids) + ENTRY_BYTES
        if size <= self._parts.maxsize:
            self._parts[part] = CachedPart(ids, size)
