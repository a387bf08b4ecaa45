"""What the operations on all sessions cost, with few sessions and with ten times as many."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import aiohttp

from slime_router.cli import launch
from slime_router.core.errors import RouterError

from .bench import Bench, cpu_seconds
from .load import connect

GROUP_SIZE = 8
AT_ONCE = 256
BUSY_SHARE = 0.8  # Each generation takes two of the router's files, and many machines allow only 20,000.
ENDLESS = {"text": "Hi", "sampling_params": {"max_new_tokens": 1000, "ignore_eos": True}}


class Trainer:
    def __init__(self, http: aiohttp.ClientSession, url: str, count: int) -> None:
        self._http = http
        self._url = url
        self._count = count
        self._sessions: list[str] = []
        self._generations: list[asyncio.Task[Any]] = []

    async def _ask(self, method: str, path: str, body: Any = None) -> Any:
        async with self._http.request(method, self._url + path, json=body) as reply:
            content = await reply.read()
        if reply.status != 200:
            raise RouterError(f"{path} answered {reply.status}: {content[:300]!r}")
        return json.loads(content)

    async def _ask_all(self, method: str, calls: Iterable[tuple[str, Any]]) -> list[Any]:
        room = asyncio.Semaphore(AT_ONCE)

        async def ask(path: str, body: Any) -> Any:
            async with room:
                return await self._ask(method, path, body)

        return await asyncio.gather(*(ask(*call) for call in calls))

    async def _until_load(self, load: int) -> None:
        while (await self._ask("GET", "/workers"))["workers"][0]["load"] != load:  # noqa: ASYNC110
            await asyncio.sleep(0.1)

    async def open(self) -> None:
        body = {"size": GROUP_SIZE, "timeout": 3600}
        groups = await self._ask_all("PUT", ((f"/groups/{name}", body) for name in range(self._count // GROUP_SIZE)))
        self._sessions = [session["session_id"] for group in groups for session in group["sessions"]]

    async def generate(self) -> None:
        for session in self._sessions[: int(BUSY_SHARE * self._count)]:
            self._generations.append(asyncio.create_task(self._ask("POST", f"/sessions/{session}/generate", ENDLESS)))
            if len(self._generations) % AT_ONCE == 0:
                await self._until_load(len(self._generations))
        await self._until_load(len(self._generations))

    async def list_open(self) -> None:
        for name, count in (("sessions", self._count), ("groups", self._count // GROUP_SIZE)):
            path = "/sessions" if name == "sessions" else "/groups/open?limit=10000"
            if len((await self._ask("GET", path))[name]) != count:
                raise RouterError(f"{path} did not list all {count}")

    async def suspend(self) -> None:
        await self._ask_all("POST", (("/suspend", {"session_id": session}) for session in self._sessions))
        await self._until_load(0)

    async def fail(self) -> None:
        await self._ask("POST", "/rewards", [{"session_id": session, "failed": True} for session in self._sessions])
        await asyncio.gather(*self._generations)

    async def read_groups(self) -> None:
        cursor, left = "", self._count // GROUP_SIZE
        while left:
            page = await self._ask("GET", f"/groups?wait=5&cursor={cursor}")
            cursor, left = page["next_cursor"], left - page["skipped"]["failed"]


async def _costs(router: launch.Process, count: int) -> dict[str, float]:
    """In ms of the router's CPU for each session."""
    async with connect() as http:
        trainer, costs = Trainer(http, router.url, count), {}
        steps: dict[str, Callable[[], Awaitable[None]]] = {
            "open in groups": trainer.open,
            "start generations": trainer.generate,
            "list sessions and groups": trainer.list_open,
            "suspend": trainer.suspend,
            "fail": trainer.fail,
            "read the groups": trainer.read_groups,
        }
        for name, step in steps.items():
            before = cpu_seconds(router)
            await step()
            costs[name] = 1000 * (cpu_seconds(router) - before) / count
        return costs


def sessions(bench: Bench) -> None:
    costs = {}
    for count in (bench.size(1000, 16), bench.size(10_000, 160)):
        flags = "--engine", "echo", "--delay", bench.size(2, 1), "--model", bench.corpus.model.name
        with launch.slime_router("worker", *flags) as worker, bench.router([worker]) as router:
            costs[count] = asyncio.run(_costs(router.wait(), count))
    few, many = costs.values()
    bench.tables["Operations on all sessions, CPU ms a session"] = [
        {"operation": name} | {f"{count} sessions": spent[name] for count, spent in costs.items()} for name in few
    ]
    bench.target("CPU a session, with ten times the sessions", sum(many.values()) / sum(few.values()), 1.5)
