"""The groups of a chaos run: their members die, hang, are cut off, tried again and relabelled.

They are evaluations, so that their reader and the reader of the other rollouts each have their own.
"""

import asyncio
import itertools
import statistics
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp

SIZE, TRAINERS, TIMEOUT_SECONDS, TIMEOUT_REWARD = 3, 4, 3, -1
FATES = {"rewarded": 8, "failed": 1, "deleted": 1, "hung": 1, "cut": 1, "tried again": 1, "relabelled": 1}
LAST_WAIT_SECONDS = 60


@dataclass
class GroupResult:
    begun: int = 0
    taken: int = 0
    skipped: Counter = field(default_factory=Counter)
    fates: Counter = field(default_factory=Counter)
    wrong: int = 0  # Mixed, repeated, short without saying so, or with a wrong token or advantage.
    left_waiting: int = 0

    @property
    def passed(self):
        is_accounted_for = self.taken + self.skipped.total() >= self.begun
        return is_accounted_for and not (self.wrong or self.left_waiting or self.skipped["lost"])


class GroupChaos:
    def __init__(self, chaos):
        self.result = GroupResult()
        self._chaos, self._chance, self._numbers = chaos, chaos.chance, itertools.count()
        self._taken, self._cursor = set(), None

    async def play(self, is_over):
        trainers = asyncio.gather(*(self._trainer(f"trainer{number}", is_over) for number in range(TRAINERS)))
        while not trainers.done():
            await self._read()
        await trainers
        for _ in range(LAST_WAIT_SECONDS):
            waiting = (await self._chaos.send("GET", "/groups/open"))["groups"]
            # The rest of a use that was given up is shown as missing members, until its name is used again.
            self.result.left_waiting = sum(bool(group["waiting_for"]) or not group["missing"] for group in waiting)
            if not await self._read() and not self.result.left_waiting:
                return

    async def _trainer(self, name, is_over):
        """It uses the same two names for all of its groups."""
        with suppress(TimeoutError):
            while not is_over():
                is_declared = self._chance.random() < 0.5
                await self._group(f"{name}-{'declared' if is_declared else 'named'}", is_declared)

    async def _group(self, name, is_declared):
        number = next(self._numbers)
        setup = {"metadata": number, "train": False, "timeout": TIMEOUT_SECONDS, "timeout_reward": TIMEOUT_REWARD}
        if is_declared:
            opened = await self._chaos.send("PUT", f"/groups/{name}", setup | {"size": SIZE, "spare": 1})
            sessions = [one["session_id"] for one in opened["sessions"]]
        else:
            sessions = [f"g{number}-{member}" for member in range(SIZE)]
        fates = self._chance.choices(list(FATES), list(FATES.values()), k=len(sessions))
        if not is_declared:  # Else two uses of the name could run at once under the same weights, and look like one.
            fates[-1] = self._chance.choice(["rewarded", "failed", "tried again"])
        self.result.fates.update(fates)
        for session, fate in zip(sessions, fates, strict=True):
            for _ in range((not is_declared) + (fate == "tried again")):
                await self._chaos.send("PUT", f"/sessions/{session}", setup | {"group_id": name})
        self.result.begun += 1
        may_relabel = [is_declared] * len(sessions)
        await asyncio.gather(*map(self._member, sessions, fates, may_relabel))

    async def _member(self, session, fate, may_relabel):
        """A 409 says that the router has ended it first."""
        send, text = self._chaos.send, f"Group {session}:"
        reply = await send("POST", "/generate", {"text": text, "session_id": session}, unless=409)
        if fate == "deleted" and await self._hold_if_running(session):
            await send("DELETE", f"/sessions/{session}")
        elif fate == "failed":
            await send("POST", "/rewards", {"session_id": session, "failed": True}, unless=409)
        elif fate not in ("hung", "deleted") and reply:
            if fate == "cut":
                await self._cut_a_stream(session, text + reply["text"] + "<|im_end|>")
            body = {"session_id": session, "reward": self._chance.choice([0, 0.5, 1])}
            if fate == "relabelled" and may_relabel:
                body |= {"group_id": f"elsewhere-{session}", "train": True, "delivered": True, "metadata": "moved"}
            await send("POST", "/rewards", body, unless=409)

    async def _hold_if_running(self, session):
        """Suspend it, so that no timeout rewards it before it is deleted. That would lose its group."""
        await self._chaos.send("POST", "/suspend", {"session_id": session})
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
        page = await self._chaos.send("GET", f"/groups?size={SIZE}&train=false&wait=1&cursor={self._cursor or ''}")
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
