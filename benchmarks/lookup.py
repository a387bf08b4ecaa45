"""The index alone: beside pygtrie, beside tokenizing the whole prompt, and as it fills."""

import json
import math
import random
import timeit
import tracemalloc
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import pygtrie

from radix.bounded import BoundedForest
from radix.forest import NewTurn
from radix.index import Search
from radix.turn import PromptText, Shown, Span, Turn, pack_ids
from slime_router.core.config import MB

from .bench import Bench

SYSTEM_TOKENS, TASK_TOKENS, REPLY_TOKENS, LONG_TOKENS = 200, 100, 32, 16_384


def _microseconds(work: Callable[[Any], object], keys: list[Any]) -> float:
    return 1e6 * min(timeit.repeat(lambda: list(map(work, keys)), number=1, repeat=5)) / len(keys)


def _store(owner: BoundedForest, prompt: bytes, reply: bytes) -> bytes:
    """Returns the prompt that continues it. The ids do not matter to a lookup by text, only that there are some."""
    sampled, stamp = pack_ids([1] * REPLY_TOKENS), owner.clock.next()
    turn = Turn(
        id=stamp,
        asked=stamp,
        start=1,
        own_context=pack_ids([owner.forest.turns]),
        sampled=sampled,
        logprobs=sampled,
        spans=(Span("0", 0, 0, REPLY_TOKENS),),
        shown=Shown(REPLY_TOKENS),
        finish="stop",
    )
    owner.insert(None, [NewTurn(turn, PromptText(False, prompt), reply_text=reply)])
    return prompt + reply + b" and then"


def lookup(bench: Bench) -> None:
    corpus, chance, search = bench.corpus, random.Random(0), Search("")

    def passage(length: int, start: int | None = None) -> bytes:
        spelled = corpus.text.of(corpus.place(chance, length) if start is None else start, length)
        return str(json.loads(b'"%b"' % spelled)).encode()

    tracemalloc.start()
    cache, theirs = BoundedForest(math.inf), pygtrie.CharTrie()
    turns = [(passage(LONG_TOKENS), passage(REPLY_TOKENS)) for _ in range(bench.size(16, 2))]
    empty = tracemalloc.get_traced_memory()[0]
    keys = [_store(cache, *turn) for turn in turns]
    ours = tracemalloc.get_traced_memory()[0] - sum(map(len, keys))
    theirs.update({(prompt + reply).decode(): None for prompt, reply in turns})
    both = tracemalloc.get_traced_memory()[0] - sum(map(len, keys))
    tracemalloc.stop()
    texts = [key.decode() for key in keys]
    assert all(cache.forest.by_text.find(key, search) for key in keys)
    bench.tables[f"One lookup of {LONG_TOKENS} tokens, {len(keys)} stored"] = [
        {"way": way, "µs": _microseconds(work, given), "MB held": size / MB}
        for way, work, given, size in (
            ("our index", lambda key: cache.forest.by_text.find(key, search), keys, ours - empty),
            ("pygtrie", theirs.longest_prefix, texts, both - ours),
            ("tokenizing it all", corpus.model.encoder.encode_prompt, texts, 0),
        )
    ]

    def filled(count: int) -> Callable[[], float]:
        cache, system = BoundedForest(math.inf), passage(SYSTEM_TOKENS, 0)
        keys = [_store(cache, system + passage(TASK_TOKENS), passage(REPLY_TOKENS)) for _ in range(count)]
        return partial(_microseconds, lambda key: cache.forest.by_text.find(key, search), chance.choices(keys, k=2000))

    # The two sizes take turns, so that a slow spell of the machine falls on both.
    timers = {count: filled(count) for count in (bench.size(10_000, 100), bench.size(100_000, 1000))}
    rounds = [{count: timer() for count, timer in timers.items()} for _ in range(bench.size(15, 1))]
    rows = [{"stored prompts": count, "µs": median(times[count] for times in rounds)} for count in timers]
    bench.tables["Lookup as the index fills"] = rows
    bench.target("Lookup with ten times the stored prompts", rows[1]["µs"] / rows[0]["µs"], 1.5)
