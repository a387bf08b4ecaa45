"""The groups of a chaos run: their members die, hang, are cut off, tried again and relabelled.

A trainer takes them with the Python client, as `examples/grpo.py` does.
"""

import asyncio
import itertools
import statistics
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
import httpx

from slime_router import AsyncClient, RouterError

SIZE, TRAINERS, TIMEOUT_SECONDS, TIMEOUT_REWARD = 3, 4, 3, -1
FATES = {"rewarded": 8, "failed": 1, "deleted": 1, "hung": 1, "cut": 1, "tried again": 1, "relabelled": 1}
LAST_WAIT_SECONDS = 60
OWNER = {"owner_key": "the trainer's"}


@dataclass
class GroupResult:
    begun: int = 0
    taken: int = 0
    skipped: Counter = field(default_factory=Counter)
    fates: Counter = field(default_factory=Counter)
    wrong: int = 0  # Mixed, repeated, short without saying so, or with a wrong token or advantage.
    left_waiting: int = 0
    missing: int = 0  # Groups that had a reward, and did not arrive.

    @property
    def passed(self):
        is_counted = self.taken + self.skipped["stale"] + self.skipped["failed"] >= self.begun
        # A rewarded group is left out if its weights were rolled back, or if its replies were all aborted.
        is_explained = self.missing <= self.skipped["stale"] + self.fates["aborted"]
        is_lost = self.skipped["lost"] or self.skipped["earlier"]
        return is_counted and is_explained and not (self.wrong or self.left_waiting or is_lost)


class GroupChaos:
    def __init__(self, chaos):
        self.result = GroupResult()
        self._chaos, self._chance, self._numbers = chaos, chaos.chance, itertools.count()
        self._taken, self._rewarded, self._cursor = set(), set(), None

    async def play(self, is_over):
        async with AsyncClient(self._chaos.routers[0].url) as self._client:
            await self._read()
            trainers = asyncio.gather(*(self._trainer(f"trainer{number}", is_over) for number in range(TRAINERS)))
            while not trainers.done():
                await self._read()
            await trainers
            for _ in range(LAST_WAIT_SECONDS):
                waiting = (await self._chaos.send("GET", "/groups/open"))["groups"]
                self.result.left_waiting = sum(not group["group_id"].startswith("elsewhere") for group in waiting)
                if not await self._read() and not self.result.left_waiting:
                    break
        self.result.missing = len(self._rewarded - self._taken)

    async def _trainer(self, name, is_over):
        """It declares its own name again and again, and uses any other name once."""
        with suppress(TimeoutError):
            while not is_over():
                number, is_declared = next(self._numbers), self._chance.random() < 0.5
                await self._group(number, name if is_declared else f"named{number}", is_declared)

    async def _group(self, number, name, is_declared):
        setup = {"metadata": number, "timeout": TIMEOUT_SECONDS, "timeout_reward": TIMEOUT_REWARD} | OWNER
        if is_declared:
            opened = await self._chaos.send("PUT", f"/groups/{name}", setup | {"size": SIZE, "spare": 1})
            sessions = [one["session_id"] for one in opened["sessions"]]
        else:
            sessions = [f"g{number}-{member}" for member in range(SIZE)]
        # Only a declared group can do without a member that leaves it, or has a place for a second try.
        possible = [fate for fate in FATES if is_declared or fate not in ("tried again", "relabelled")]
        fates = self._chance.choices(possible, [FATES[fate] for fate in possible], k=len(sessions))
        self.result.fates.update(fates)
        for session, fate in zip(sessions, fates, strict=True):
            if fate == "tried again":
                await self._chaos.send("PUT", f"/sessions/{session}", setup | {"group_id": name})
            while not await self._chaos.send("GET", f"/sessions/{session}", unless=404):  # Never opened twice.
                with suppress(aiohttp.ClientError):
                    router = self._chance.choice(self._chaos.routers)
                    await router.request("PUT", f"/sessions/{session}", setup | {"group_id": name})
        self.result.begun += 1
        await asyncio.gather(*(self._member(number, *pair) for pair in zip(sessions, fates, strict=True)))

    async def _member(self, number, session, fate):
        """A 409 says that the router has ended it first."""
        send, text = self._chaos.send, f"Group {session}:"
        reply = await send("POST", "/generate", {"text": text, "session_id": session}, unless=409)
        if fate == "deleted" and await self._hold_if_running(session):
            await send("DELETE", f"/sessions/{session}", OWNER)
        elif fate == "failed":
            await send("POST", "/rewards", {"session_id": session, "failed": True} | OWNER, unless=409)
        elif fate not in ("hung", "deleted") and reply:
            if fate == "cut":
                await self._cut_a_stream(session, text + reply["text"] + "<|im_end|>")
            body = {"session_id": session, "reward": self._chance.choice([0, 0.5, 1])} | OWNER
            if fate == "relabelled":
                body |= {"group_id": f"elsewhere-{session}", "delivered": True}
            self.result.fates["aborted"] += reply["meta_info"]["finish_reason"]["type"] == "abort"
            if await send("POST", "/rewards", body, unless=409) and fate != "relabelled":
                self._rewarded.add(number)

    async def _hold_if_running(self, session):
        """Suspend it, so that no timeout rewards it before it is deleted. That would lose its group."""
        await self._chaos.send("POST", "/suspend", {"session_id": session} | OWNER)
        return not (await self._chaos.send("GET", f"/sessions/{session}"))["outcome"]

    async def _cut_a_stream(self, session, text):
        router = self._chance.choice(self._chaos.routers)
        body = {"text": text, "session_id": session, "stream": True, "sampling_params": {"stream_interval": 1}}
        with suppress(aiohttp.ClientError):
            async with router.session.post(router.url + "/generate", json=body) as reply:
                await reply.content.readline()
                reply.close()

    async def _read(self):
        """Returns whether there was anything."""
        try:
            page = await self._client.groups(4, size=SIZE, cursor=self._cursor, timeout=1)
        except (httpx.TransportError, RouterError) as error:  # The router was away for all of that second.
            assert getattr(error, "status", 503) == 503, error
            return True
        self._cursor = page["next_cursor"]
        self.result.skipped.update(page["skipped"])
        for group in page["groups"]:
            self.result.taken += 1
            try:
                self._check(group)
            except AssertionError as error:
                self.result.wrong += 1
                print(f"a group is wrong: {error}: {group}", file=sys.stderr, flush=True)
        return bool(page["groups"] or any(page["skipped"].values()))

    def _check(self, group):
        rows = group["trajectories"]
        numbers = {row["metadata"] for row in rows}
        assert len(numbers) == 1, "mixed"
        assert not numbers & self._taken, "repeated"
        self._taken |= numbers
        rewards = list({row["rollout_id"]: row["reward"] for row in rows}.values())
        assert len(rewards) <= SIZE <= len(rewards) + group["failed"], "short without saying so"
        scale = (statistics.stdev(rewards) if len(rewards) > 1 else 0) + 1e-6
        for row in rows:
            self._chaos.rig.check(row)
            assert abs(row["advantage"] - (row["reward"] - statistics.fmean(rewards)) / scale) < 1e-6, "advantage"
