"""A worker's events go straight to the client, and are parsed later. The turn must come out the same."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from slime_router.engines import sglang_batches
from slime_router.engines.sglang_replies import EventReader
from tests.harness.oracle import trained
from tests.harness.rig import finish, joined
from tests.harness.serving import until
from tests.harness.worker import ABORT, HOLD

pytestmark = [pytest.mark.sockets, pytest.mark.parametrize("incremental", [False, True])]
WORDS = " a b c d e f g h i j k l"


class Counting:
    def __init__(self, app, router):
        self.app = app

    async def __call__(self, scope, receive, send):
        async def noting(message):
            Counting.seen = getattr(Counting, "seen", b"") + message.get("body", b"")
            await send(message)

        await self.app(scope, receive, noting)


@pytest.fixture
async def worker(rig, incremental):
    return await rig.worker(incremental=incremental, delay=0.004, version="1")


@pytest.fixture
async def router(rig, worker):
    return await rig.router(worker, stream_interval=1)


async def streamed(router, incremental, **options):
    events = (await router.send("Q", stream=True, **options)).events
    text, ids, logprobs = joined(events, incremental)
    [row] = await router.rows()
    assert (ids, logprobs) == (trained(row), list(zip(row["tokens"], row["rollout_logp"], strict=True))[1:])
    return text, events, row


async def test_most_events_are_never_parsed_by_themselves(router, worker, incremental, monkeypatch):
    read, original = [], EventReader.read
    monkeypatch.setattr(EventReader, "read", lambda self, body: read.append(body) or original(self, body))
    monkeypatch.setattr(sglang_batches, "MOST_UNPARSED", 25)
    worker.say(WORDS * 5)
    text, events, _ = await streamed(router, incremental, rid="~")  # The worker gets another rid than this one.
    assert (text, {event["meta_info"]["id"] for event in events}) == (WORDS * 5, {"~"})
    assert len(read) < len(events) / 2


async def test_a_middleware_sees_every_event(rig, worker, incremental):
    paths = [f"{__name__}.Counting"]
    settings = {"worker_urls": (worker.url,), "hf_checkpoint": worker.model.name, "stream_interval": 1}
    router = await rig.router(args=SimpleNamespace(slime_router_middleware_paths=paths, **settings))
    worker.say(WORDS)
    Counting.seen = b""
    assert (await router.send("Q", stream=True)).content == Counting.seen


async def test_a_resume_goes_on_from_what_was_relayed(router, worker, incremental):
    first, *rest = worker.ids("🦩")
    worker.say(WORDS, [first], ABORT)
    worker.say(rest, WORDS)
    assert (await streamed(router, incremental))[0] == f"{WORDS}🦩{WORDS}"


async def test_another_worker_goes_on_from_what_was_relayed(rig, router, worker, incremental):
    worker.say(WORDS, HOLD)
    call = asyncio.ensure_future(streamed(router, incremental))
    await until(lambda: any(len(one.output) == 12 for one in worker.scheduler.running))
    await router.post("/workers", {"url": (await rig.worker(incremental=incremental, version="1")).url})
    await worker.die()
    assert (await call)[0] == WORDS + " ok"


async def test_only_the_event_after_an_update_is_a_range(rig, incremental):
    worker = await rig.worker(incremental=incremental, delay=0.02, version="1", old=True)
    worker.say(WORDS, lambda: worker.set_version("2"), WORDS)
    _, _, row = await streamed(await rig.router(worker, stream_interval=1), incremental)
    assert [(span["version"], span.get("through")) for span in row["weight_versions"]] == [
        ("1", None),
        ("1", "2"),
        ("2", None),
    ]


async def test_a_client_that_leaves_has_all_that_it_got_recorded(router, worker, incremental):
    sampled = worker.say(WORDS, HOLD)
    async with router.session.post(f"{router.url}/generate", json={"text": "Q", "stream": True}) as reply:
        while json.loads((await reply.content.readuntil(b"\n\n"))[6:])["meta_info"]["completion_tokens"] < len(sampled):
            pass
        reply.close()
    await until(lambda: not router.pipeline.in_flight)
    assert [trained(row) for row in await router.rows()] == [sampled]


async def test_a_relayed_event_that_cannot_be_read_ends_the_stream_as_an_abort(router, worker, incremental):
    def garble(reply, generation):
        if len(generation.output) > 8 and not generation.finish:
            reply["output_ids"] = "garbled"

    worker.edit = garble
    worker.say(WORDS, WORDS)
    events = (await router.send("Q", stream=True)).events
    assert (finish(events[-1]), len(worker.received())) == ("abort", 1)
    assert [row["status"] for row in await router.rows()] == ["aborted"]
