"""Rollouts while workers and the router fail in every way that we know. It ends by checking what was recorded."""

import argparse
import asyncio
import json
import logging
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
import psutil

from slime_router import launch
from tests.harness import models
from tests.harness.rig import Rig
from tests.harness.worker import ABORT

WORKERS, CLIENTS, TURNS_PER_ROLLOUT = 4, 32, 5
HANGING_SECONDS = 90
FLAGS = {"max_cache_mb": 8, "health_check_interval": 0.2, "health_check_failure_threshold": 1}
# The router is left alive for this last share of the run. Memory is judged there, if the run is long enough.
CALM_SHARE, CALM_TURNS, MAX_GROWTH = 0.4, 20_000, 1.05
GARBAGE = [
    b"",
    b"<html>502</html>",
    b'{"text": "a", "output_ids": [1',
    b'{"meta_info": 5}',
    b"data: {]\n\n",
    b"\xff\xfe",
]
WORDS = [" di", "agrams", " cat", "egory", " 🦩", " red", " blue", " one", " two", " 1", "0", " é", " sun", " moon"]


@dataclass
class Result:
    turns: int = 0
    checked_tokens: int = 0
    wrong_rows: int = 0
    lost_turns: int = 0
    lost_rewards: int = 0
    hung_requests: int = 0
    failed_requests: Counter = field(default_factory=Counter)  # Each was sent again.
    faults: Counter = field(default_factory=Counter)
    calm_rss_mb: list = field(default_factory=list)

    @property
    def passed(self):
        half = self.calm_rss_mb[len(self.calm_rss_mb) // 2 :]
        grew = self.turns * CALM_SHARE >= CALM_TURNS and half[-1] > MAX_GROWTH * half[0]
        broken = self.wrong_rows or self.lost_turns or self.lost_rewards or self.hung_requests
        return not (broken or grew or set(self.failed_requests) - {"connection", "stream", 502, 503})


class Chaos:
    """`kill` kills a router or a shard, and returns when it is back. `rss` gives the routers' bytes of memory."""

    def __init__(self, rig, workers, urls, kill, rss, seed):
        self.rig, self.workers, self.routers, self._kill, self._rss = rig, workers, list(map(rig.http, urls)), kill, rss
        self.chance, self.result, self.version = random.Random(seed), Result(), 0
        self.acknowledged, self.rewarded, self._busy = Counter(), set(), set()
        for worker in workers:
            worker.improvise = self._improvise

    def _improvise(self, generation):
        return [*self.chance.choices(WORDS, k=self.chance.randint(1, 8)), *[ABORT] * (self.chance.random() < 0.05)]

    async def _post(self, path, body):
        """Until it succeeds, to any router."""
        deadline = time.monotonic() + HANGING_SECONDS
        while time.monotonic() < deadline:
            try:
                answer = await asyncio.wait_for(self.chance.choice(self.routers).post(path, body), HANGING_SECONDS)
                if answer.status == 200 and "error" not in (
                    reply := answer.events[-1] if body.get("stream") else answer.json
                ):
                    return reply
                self.result.failed_requests["stream" if answer.status == 200 else answer.status] += 1
            except TimeoutError:
                break
            except aiohttp.ClientError:
                self.result.failed_requests["connection"] += 1
            await asyncio.sleep(0.2)
        self.result.hung_requests += 1
        raise TimeoutError

    async def _rollout(self, number):
        kind, session = self.chance.choice(["text", "stream", "ids", "chat"]), f"s{number}" if number % 4 else None
        text, ids, messages = f"Task {number // 4}:", [500 + number % 40_000], []
        for _ in range(TURNS_PER_ROLLOUT):
            if kind == "chat":
                messages.append({"role": "user", "content": text})
                reply = await self._post("/v1/chat/completions", {"messages": messages, "session_id": session})
                messages.append(message := reply["choices"][0]["message"])
                said = message["content"]
            else:
                prompt = {"input_ids": ids} if kind == "ids" else {"text": text, "stream": kind == "stream"}
                reply = await self._post("/generate", prompt | {"session_id": session})
                said = reply["text"]
                text, ids = f"{text}{said}<|im_end|>\nGo on:", [*ids, *reply["output_ids"], 198]
            self.acknowledged[session, said] += bool(said)
            self.result.turns += 1
        if session:
            await self._post("/rewards", {"session_id": session, "reward": 1})
            self.rewarded.add(session)

    async def _client(self, numbers, turns):
        while self.result.turns < turns and not self.result.hung_requests:
            with suppress(TimeoutError):
                await self._rollout(next(numbers))

    async def die(self, worker):
        await worker.die()
        await asyncio.sleep(self.chance.random())
        await worker.restart(str(self.version))

    async def restart_stale(self, worker):
        await worker.die()
        await worker.restart("default")
        await asyncio.sleep(2 * self.chance.random())
        worker.set_version(str(self.version))

    async def hang(self, worker):
        worker.awake.clear()
        await asyncio.sleep(self.chance.uniform(0.1, 3))
        worker.awake.set()

    async def pause(self, worker):
        await worker.scheduler.pause(self.chance.choice(["abort", "retract"]))
        await asyncio.sleep(self.chance.random() / 2)
        self.version += 1
        for other in self.workers:
            if other.scheduler.version != "default":
                other.set_version(str(self.version))
        worker.scheduler.carry_on()

    async def garble(self, worker):
        worker.answer(self.chance.choice(GARBAGE))

    async def cut(self, worker):
        async def cut_short(scope, receive, send):
            async def part(message):
                if message["type"] == "http.response.body" and self.chance.random() < 0.5:
                    await send(message | {"body": message["body"][: len(message["body"]) // 2], "more_body": True})
                    worker.served.drop_connections()
                else:
                    await send(message)

            await worker.app(scope, receive, part)

        worker.faults.append(cut_short)

    async def _trouble(self, turns):
        """One of these runs for every two workers, so that some are always left."""
        faults = []
        while self.result.turns < turns and not self.result.hung_requests:
            faults = faults or self.chance.sample(
                [self.die, self.restart_stale, self.hang, self.pause, *[self.garble, self.cut] * 3], 10
            )
            self._busy.add(worker := self.chance.choice([w for w in self.workers if w not in self._busy]))
            self.result.faults[(fault := faults.pop()).__name__] += 1
            await fault(worker)
            self._busy.remove(worker)
            worker.calls.clear()
            await asyncio.sleep(self.chance.random() / 5)

    async def _reach(self, turns):
        while self.result.turns < turns and not self.result.hung_requests:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def _kills_then_calm(self, turns, kills):
        for share in sorted(self.chance.uniform(0.02, 1 - CALM_SHARE) for _ in range(kills)):
            await self._reach(share * turns)
            self.result.faults["router killed"] += 1
            await self._kill()
        for step in range(1, 9):
            await self._reach(turns * (1 - CALM_SHARE + CALM_SHARE * step / 8))
            self.result.calm_rss_mb.append(round(self._rss() / 2**20))

    async def run(self, turns, kills):
        numbers = iter(range(10**9))
        await asyncio.gather(
            *(self._client(numbers, turns) for _ in range(CLIENTS)),
            *(self._trouble(turns) for _ in range(len(self.workers) // 2)),
            self._kills_then_calm(turns, kills),
        )
        await self._audit()
        return self.result

    async def _audit(self):
        decode, cursor, result = self.workers[0].model.encoder.vocabulary.decode, "", self.result
        while cursor is not None:
            page = await self.chance.choice(self.routers).page(limit=1000, per_turn=True, cursor=cursor)
            cursor = page["next_cursor"]
            for row in page["trajectories"]:
                try:
                    result.checked_tokens += self.rig.check(row)
                except AssertionError:
                    result.wrong_rows += 1
                self.acknowledged[row["session_id"], decode(row["tokens"][row["turns"][-1]["start"] :], True)] -= 1
                self.rewarded.discard(row["reward"] and row["session_id"])
        result.lost_turns, result.lost_rewards = (+self.acknowledged).total(), len(self.rewarded)
        result.hung_requests += (await self.routers[0].stats())["in_flight"]


async def run(turns, kills, seed):
    async with Rig() as rig:
        workers = [await rig.worker(version="0") for _ in range(WORKERS)]
        flags = [part for name, value in FLAGS.items() for part in (f"--{name.replace('_', '-')}", value)]
        flags += ["--hf-checkpoint", models.smol(), "--data-dir", rig.enter_context(tempfile.TemporaryDirectory())]
        router = rig.enter_context(launch.slime_router("serve", *flags, "--worker-urls", *(w.url for w in workers)))
        await asyncio.to_thread(router.wait)

        async def kill():
            router.kill()
            router.start()
            await asyncio.to_thread(router.wait)

        def rss():
            return psutil.Process(router.child.pid).memory_info().rss

        result = await Chaos(rig, workers, [router.url], kill, rss, seed).run(turns, kills)
        assert "Traceback" not in (log := router.log()), log[log.find("Traceback") :][:5000]
        return result


def main():
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    parser.add_argument("--turns", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=10, help="times that the router is killed")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable()  # The workers run in this process, and complain of what is done to them.
    result = asyncio.run(run(options.turns, options.kills, options.seed))
    print(json.dumps(vars(result), indent=1), "PASS" if result.passed else "FAIL", sep="\n")
    sys.exit(not result.passed)


if __name__ == "__main__":
    main()
