"""The router's cache hit rate beside the ideal, and the workers' prefix-cache hit rate under each policy."""

import asyncio
import json
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, get_args

import aiohttp

from slime_router.core.config import Policy
from slime_router.core.errors import RouterError
from slime_router.training.formats import read_rows

from .bench import Bench, Row, get
from .corpus import Corpus
from .load import connect, post
from .orders import order

GROUP, CLIENTS = 8, 64
WORKERS, WORKER_CACHE_TOKENS = 4, 200_000


class Passage(NamedTuple):
    """Corpus text and an end token."""

    start: int
    length: int


Prompt = tuple[Passage, ...]
SYSTEM = Passage(0, 400)


class Player:
    """Sends prompts, and counts what a cache without a bound could have reused: the longest start seen before."""

    def __init__(self, corpus: Corpus, http: aiohttp.ClientSession, url: str) -> None:
        self.corpus, self.http, self.url = corpus, http, url
        self.ideal: Counter[str] = Counter()
        self._seen: set[Prompt] = set()

    def passage(self, chance: random.Random, least: int, most: int) -> Passage:
        length = chance.randint(least, most)
        return Passage(self.corpus.place(chance, length), length)

    def count(self, known: int, total: int) -> None:
        self.ideal.update(requests=1, request_hits=known > 0, reused_tokens=known, prompt_tokens=total)

    async def turn(self, name: str, prompt: Prompt, chance: random.Random, abort: bool = False) -> Prompt:
        starts = [prompt[:size] for size in range(1, len(prompt) + 1)]
        self.count(
            sum(start[-1].length for start in starts if start in self._seen), sum(part.length for part in prompt)
        )
        self._seen.update(starts)
        reply, corpus = self.passage(chance, 64, 512), self.corpus
        text = b"".join(corpus.text.of(part.start, part.length - 1) + corpus.end_text for part in prompt)
        rid = order(*reply, chance.uniform(0.02, 0.06), abort)
        body = b'{"rid": "%b", "sampling_params": {"max_new_tokens": %d}, "text": "%b"}' % (rid, reply.length, text)
        await post(self.http, f"{self.url}/sessions/{name}/generate", body)
        self._seen.add((*prompt, reply))
        return *prompt, reply

    async def rollout(self, number: int, turns: int, branches: int = 1, aborts: float = 0) -> None:
        chance, prompt = random.Random(number), (SYSTEM, self.passage(random.Random(-1 - number // GROUP), 100, 400))
        history: Prompt = prompt
        if aborts and number % CLIENTS == 0:
            await post(self.http, self.url + "/update_weight_version", b'{"new_version": "%d"}' % (number + 1))
        for _ in range(turns):
            ends = [await self.turn(str(number), history, chance, chance.random() < aborts) for _ in range(branches)]
            history = (*chance.choice(ends), self.passage(chance, 32, 512))

    async def replay(self, rows: list[Row]) -> None:
        """One rollout of an export, as ids. A turn that its branches share is sent once."""
        sent = set()
        for row in rows:
            known = 0
            for turn in row["turns"]:
                prompt, reply = row["tokens"][: turn["start"]], row["tokens"][turn["start"] : turn["end"]]
                if reply and (key := hash((*prompt, -1, *reply))) not in sent:
                    sent.add(key)
                    self.count(known, len(prompt))
                    body = {"rid": order(0, 0).decode(), "sampling_params": {"custom_params": {"reply": reply}}}
                    body |= {"session_id": row["rollout_id"], "input_ids": prompt}
                    await post(self.http, self.url + "/generate", json.dumps(body).encode())
                known = turn["end"]


Work = Callable[[Player], Iterator[Awaitable[None]]]


def _made_up(rollouts: int, **shape: float) -> Work:
    return lambda player: map(partial(player.rollout, **shape), range(rollouts))  # type: ignore[arg-type]


def _replayed(path: Path) -> Work:
    return lambda player: (
        player.replay(list(rows)) for _, rows in groupby(read_rows(path), lambda row: row["rollout_id"])
    )


async def _run(bench: Bench, url: str, work: Work) -> Counter[str]:
    async def client() -> None:
        for rollout in rollouts:
            await rollout

    async with connect() as http:
        rollouts = work(player := Player(bench.corpus, http, url))
        try:
            await asyncio.gather(*(client() for _ in range(CLIENTS)))
        except KeyError as error:
            raise RouterError(f"{bench.replay} is not a JSONL or Parquet export: a row lacks {error}") from None
    if not player.ideal:
        raise RouterError(f"{bench.replay} has no turns")
    return player.ideal


def hit_rate(bench: Bench) -> None:
    count = bench.size(256, 16)
    workloads = {
        "single-turn groups": _made_up(4 * count, turns=1),
        "multi-turn tool use": _made_up(count, turns=8),
        "branching": _made_up(count, turns=4, branches=3),
        "updates and aborts": _made_up(count, turns=8, aborts=0.25),
    }
    workloads = {"replay": _replayed(bench.replay)} if bench.replay else workloads
    sizes, rows = bench.variants((0.25, 1, 4, 16, 4096)), []
    with bench.worker() as worker:
        for name, work in workloads.items():
            for size in sizes:
                with bench.router([worker], "--max-cache-mb", size) as router:
                    ideal, stats = asyncio.run(_run(bench, router.wait().url, work)), get(router, "/stats")
                rows.append(
                    {
                        "workload": name,
                        "cache MB": size,
                        "requests": stats["hit_rate"]["requests"],
                        "ideal requests": ideal["request_hits"] / ideal["requests"],
                        "tokens": stats["hit_rate"]["tokens"],
                        "ideal tokens": ideal["reused_tokens"] / ideal["prompt_tokens"],
                    }
                )
            if name == "branching":
                bench.target(
                    "Token hit rate, branching, short of the ideal", rows[-1]["ideal tokens"] - rows[-1]["tokens"], 0.02
                )
            if name == "multi-turn tool use":
                share = rows[-1]["tokens"] / rows[-1]["ideal tokens"]
                bench.target("Token hit rate, multi-turn, over the ideal", share, 0.99, at_least=True)
    bench.series["Hit rate by cache size"] = rows
    bench.tables["Hit rate, default cache"] = [row for row in rows if row["cache MB"] == sizes[-1]]


def routing(bench: Bench) -> None:
    rows, work = [], _replayed(bench.replay) if bench.replay else _made_up(bench.size(256, 16), turns=8)
    for policy in bench.variants(get_args(Policy)):
        with ExitStack() as stack:
            workers = [stack.enter_context(bench.worker(WORKER_CACHE_TOKENS)) for _ in range(bench.size(WORKERS, 2))]
            router = stack.enter_context(bench.router(workers, "--policy", policy))
            ideal = asyncio.run(_run(bench, router.wait().url, work))
            counts = [Counter(get(worker, "/counts")) for worker in workers]
        total = sum(count["prompt_tokens"] for count in counts)
        rows.append(
            {
                "policy": policy,
                "cached share": sum(count["cached_tokens"] for count in counts) / total,
                "ideal": ideal["reused_tokens"] / ideal["prompt_tokens"],
                "busiest worker's share": max(count["prompt_tokens"] for count in counts) / total,
            }
        )
    bench.tables["Workers' prefix cache"] = rows
