"""What sharing prefixes saves: in the router's memory and disk, in pages, and in a training step."""

import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from radix.turn import unpack_ids
from slime_router import Client, collate
from slime_router.cli import launch
from slime_router.core.config import MB
from slime_router.core.extras import require
from slime_router.rollouts.filters import Layout

from .bench import Bench, Row, get, require_recorded
from .orders import order

# It drops the reasoning of earlier replies, as those of Qwen3, GLM and DeepSeek do.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content.split('</think>')[-1] }}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


@contextmanager
def _router(bench: Bench) -> Iterator[launch.Process]:
    with tempfile.TemporaryDirectory() as folder, bench.worker() as worker:
        (template := Path(folder) / "template.jinja").write_text(TEMPLATE)
        with bench.router([worker], "--data-dir", folder, "--chat-template", template) as router:
            yield router.wait()


def _chat(bench: Bench, url: str, session: str, turns: int, sizes: tuple[int, int, int], n: int = 1) -> None:
    """`sizes` are the tokens of a question, of the reasoning and of the answer."""
    corpus, chance, messages = bench.corpus, random.Random(session), []

    def passage(length: int) -> str:
        start = corpus.place(chance, length)
        return corpus.model.encoder.vocabulary.decode(corpus.tokens[start : start + length]).strip()

    with httpx.Client(base_url=url, trust_env=False, timeout=600) as http:
        for _ in range(turns):
            messages.append({"role": "user", "content": passage(sizes[0])})
            for _ in range(n):
                reply = unpack_ids(
                    corpus.model.encoder.encode(f"<think>{passage(sizes[1])}</think>A {passage(sizes[2])}")
                )
                body = {"rid": order(0, 0).decode(), "custom_params": {"reply": [*reply, corpus.end_id]}}
                answer = http.post(f"/sessions/{session}/v1/chat/completions", json=body | {"messages": messages})
            messages.append(answer.raise_for_status().json()["choices"][0]["message"])


def _page(router: launch.Process, session: str, layout: Layout) -> httpx.Response:
    query = {"session_id": session, "layout": layout, "limit": "10000"}
    return httpx.get(f"{router.url}/trajectories", params=query, trust_env=False, timeout=600).raise_for_status()


def storage(bench: Bench) -> None:
    rows: list[Row] = []
    for turns in (bench.size(20, 2), bench.size(200, 20)):
        with _router(bench) as router:
            empty = get(router, "/stats")["disk_bytes"]
            _chat(bench, router.url, "s", turns, (200, 300, 175))
            stats = get(router, "/stats")
            sizes = {"memory MB": stats["memory"]["bytes"], "disk MB": stats["disk_bytes"] - empty}
            sizes["tree page MB"] = len(_page(router, "s", "tree").content)
            sizes["flat page MB"] = len(_page(router, "s", "flat").content)
            rows.append(
                {"turns": turns, "rows": stats["trajectories"]} | {name: size / MB for name, size in sizes.items()}
            )
    bench.tables["A reasoning chat"] = rows
    for name in ("memory MB", "disk MB", "tree page MB"):
        bench.target(f"Ten times the turns of a reasoning chat: {name}", rows[1][name] / max(rows[0][name], 1e-3), 15)
    bench.tables["Many replies to one prompt"] = [_one_prompt(bench, bench.size(100_000, 1000), bench.size(640, 4))]


def _one_prompt(bench: Bench, length: int, replies: int) -> Row:
    prompt = random.Random(0).choices(range(1000, 40_000), k=length)
    with _router(bench) as router, Client(router.url) as client:
        empty = get(router, "/stats")["disk_bytes"]
        client.generate(input_ids=prompt, sampling_params={"n": replies}, rid=order(1, 16).decode())
        stats = require_recorded(router, replies)
    sizes = {"memory MB": stats["memory"]["bytes"] / MB, "disk MB": (stats["disk_bytes"] - empty) / MB}
    return {"prompt tokens": length, "n": replies} | sizes


def _training_step(model: Any, rows: list[Row], layout: Layout) -> tuple[int, float]:
    """Its tokens and its seconds. Flat rows go one at a time, so that none is padded."""
    tokens, began = 0, time.monotonic()
    for some in [rows] if layout == "tree" else [[row] for row in rows]:
        batch = collate(some, layout="tree", config=model.config)
        batch.logprobs(model).sum().backward()
        tokens += batch["input_ids"].numel()
    model.zero_grad()
    return tokens, time.monotonic() - began


def trees(bench: Bench) -> None:
    require("torch", "torch", "the trees suite")
    from slime_router.models.weights import load_weights

    model, rows = load_weights(bench.corpus.model.name, "cpu"), []
    with _router(bench) as router:
        _chat(bench, router.url, "group", 1, (bench.size(1000, 20), bench.size(60, 2), bench.size(20, 2)), n=8)
        _chat(bench, router.url, "chat", bench.size(50, 2), (4, 8, 3))
        for session, name, least in (
            ("group", "8 replies to a long prompt", 3),
            ("chat", "a 50-turn reasoning chat", 10),
        ):
            given = _page(router, session, "flat").json()["trajectories"]
            (flat_tokens, flat_seconds), (tokens, seconds) = (
                _training_step(model, given, "flat"),
                _training_step(model, given, "tree"),
            )
            row = {"workload": name, "flat tokens": flat_tokens, "tree tokens": tokens}
            rows.append(row | {"flat seconds": flat_seconds, "tree seconds": seconds})
            bench.target(f"Times fewer tokens as a tree, {name}", flat_tokens / tokens, least, at_least=True)
    bench.tables["A training step"] = rows
