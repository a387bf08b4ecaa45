"""Rollouts while workers and the router fail in every way that we know. It ends by checking what was recorded."""

import argparse
import asyncio
import gc
import itertools
import json
import logging
import os
import random
import re
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import get_args

import aiohttp
import psutil

from slime_router.cli import launch
from slime_router.core.rows import Status
from tests.chaos_groups import GroupChaos, GroupResult
from tests.harness import models
from tests.harness.oracle import extend, trained
from tests.harness.rig import Rig
from tests.harness.serving import until
from tests.harness.worker import ABORT

TEMPLATE = str(models.packaged("trl", "chat_templates/qwen3.jinja"))  # It drops old reasoning.
WORKERS, CLIENTS, TURNS_PER_ROLLOUT = 4, 64, 12
HANGING_SECONDS = 90
SLOW_EVERY, SLOW_TOOL_SECONDS = 7, 10
# The cache has no room for the rollouts that wait for a slow tool, and the disk holds a few thousand turns.
FLAGS = {"max_cache_mb": 1, "max_disk_mb": 8, "health_check_interval": 0.2, "health_check_failure_threshold": 1}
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
TASK = re.compile(r"Task (\d+):")
THINK_FIRST = " Think first."
WORDS = [" di", "agrams", " cat", "egory", " 🦩", " red", " blue", " one", " two", " 1", "0", " é", " sun", " moon"]


@dataclass
class Result:
    turns: int = 0
    checked_tokens: int = 0
    wrong_rows: int = 0
    rollouts: int = 0
    given_up: int = 0
    lost_rollouts: int = 0
    repeated_rollouts: int = 0
    split_rollouts: int = 0
    wrong_rewards: int = 0
    evicted: int = 0  # Since the router's last start, as is the next.
    dropped_from_disk: dict = field(default_factory=dict)
    groups: GroupResult = field(default_factory=GroupResult)
    hung_requests: int = 0
    failed_requests: Counter = field(default_factory=Counter)  # Each was sent again.
    faults: Counter = field(default_factory=Counter)
    calm_rss_mb: list = field(default_factory=list)

    @property
    def passed(self):
        half = self.calm_rss_mb[len(self.calm_rss_mb) // 2 :]
        # Until the cache is full, memory is meant to grow.
        grew = self.turns * CALM_SHARE >= CALM_TURNS and self.evicted and half[-1] > MAX_GROWTH * half[0]
        not_whole_and_once = self.lost_rollouts or self.repeated_rollouts or self.split_rollouts
        broken = self.wrong_rows or self.wrong_rewards or not_whole_and_once or self.hung_requests
        return self.groups.passed and not (
            broken or grew or set(self.failed_requests) - {"connection", "stream", 502, 503}
        )


class Chaos:
    """`kill` kills a router or a shard, and returns when it is back. `rss` gives the routers' bytes of memory."""

    def __init__(self, rig, workers, urls, kill, rss, seed):
        self.rig, self.workers, self.routers, self._kill, self._rss = rig, workers, list(map(rig.http, urls)), kill, rss
        self.chance, self.result, self.version = random.Random(seed), Result(), 0
        self.unread, self._last_prompts, self._replies, self._busy = {}, {}, itertools.count(), set()
        self._cursor, self._playing, self._rolling_back = "", True, False
        for worker in workers:
            worker.improvise = self._improvise

    def _improvise(self, generation):
        """A reply begins with a number that its neighbours lack, so that a retry is not taken for the first try."""
        decode = self.workers[0].text
        words = [*self.chance.choices(WORDS, k=self.chance.randint(1, 3)), *[ABORT] * (self.chance.random() < 0.05)]
        if decode(generation.prompt[-4:]).endswith("assistant\n"):
            prompt = decode(generation.prompt)
            task = int(TASK.search(prompt)[1])
            # A worker that hung can get to an earlier turn's request after a later one has been answered.
            self._last_prompts[task] = max(prompt, self._last_prompts.get(task, ""), key=len)
            return ["<think>Hmm</think>" * (THINK_FIRST in prompt) + f"#{next(self._replies) % 1000}", *words]
        # A chat's client is not shown a space after the reasoning, and so could not reward by text.
        space = "" if decode(generation.prompt[-4:]).endswith("</think>") else " "
        return [f"{space}#{next(self._replies) % 1000}", *words]

    async def _post(self, path, body, may_have_arrived=False):
        return await self.send("POST", path, body, may_have_arrived)

    async def send(self, method, path, body=None, may_have_arrived=False, unless=None):
        """Until it succeeds, to any router. None if it gets the status `unless`."""
        deadline, was_cut_off, streams = time.monotonic() + HANGING_SECONDS, False, (body or {}).get("stream")
        while time.monotonic() < deadline:
            try:
                answer = await asyncio.wait_for(
                    self.chance.choice(self.routers).request(method, path, body), HANGING_SECONDS
                )
                if answer.status == unless:
                    return None
                if answer.status == 200 and "error" not in (reply := answer.events[-1] if streams else answer.json):
                    return reply
                if answer.status == 404 and may_have_arrived and was_cut_off:
                    return None  # A reward by text counts once. The reader checks that it did.
                was_cut_off |= answer.status == 503
                self.result.failed_requests["stream" if answer.status == 200 else answer.status] += 1
            except TimeoutError:
                break
            except aiohttp.ClientError:
                self.result.failed_requests["connection"] += 1
                was_cut_off = True
            await asyncio.sleep(0.2)
        print(f"never succeeded: {path} {body}", file=sys.stderr, flush=True)
        self.result.hung_requests += 1
        raise TimeoutError

    async def _rollout(self, number):
        """Each has its own number as its reward, and says it in each prompt."""
        kind = self.chance.choice(["text", "text", "stream", "ids", "ids", "ids", "chat", "reasoning chat"])
        session = f"s{number}" if number % 2 else None
        text, messages, replies, whole = f"Task {number}:", [], [], 0
        ids = self.workers[0].ids(text)
        for turn in range(TURNS_PER_ROLLOUT):
            if turn == TURNS_PER_ROLLOUT - 2 and number % SLOW_EVERY == 0:
                await asyncio.sleep(SLOW_TOOL_SECONDS)
            if kind.endswith("chat"):
                messages.append({"role": "user", "content": text + THINK_FIRST * (kind != "chat")})
                reply = await self._post("/v1/chat/completions", {"messages": messages, "session_id": session})
                messages.append(message := reply["choices"][0]["message"])
                said, finish = message["content"], reply["choices"][0]["finish_reason"]
            else:
                prompt = {"input_ids": ids} if kind == "ids" else {"text": text, "stream": kind == "stream"}
                reply = await self._post("/generate", prompt | {"session_id": session})
                said, finish = reply["text"], reply["meta_info"]["finish_reason"]["type"]
                target = {"tokens": ids + reply["output_ids"]} if kind == "ids" else {"text": text + said}
                text, ids = f"{text}{said}<|im_end|>\nGo on:", [*ids, *reply["output_ids"], 198]
            replies.append(said.strip())
            whole = whole if finish == "abort" else len(replies)
            self.result.turns += 1
            if not replies[-1]:
                break  # An abort without a token. Nothing can continue that.
        last_prompt = self._last_prompts.pop(number, None)
        if not all(replies):
            self.result.given_up += 1
            return
        if session:
            target = {"session_id": session}
        elif kind.endswith("chat"):
            target = {"text": last_prompt + self._raw(message)}
        self.unread[number] = replies[:whole]  # An aborted end is left out, so that the whole turns train.
        await self._post("/rewards", target | {"reward": number}, may_have_arrived=True)

    @staticmethod
    def _raw(message):
        reasoning = message.get("reasoning_content")
        return (f"<think>{reasoning}</think>" if reasoning else "") + message["content"]

    async def _client(self, numbers, turns):
        async def play(number):
            with suppress(TimeoutError):
                await self._rollout(number)

        async with asyncio.TaskGroup() as slow:
            while self.result.turns < turns and not self.result.hung_requests:
                if (number := next(numbers)) % SLOW_EVERY:
                    await play(number)
                else:
                    slow.create_task(play(number))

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
            await until(lambda: not self._rolling_back, HANGING_SECONDS)
            self._busy.add(worker := self.chance.choice([w for w in self.workers if w not in self._busy]))
            self.result.faults[(fault := faults.pop()).__name__] += 1
            await fault(worker)
            self._busy.remove(worker)
            worker.calls.clear()
            await asyncio.sleep(self.chance.random() / 5)

    async def _roll_back(self):
        """The trainer is launched again from an earlier checkpoint."""
        self._rolling_back = True
        await until(lambda: not self._busy, HANGING_SECONDS)
        self.result.faults["rolled back"] += 1
        await asyncio.gather(*(worker.die() for worker in self.workers))
        self.version = max(self.version - 2, 0)
        await asyncio.gather(*(worker.restart(str(self.version)) for worker in self.workers))
        self._rolling_back = False

    async def _reach(self, turns):
        while self.result.turns < turns and not self.result.hung_requests:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def _kills_then_calm(self, turns, kills):
        for share in sorted(self.chance.uniform(0.02, 1 - CALM_SHARE) for _ in range(kills)):
            await self._reach(share * turns)
            self.result.faults["router killed"] += 1
            await self._kill()
        await self._roll_back()
        for step in range(1, 9):
            await self._reach(turns * (1 - CALM_SHARE + CALM_SHARE * step / 8))
            self.result.calm_rss_mb.append(round(self._rss() / 2**20))

    async def run(self, turns, kills):
        numbers = iter(range(10**9))
        reading = asyncio.ensure_future(self._keep_reading())
        groups = GroupChaos(self)
        self.result.groups = groups.result
        await asyncio.gather(
            *(self._client(numbers, turns) for _ in range(CLIENTS)),
            *(self._trouble(turns) for _ in range(len(self.workers) // 2)),
            self._kills_then_calm(turns, kills),
            groups.play(lambda: self.result.turns >= turns or self.result.hung_requests),
        )
        self._playing = False
        await reading
        stats = await self.routers[0].stats()
        self.result.lost_rollouts = len(self.unread)
        self.result.hung_requests += stats["in_flight"]
        self.result.evicted, self.result.dropped_from_disk = stats["evicted"]["rollouts"], stats["dropped_from_disk"]
        return self.result

    async def _keep_reading(self):
        """As a trainer does, so that the small disk has something to drop."""
        while True:
            is_last = not self._playing
            try:
                page = await self.chance.choice(self.routers).page(
                    finished=True, limit=200, cursor=self._cursor, reader="auditor", status=",".join(get_args(Status))
                )
            except (aiohttp.ClientError, AssertionError):
                await asyncio.sleep(0.2)
                continue
            self._cursor = page["next_cursor"]
            for _, rows in itertools.groupby(page["trajectories"], lambda row: row["rollout_id"]):
                rows = list(rows)
                if rows[0]["metadata"] is None:  # Else it is a group's.
                    self._audit(rows)
            if not page["more"]:
                if is_last:
                    return
                await asyncio.sleep(0.2)

    def _audit(self, rows):
        """A rollout comes once, with its own reward, and trains every reply that its client was given."""
        result, worker = self.result, self.workers[0]
        try:
            result.checked_tokens += sum(map(self.rig.check, rows))
        except AssertionError as error:
            result.wrong_rows += 1
            print(error, *map(self._explain, rows), sep="\n", file=sys.stderr, flush=True)
        [number] = {int(found) for row in rows for found in TASK.findall(worker.text(row["tokens"]))}
        replies = self.unread.pop(number, None)
        result.rollouts += 1
        result.repeated_rollouts += replies is None
        result.wrong_rewards += any(row["reward"] != number for row in rows)
        texts = [worker.text(trained(row)) for row in rows]
        missing = [reply for reply in replies or () if not any(reply in text for text in texts)]
        if missing:
            result.split_rollouts += 1
            whole = [(row["session_id"], row["status"], worker.text(row["tokens"])) for row in rows[-2:]]
            print(f"of {replies}, {missing} do not train in {whole}", file=sys.stderr, flush=True)

    def _explain(self, row):
        """Each trained token's position, with the versions under which it really was sampled so."""
        contexts = list(itertools.accumulate(row["tokens"], extend, initial=0))[1:]
        versions = ["default", *map(str, range(self.version + 1))]
        really = {
            at: [version for version in versions if (contexts[at], logprob, version) in self.rig.notes]
            for at, logprob in enumerate(row["rollout_logp"])
            if row["loss_mask"][at]
        }
        return f"session {row['session_id']}: recorded as {row['weight_versions']}, sampled as {really}"


def own_memory(process):
    """RSS without the pages of files, which the kernel may take back at any time, and so hide a leak."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)  # Only Linux tells.


async def run(turns, kills, seed, settings=FLAGS):
    async with Rig() as rig:
        workers = [await rig.worker(version="0", old=number == 0) for number in range(WORKERS)]
        flags = [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value)]
        flags += ["--hf-checkpoint", models.smol(), "--chat-template", TEMPLATE]
        flags += ["--worker-urls", *(worker.url for worker in workers)]
        environment = os.environ | {"XDG_STATE_HOME": rig.enter_context(tempfile.TemporaryDirectory())}
        router = rig.enter_context(launch.slime_router("serve", *flags, env=environment))
        await asyncio.to_thread(router.wait)
        endings = itertools.cycle([router.kill, router.stop])

        async def kill():
            """With SIGKILL and SIGTERM in turn. The same command then starts it again."""
            await asyncio.to_thread(next(endings))
            router.start()
            await asyncio.to_thread(router.wait)

        def rss():
            return own_memory(psutil.Process(router.child.pid))

        result = await Chaos(rig, workers, [router.url], kill, rss, seed).run(turns, kills)
        assert "Traceback" not in (log := router.log()), log[log.find("Traceback") :][:5000]
        return result


def main():
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    parser.add_argument("--turns", type=int, default=100_000)
    parser.add_argument(
        "--kills", type=int, default=10, help="times that the router is killed, or stopped with SIGTERM"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--default-flags", action="store_true", help="no small cache or store, and no quick checks")
    options = parser.parse_args()
    gc.set_threshold(20_000, 50, 10**6)  # A full collection would walk every token that the workers have noted.
    logging.disable()  # The workers run in this process, and complain of what is done to them.
    result = asyncio.run(run(options.turns, options.kills, options.seed, {} if options.default_flags else FLAGS))
    print(json.dumps(vars(result), indent=1, default=vars), "PASS" if result.passed else "FAIL", sep="\n")
    sys.exit(not result.passed)


if __name__ == "__main__":
    main()
