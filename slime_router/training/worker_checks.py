"""Small rollouts on one worker of a router, which show whether a run on it would give right rows."""

import asyncio
import math
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import httpx

from slime_router.client.awaited import AsyncClient
from slime_router.client.calls import HttpCall, given
from slime_router.core.errors import RouterError, one_line
from slime_router.core.rows import Row
from slime_router.core.sampling import Json
from slime_router.training.verify import Distribution, verify

STORY = "Once upon a time, in a village by the sea,"
SIBLINGS = 8
COMPARED_TOKENS = 10
LOW_TEMPERATURE = 0.5
RATIO_TOLERANCE = 0.25
DRAIN_SECONDS = 10
TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


class Finding(NamedTuple):
    """A `note` is no fault, but says what could not be checked or what will be slower."""

    verdict: Literal["ok", "note", "FAIL"]
    text: str


@dataclass
class KnownScores:
    """A `Scorer` for one row, whose scores a worker has given already."""

    logprobs: list[float]
    reshapes: bool = False
    adapter: str | None = None

    def score(self, ids: Sequence[int], distributions: Sequence[Distribution]) -> list[float]:
        return self.logprobs

    def decode(self, ids: Sequence[int]) -> str:
        return ""


class WorkerCheck:
    def __init__(self, client: AsyncClient, worker: Json, policy: str) -> None:
        """`worker` is as `GET /workers` describes it, and `policy` is the router's."""
        self._client = client
        self._worker = worker
        self._policy = policy

    async def run(self) -> dict[str, Finding]:
        """By the name of each check."""
        findings = {"worker": self._health()}
        if findings["worker"].verdict == "FAIL":
            return findings
        checks: dict[str, Callable[[], Awaitable[Finding]]] = {
            "tokens": self._tokens,
            "randomness": self._randomness,
            "temperature": self._temperature,
            "abort": self._abort,
            "chat": self._chat,
        }
        for name, check in checks.items():
            try:
                findings[name] = await check()
            except (RouterError, httpx.TransportError) as error:
                findings[name] = Finding("FAIL", one_line(error))
        return findings | {"admission": self._admission()}

    def _health(self) -> Finding:
        worker = self._worker
        if worker["state"] != "healthy":
            return Finding("FAIL", f"it is {worker['state']}: {worker['problem'] or 'GET /workers has its version'}")
        if worker["tokenizer_agrees"] is False:
            return Finding("FAIL", "it has another tokenizer than the router: check --hf-checkpoint")
        if worker["tokenizer_agrees"] is None:
            return Finding("note", "it is healthy, but cannot tokenize, so its tokenizer is not checked")
        return Finding("ok", "it is healthy, and has the router's tokenizer")

    async def _tokens(self) -> Finding:
        async with self._session() as session:
            text = STORY
            for addition in ("", "\nThe next morning,"):
                text += addition
                text += (await self._generate(text, session, max_new_tokens=24, ignore_eos=True))["text"]
            rows = await self._rows(session)
        sampled = sum(turn["end"] - turn["start"] for row in rows for turn in row["turns"])
        if len(rows) != 1 or sum(rows[0]["loss_mask"]) != sampled:
            return Finding("FAIL", "two turns did not give one row in which all sampled tokens train: see GET /stats")
        try:
            scores = await self._scores(rows[0]["tokens"])
        except RouterError as error:
            return Finding("note", f"two turns give one row, but the worker cannot score it again: {error}")
        report = verify([dict(rows[0])], KnownScores(scores))
        if faults := report.faults():
            return Finding("FAIL", f"recorded logprobs differ from the worker's scores: {faults[0]}")
        if report.unjudged:
            return Finding("note", f"two turns give one row, which was not scored: {next(iter(report.unjudged))}")
        return Finding(
            "ok", f"{sampled} tokens of two turns were scored again; the largest gap is {report.largest:.1e}"
        )

    async def _scores(self, ids: list[int]) -> list[float]:
        body = {"token_ids": ids, "sampling_params": {"max_tokens": 1, "prompt_logprobs": 0}}
        scored = (await self._post("/inference/v1/generate", body))["prompt_logprobs"]
        return [candidates[str(token)]["logprob"] for token, candidates in zip(ids[1:], scored[1:], strict=True)]

    async def _randomness(self) -> Finding:
        async with self._session() as session:
            replies = await asyncio.gather(
                *(self._generate(STORY, session, max_new_tokens=12) for _ in range(SIBLINGS))
            )
        distinct = len({tuple(reply["output_ids"]) for reply in replies})
        if distinct <= SIBLINGS // 4:  # Rounding can tell even greedy replies apart.
            cause = "look for a fixed seed, a default top_k, or speculation"
            return Finding("FAIL", f"{SIBLINGS} samples at temperature 1 gave only {distinct} distinct: {cause}")
        return Finding("ok", f"{SIBLINGS} samples at temperature 1 gave {distinct} distinct replies")

    async def _temperature(self) -> Finding:
        """At half the temperature, the logprobs of the likeliest tokens lie twice as far apart."""
        if self._worker["engine"] == "trtllm":
            return Finding("note", "TensorRT-LLM's logprobs are raw, so train at temperature 1")
        at_one, at_half = await self._spread_at(1.0), await self._spread_at(LOW_TEMPERATURE)
        seen = at_one / at_half if at_half else math.inf
        if not math.isclose(seen, LOW_TEMPERATURE, rel_tol=RATIO_TOLERANCE):
            cause = "they are raw, or the worker forces a temperature of its own"
            return Finding("FAIL", f"at temperature {LOW_TEMPERATURE}, logprobs look like those at {seen:.2g}: {cause}")
        return Finding("ok", f"at temperature {LOW_TEMPERATURE}, logprobs are those of that temperature")

    async def _spread_at(self, temperature: float) -> float:
        async with self._session() as session:
            fields = {"return_logprob": True, "top_logprobs_num": COMPARED_TOKENS}
            reply = await self._generate(STORY, session, fields, max_new_tokens=1, temperature=temperature)
        logprobs = [entry[0] for entry in reply["meta_info"]["output_top_logprobs"][0]]
        return float(max(logprobs) - min(logprobs))

    async def _abort(self) -> Finding:
        async with self._session() as session:
            long = asyncio.ensure_future(
                self._generate(STORY, session, {"rid": session}, max_new_tokens=1000, ignore_eos=True)
            )
            try:
                await self._generate(STORY, session, max_new_tokens=2)  # By its end, the long one is running.
                began = time.monotonic()
                await self._client.request("POST", "/abort_request", {"rid": session})
                done, _ = await asyncio.wait([long], timeout=DRAIN_SECONDS)
                if not done:
                    return Finding("FAIL", f"an aborted request was still running after {DRAIN_SECONDS} s")
            finally:
                long.cancel()
        if long.result()["meta_info"]["finish_reason"]["type"] != "abort":
            return Finding("note", "a request of 1000 tokens ended before its abort took effect")
        return Finding("ok", f"an aborted request ended within {time.monotonic() - began:.2f} s")

    async def _chat(self) -> Finding:
        messages: list[Json] = [{"role": "user", "content": "What is the weather in Paris?"}]
        async with self._session() as session:
            first = await self._answer(messages, session)
            calls = first.get("tool_calls") or []
            results = [{"role": "tool", "tool_call_id": call["id"], "content": "Sunny"} for call in calls]
            await self._answer([*messages, first, *(results or [{"role": "user", "content": "And in Rome?"}])], session)
            rows = await self._rows(session)
        if len(rows) > 1:
            return Finding("note", "the template rewrites earlier replies, so each turn of a chat is a row of its own")
        parsed = "the model's call was parsed" if calls else "the format of calls is known, though the model made none"
        return Finding("ok", f"two turns with a tool give one row, and {parsed}")

    def _admission(self) -> Finding:
        if self._policy != "rollout_aware":
            return Finding("note", f"it is off under --policy {self._policy}")
        if not self._worker["kv_tokens"]:
            return Finding("note", "the worker names no size of a prefix cache, so it begins at the first eviction")
        return Finding("ok", f"it is on, for a KV cache of {self._worker['kv_tokens']:,} tokens")

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[str]:
        async with self._client.session(f"check-{uuid.uuid4().hex}", delete=True, train=False) as session:
            yield session.id

    async def _post(self, path: str, body: Json, session: str | None = None) -> Json:
        headers = given(**{"X-Worker-Id": self._worker["id"], "X-Session-Id": session})
        reply: Json = await self._client.send(HttpCall("POST", path, session, body, headers=headers))
        return reply

    async def _generate(self, text: str, session: str, fields: Json | None = None, **sampling: object) -> Json:
        body = {"text": text, "sampling_params": {"temperature": 1.0} | sampling} | (fields or {})
        return await self._post("/generate", body, session)

    async def _answer(self, messages: list[Json], session: str) -> Json:
        body = {"messages": messages, "tools": [TOOL], "max_tokens": 48, "temperature": 1.0}
        message: Json = (await self._post("/v1/chat/completions", body, session))["choices"][0]["message"]
        return message

    async def _rows(self, session: str) -> list[Row]:
        return [row async for row in self._client.trajectories(session_id=session, train=False)]
