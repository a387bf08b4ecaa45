"""Dynamo's mocker in the place of our simulated engine.

No rival can use its frontend's `/generate`, so the benchmark's worker stands between it and every proxy alike.
"""

import asyncio
import os
import re
from collections.abc import Sequence

import orjson

from .gpu import Gauges, Sampled
from .load import connect, post

OUTPUT_IDS = re.compile(rb'"output_ids":\[([\d,]+)\]')


class Mocker:
    def __init__(self, url: str, kv_tokens: int, scale: float) -> None:
        self.capacity = int(kv_tokens / scale)
        self._url = url
        self._http = connect()
        self._lengths: list[int] = []  # Of the requests in flight, the oldest first.
        # It outlives a run, so each run's prompts begin with other tokens, and find nothing of an earlier one's.
        self._start = list(os.urandom(4))

    async def generate(self, prompt: Sequence[int], reply: Sequence[int]) -> Sampled:
        """It makes up as many tokens as `reply` has."""
        params = {"max_new_tokens": len(reply), "ignore_eos": True}
        body = orjson.dumps({"input_ids": [*self._start, *prompt], "sampling_params": params, "stream": True})
        self._lengths.append(length := len(prompt) + len(reply))
        try:
            events = await post(self._http, f"{self._url}/generate", body)
        finally:
            self._lengths.remove(length)
        ids = orjson.loads(b"[%b]" % b",".join(OUTPUT_IDS.findall(events)))
        assert len(ids) == len(reply), f"the mocker sent {len(ids)} tokens of {len(reply)}: {events[-300:]!r}"
        return Sampled(ids, cached_tokens=0)

    def gauges(self) -> Gauges:
        """Its frontend tells none of them. Requests are taken to run for as long as they fit."""
        running = used = 0
        for length in self._lengths:
            if used + length > self.capacity:
                break
            running, used = running + 1, used + length
        return Gauges(running, len(self._lengths) - running, used / self.capacity)

    async def run(self) -> None:
        async with self._http:
            await asyncio.Event().wait()
