"""Routers and scripted workers for one test, all in its event loop."""

import json
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from slime_router import SlimeRouter
from slime_router.core.config import Config
from slime_router.generate import record
from slime_router.rollouts.arrange import prepare_folder
from slime_router.training.whole_rows import whole_rows
from tests.harness import models, network, oracle
from tests.harness.serving import ServedRouter
from tests.harness.worker import Worker


class Answer(NamedTuple):
    status: int
    content: bytes
    headers: Any

    @property
    def json(self):
        return json.loads(self.content)

    @property
    def ok(self):
        assert self.status == 200, self.content
        return self.json if self.content else None

    @property
    def message(self):
        return self.json["error"]["message"]

    @property
    def events(self):
        lines = [line[6:] for line in self.content.split(b"\n") if line.startswith(b"data: ")]
        assert self.status == 200 and lines[-1] == b"[DONE]", self.content[-500:]
        return [json.loads(line) for line in lines[:-1]]


def pairs(reply):
    return [(token, logprob) for logprob, token, _ in reply["meta_info"]["output_token_logprobs"]]


def finish(reply):
    return reply["meta_info"]["finish_reason"]["type"]


def joined(events, incremental):
    """The text, ids and logprobs that a client of such a worker ends up with."""
    if not incremental:
        assert all(later["text"].startswith(earlier["text"]) for earlier, later in pairwise(events))
        events = events[-1:]
    text = "".join(event["text"] for event in events)
    return text, [token for event in events for token in event["output_ids"]], [p for e in events for p in pairs(e)]


class Http:
    """A server, as its clients see it."""

    def __init__(self, url, session):
        self.url, self.session = url, session

    async def request(self, method, path, body=None, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        headers = {"Content-Type": "application/json"} | (headers or {})
        async with self.session.request(
            method, URL(self.url + path, encoded=True), data=data, headers=headers
        ) as reply:
            return Answer(reply.status, await reply.read(), reply.headers)

    async def get(self, path, headers=None):
        return await self.request("GET", path, None, headers)

    async def post(self, path, body=None, headers=None):
        return await self.request("POST", path, body, headers)

    async def send(self, prompt, session=None, headers=None, params=None, **fields):
        body = {"text" if isinstance(prompt, str) else "input_ids": prompt, "sampling_params": params or {}}
        return await self.post("/generate", body | ({"session_id": session} if session else {}) | fields, headers)

    async def generate(self, prompt, session=None, **options):
        return (await self.send(prompt, session, **options)).ok

    async def retrieve(self, text, session=None):
        return (await self.post("/retrieve_from_text", {"text": text, "session_id": session})).ok

    async def reward(self, reward, **target):
        return (await self.post("/rewards", {"reward": reward, **target})).ok

    async def page(self, **query):
        query = {name: str(value) for name, value in query.items() if value is not None}
        return (await self.get(str(URL("/trajectories").with_query(query)))).ok

    async def groups(self, **query):
        query = {name: str(value) for name, value in query.items() if value is not None}
        return (await self.get(str(URL("/groups").with_query(query)))).ok

    async def open(self, session, **setup):
        return (await self.request("PUT", f"/sessions/{session}", setup)).ok

    async def open_group(self, name, **fields):
        return (await self.request("PUT", f"/groups/{name}", fields)).ok["sessions"]

    async def fail(self, session, **fields):
        return (await self.post("/rewards", {"session_id": session, "failed": True, **fields})).ok

    async def rows(self, **query):
        rows = []
        while True:
            rows += (page := await self.page(**query))["trajectories"]
            if page["next_cursor"] is None:
                return rows
            query["cursor"] = page["next_cursor"]

    async def stats(self):
        return (await self.get("/stats")).ok

    async def states(self):
        return [worker["state"] for worker in (await self.get("/workers")).ok["workers"]]


class Router(Http):
    """Every row and retrieval that passes through here is checked against what the workers noted."""

    def __init__(self, router, served, rig):
        super().__init__(served.url, rig.session)
        self.router, self.served, self._rig = router, served, rig
        self.pipeline = router._services.pipeline
        self.rollouts = router._services.rollouts
        self.cache = self.rollouts.cache

    async def page(self, **query):
        page = await super().page(**query)
        for row in whole_rows(page["trajectories"]):
            self._rig.check(row)
        return page

    async def retrieve(self, text, session=None):
        self._rig.check(found := await super().retrieve(text, session))
        self._check_trainable([found])
        return found

    async def rows(self, **query):
        rows = await super().rows(**query)
        if not query.keys() & {"mask_stale", "per_turn", "cursor", "layout", "model", "agent"}:
            self._check_trainable(rows)
        return rows

    def _check_trainable(self, rows):
        masked = sum(self.pipeline.stats.report()["tokens_masked"].values())
        assert oracle.untrained(rows) <= masked, "a sampled token does not train, and was not counted as masked"
        for session in {row.get("session_id") or "" for row in rows if "turns" in row} - self._rig.masked_sessions:
            own = [row for row in rows if (row["session_id"] or "") == session]
            assert oracle.shows_why_it_is_masked(own) or not oracle.untrained(own), "only other sessions were masked"

    async def stop(self):
        await self.served.stop()


class Rig(AsyncExitStack):
    async def __aenter__(self):
        await super().__aenter__()
        self.notes = set()
        self.masked_sessions = set()  # Those of which a router has logged that it masked tokens.
        record.logger.addFilter(self._note_masking)
        self.callback(record.logger.removeFilter, self._note_masking)
        self.session = await self.enter_async_context(
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=120))
        )
        return self

    def _note_masking(self, logged):
        if "tokens are masked" in logged.msg:
            self.masked_sessions.add(logged.args[1])
        return True

    def check(self, row):
        return oracle.check_row(row, lambda *note: note in self.notes)

    def note(self, prompt, reply):
        """Let the oracle know of a reply that was recorded from real SGLang."""
        context, meta = oracle.digest(prompt), reply["meta_info"]
        for token, logprob in pairs(reply):
            self.notes.add((context := oracle.extend(context, token), logprob, meta["weight_version"]))

    def http(self, url):
        return Http(url, self.session)

    async def serve(self, served):
        self.push_async_callback(served.stop)
        return await served.start()

    async def worker(self, model=None, **options):
        worker = Worker(models.load(model or models.smol()), self.notes, **options)
        worker.http = self.http(worker.url)
        await self.serve(worker.served)
        return worker

    async def router(self, *workers, args=None, port=None, **settings):
        model = workers[0].model.name if workers else models.smol()
        settings = {"hf_checkpoint": model, "worker_urls": tuple(worker.url for worker in workers)} | settings
        router = SlimeRouter(args or Config(**settings))
        return Router(router, await self.serve(ServedRouter(router, port)), self)

    async def shards(self, worker, count=2, **settings):
        """In this process, as any other router here."""
        config = Config(hf_checkpoint=worker.model.name, worker_urls=(worker.url,), shards=count, **settings)
        config = replace(config, data_dir=str(prepare_folder(config)))
        first = network.free_port(count)
        urls = [f"http://127.0.0.1:{first + shard}" for shard in range(count)]
        routers = [SlimeRouter(config, _shard=shard, _shard_urls=urls, _secret="shards") for shard in range(count)]
        return [Router(one, await self.serve(ServedRouter(one, first + at)), self) for at, one in enumerate(routers)]
