"""The CPU of a proxy and of real SGLang's HTTP process together, on long contexts.

That process is one thread. Behind a gateway it tokenizes each whole prompt, which caps a worker's turns.
"""

import asyncio
import json
import random
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
import psutil

from slime_router.cli import launch
from slime_router.core.errors import RouterError

from .bench import Bench, Row, cpu_seconds
from .corpus import Corpus
from .gateways import gateway
from .load import Kind, connect, post
from .lone import added_by
from .overhead import KINDS, OURS
from .qwen import qwen_folder

NAME = "tiny"
CONTEXT = 2**15 + 1024
# The GPU's work is not measured, so one narrow layer with random weights will do.
TINY = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1, "hidden_size": 16,
        "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1, "tie_word_embeddings": True,
        "max_position_embeddings": CONTEXT}  # fmt: skip
BROKEN = [("fastokens", "chat", "smg")]  # On fastokens 0.3.5, SGLang 0.5.23 answers its own chat route with a 500.
LIMITS: dict[Kind, float] = {"text": 1 / 5, "chat": 1 / 4}


@contextmanager
def _tiny_model(corpus: Corpus) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(corpus.model.name, folder, dirs_exist_ok=True)
        sizes = {"vocab_size": corpus.model.vocab_size, "eos_token_id": corpus.end_id}
        Path(folder, "config.json").write_text(json.dumps(TINY | sizes))
        yield folder


async def _agent(http: aiohttp.ClientSession, url: str, kind: Kind, passages: list[list[int]], corpus: Corpus) -> None:
    """Each turn adds a passage, and samples one token."""
    decode, params = corpus.model.encoder.vocabulary.decode, {"max_new_tokens": 1}
    history: Any = "" if kind == "text" else []
    for passage in passages:
        if kind == "chat":
            history.append({"role": "user", "content": decode(passage)})
            body = {"model": NAME, "messages": history, "max_tokens": 1}
            reply = json.loads(await post(http, f"{url}/v1/chat/completions", json.dumps(body).encode()))
            history.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"] or ""})
            continue
        history += decode(passage) if kind == "text" else passage
        body = {"text" if kind == "text" else "input_ids": history, "sampling_params": params, "return_logprob": True}
        reply = json.loads(await post(http, f"{url}/generate", json.dumps(body).encode()))
        history += reply["text" if kind == "text" else "output_ids"]


def _cost(bench: Bench, proxy: launch.Process, sglang: launch.Process, kind: Kind, turns: int) -> tuple[float, float]:
    """In ms a turn: the proxy's, and that of SGLang's HTTP process without its scheduler."""
    corpus, chance, size = bench.corpus, random.Random(next(bench.seeds)), bench.size(2000, 50)
    starts = [[corpus.place(chance, size) for _ in range(turns)] for _ in range(bench.size(4, 2))]
    agents = [[list(corpus.tokens[start : start + size]) for start in own] for own in starts]

    async def play() -> None:
        async with connect() as http:
            await asyncio.gather(*(_agent(http, proxy.url, kind, passages, corpus) for passages in agents))

    def spent() -> tuple[float, float]:
        return cpu_seconds(proxy), sum(psutil.Process(sglang.child.pid).cpu_times()[:2])

    before = spent()
    asyncio.run(play())
    own, theirs = (1000 * (now - then) / (len(agents) * turns) for now, then in zip(spent(), before, strict=True))
    return own, theirs


def _router(sglang: launch.Process) -> launch.Process:
    return launch.slime_router("serve", "--worker-urls", sglang.wait().url)


def with_sglang(bench: Bench) -> None:
    if not bench.sglang:
        raise RouterError("the suite with-sglang needs --sglang, a command that starts SGLang")
    bench = replace(bench, corpus=Corpus(qwen_folder().name, has_scripts=True))
    rows, totals = list[Row](), dict[tuple[str, str, str], float]()
    with _tiny_model(bench.corpus) as folder:
        flags = ["--model-path", folder, "--served-model-name", NAME, "--load-format", "dummy"]
        flags += ["--context-length", str(CONTEXT), "--max-total-tokens", str(8 * CONTEXT)]
        for backend in ("huggingface", "fastokens"):
            command = [*shlex.split(bench.sglang), *flags, "--tokenizer-backend", backend]
            with launch.Process(command) as sglang, gateway("smg", [sglang]) as smg, _router(sglang) as ours:
                proxies = {"smg": smg.wait(), OURS: ours.wait()}
                for kind in KINDS:
                    for name, proxy in proxies.items():
                        if (backend, kind, name) in BROKEN:
                            continue
                        _cost(bench, proxy, sglang, kind, turns=2)
                        rounds = [_cost(bench, proxy, sglang, kind, bench.size(16, 2)) for _ in range(bench.size(3, 1))]
                        own, theirs = map(median, zip(*rounds, strict=True))
                        totals[backend, kind, name] = own + theirs
                        rows.append(
                            {"tokenizer": backend, "callers": kind, "behind": name, "proxy": own, "SGLang": theirs}
                        )
                if backend == "huggingface":
                    bench.tables["A lone turn on SGLang, ms"] = [added_by(bench, ours, sglang)]
    bench.tables["With SGLang, CPU ms a turn"] = rows
    for kind, limit in LIMITS.items():
        share = totals["huggingface", kind, OURS] / max(totals["huggingface", kind, "smg"], 0.01)
        bench.target(f"CPU a turn with SGLang, {kind}, over that behind smg", share, limit)
