"""What stays quick when the store holds a great many rollouts."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import httpx

from slime_router import Client

from .bench import Bench
from .load import Workload

GROUP = 8
QUESTIONS = {
    "the overview": "overview",
    "health by version": "health",
    "the newest rollouts": "rollouts",
    "sorted by reward": "rollouts?sort=reward",
    "a range of rewards, by length": "rollouts?min_reward=0.2&max_reward=0.3&sort=length",
    "by metadata": "rollouts?metadata=task%3D1",
    "a task over the run": "health?metadata=task%3D1",
    "a group": "group?name=1",
}


def _milliseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - began))
    return median(times)


def viewer(bench: Bench) -> None:
    workload = Workload("ids", clients=50, turns=1, new=64, sampled=64, rollouts=bench.size(2000, 1))
    sessions: list[str] = []

    def url_of(session: str) -> str:
        sessions.append(session)
        return f"{router.url}/sessions/{session}"

    def ask(path: str) -> Any:
        return http.get(path).raise_for_status().json()

    with (
        tempfile.TemporaryDirectory() as folder,
        bench.worker() as worker,
        bench.router([worker], "--data-dir", folder) as router,
        Client(router.wait().url) as client,
        httpx.Client(base_url=f"{router.url}/ui/data", trust_env=False, timeout=600) as http,
    ):
        bench.play(workload, url_of)
        rewards = [
            {"session_id": session, "reward": at % 100 / 100, "group_id": at // GROUP, "metadata": {"task": at % 1000}}
            for at, session in enumerate(sessions)
        ]
        for first in range(0, len(rewards), 10_000):
            client.rewards(rewards[first : first + 10_000])
        began = time.perf_counter()
        while ask("overview")["pending"]:
            time.sleep(0.5)
        times = {"indexing, once": 1000 * (time.perf_counter() - began)}
        began = time.perf_counter()
        while ask("health")["pending"]:
            time.sleep(0.5)
        times["grouping, once"] = 1000 * (time.perf_counter() - began)
        times |= {name: _milliseconds(partial(ask, path)) for name, path in QUESTIONS.items()}
        [row] = client.trajectories(session_id=sessions[0], text=True)
        retrieve = partial(client.retrieve, row["prompt"] + row["response"], strict=True)
        times["retrieval by text, without a session"] = _milliseconds(retrieve)
    bench.tables[f"Among {workload.total:,} rollouts"] = [{"request": name, "ms": ms} for name, ms in times.items()]
    bench.target("The viewer's slowest page, ms", max(times[name] for name in QUESTIONS), 1000)
