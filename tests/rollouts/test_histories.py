"""Random histories of a training run, against an oracle that knows the true groups.

Every rollout has its group's number in its metadata. The histories keep to what can be told apart: a name that is
given only with rewards is used again once its last use is whole, or some of that finished before the weights moved.
"""

import asyncio
import os
import random
import statistics
from collections import Counter
from dataclasses import dataclass, field

import pytest

from tests.harness import models
from tests.harness.serving import until
from tests.harness.worker import HOLD

SIZE = 3
SEEDS = int(os.environ.get("HISTORIES", 8))
EVENTS = {"begin": 5, "reward": 12, "fail": 1, "delete": 1, "vanish": 1, "cut": 1, "retry": 1, "relabel": 1,
          "close": 0.5, "update": 2, "roll_back": 0.5, "restart": 0.7, "read": 2}  # fmt: skip


@dataclass
class TrueGroup:
    number: int
    name: str
    kind: str
    weights: tuple  # The epoch and the version at its start.
    running: list = field(default_factory=list)
    vanished: list = field(default_factory=list)
    rewards: dict = field(default_factory=dict)
    ended: int = 0
    first_ended_under: tuple | None = None
    is_closed: bool = False
    has_extra: bool = False
    is_overtaken: bool = False  # Its name was used again before it was whole, and the router may give it up.
    is_rolled_back: bool = False
    is_taken: bool = False

    @property
    def is_whole(self):
        if self.kind == "declared":
            return self.is_closed or len(self.rewards) >= SIZE or not (self.running or self.vanished)
        return self.is_closed or self.ended >= SIZE


class Run:
    def __init__(self, rig, worker, folder, seed):
        self.rig, self.worker, self.folder, self.chance = rig, worker, folder, random.Random(seed)
        self.routers, self.groups, self.weights, self.cursor = [], [], (0, 5), None
        self.skipped, self.seen, self.sessions = Counter(), set(), 0

    @property
    def router(self):
        return self.chance.choice(self.routers)

    async def restart(self):
        for router in self.routers:
            await router.stop()
        self.routers = await self.rig.shards(
            self.worker, self.chance.choice([1, 2, 2, 3]), data_dir=self.folder, max_cache_mb=0.01
        )

    async def update(self):
        self.weights = self.weights[0], self.weights[1] + 1
        self.worker.set_version(str(self.weights[1]))

    async def roll_back(self):
        await self.router.page(max_staleness=0, limit=1)  # Which has every shard look at the worker.
        self.weights = self.weights[0] + 1, self.weights[1] - self.chance.randint(1, 2)
        self.worker.set_version(str(self.weights[1]))
        await self.router.page(max_staleness=0, limit=1)
        for group in self.groups:
            group.is_rolled_back |= group.weights[1] > self.weights[1]

    def may_use(self, name, kind):
        earlier = [group for group in self.groups if group.name == name]
        if kind == "declared" or not earlier:
            return True
        last = earlier[-1]
        if kind == "opened":
            return not last.has_extra or last.weights != self.weights
        is_over = all(not (group.running or group.vanished) for group in earlier) and last.ended == SIZE
        return is_over or (last.first_ended_under not in (None, self.weights) and last.weights != self.weights)

    async def begin(self):
        kind = self.chance.choice(["declared", "opened", "named"])
        name = f"{kind}-{self.chance.randrange(2)}"
        if not self.may_use(name, kind):
            return
        for earlier in self.groups:
            if earlier.name == name and not earlier.is_whole:
                earlier.is_closed = kind == "declared"
                earlier.is_overtaken = kind == "named"
        self.groups.append(group := TrueGroup(len(self.groups), name, kind, self.weights))
        if kind == "declared":
            spare = self.chance.randint(0, 2)
            opened = await self.router.open_group(name, size=SIZE, spare=spare, metadata=group.number)
            group.running = [one["session_id"] for one in opened]
            await asyncio.gather(*(self.router.generate("Q:", session) for session in group.running))
            return
        group.has_extra = kind == "opened" and self.chance.random() < 0.2
        for _ in range(SIZE + group.has_extra):
            await self.add_member(group)
        if group.has_extra:
            group.running.pop()  # The trainer has forgotten it.

    async def add_member(self, group, session=None):
        self.sessions += 1
        session = session or f"s{self.sessions}"
        if group.kind != "named":
            await self.router.open(session, group_id=group.name, metadata=group.number)
        await self.router.generate("Q:", session, params={"n": self.chance.randint(1, 2)})
        group.running.append(session)

    def take_running(self, wanted=lambda group: True):
        groups = [group for group in self.groups if group.running and not group.is_whole and wanted(group)]
        if not groups:
            return None, None
        group = self.chance.choice(groups)
        return group, group.running.pop(self.chance.randrange(len(group.running)))

    async def end(self, group, session, reward):
        body = {"session_id": session, "group_id": group.name, "metadata": group.number}
        (await self.router.post("/rewards", body | {"reward": reward, "failed": reward is None})).ok
        group.ended += 1
        group.first_ended_under = group.first_ended_under or self.weights
        if reward is not None:
            group.rewards[session] = reward

    async def reward(self):
        group, session = self.take_running()
        if group:
            await self.end(group, session, self.chance.choice([0, 1, 1, 0.25]))

    async def fail(self):
        group, session = self.take_running()
        if group:
            await self.end(group, session, None)

    async def delete(self):
        group, session = self.take_running(lambda group: group.kind != "named")
        if group:
            await self.router.request("DELETE", f"/sessions/{session}")
            group.ended += 1

    async def vanish(self):
        group, session = self.take_running()
        if group:
            group.vanished.append(session)

    async def cut(self):
        group, session = self.take_running()
        if not group:
            return
        self.worker.say(" half", HOLD)
        body = {"text": "Q: ok<end>", "session_id": session, "stream": True, "sampling_params": {"stream_interval": 1}}
        async with self.rig.session.post(self.router.url + "/generate", json=body) as reply:
            await reply.content.readline()
            reply.close()
        await until(lambda: not any(len(router.pipeline.jobs) for router in self.routers))
        await self.end(group, session, 0)

    def is_current(self, group):
        """The trainer mends only the latest use of a name, and only before it has moved on."""
        is_latest = group is [one for one in self.groups if one.name == group.name][-1]
        return is_latest and group.weights == self.weights and not group.has_extra

    async def retry(self):
        group, session = self.take_running(lambda group: group.kind != "named" and self.is_current(group))
        if group:
            await self.add_member(group, session)

    async def relabel(self):
        groups = [one for one in self.groups if one.kind != "declared" and one.rewards and not one.is_whole]
        for group in [group for group in groups if self.is_current(group)][:1]:
            session, reward = group.rewards.popitem()
            await self.router.reward(reward, session_id=session, group_id=f"elsewhere-{session}")
            group.ended -= 1
            group.first_ended_under = group.first_ended_under if group.ended else None
            await self.add_member(group)

    async def close(self):
        for group in [group for group in self.groups if group.kind == "declared" and not group.is_whole][:1]:
            (await self.router.post(f"/groups/{group.name}/close")).ok
            group.is_closed = True

    async def read(self):
        page = await self.router.groups(size=SIZE, cursor=self.cursor, limit=2)
        self.cursor = page["next_cursor"]
        self.skipped.update(page["skipped"])
        for group in page["groups"]:
            self.check(group)
        return page["more"]

    def check(self, taken):
        rows = taken["trajectories"]
        numbers = {row["metadata"] for row in rows}
        assert len(numbers) == 1, "it is mixed"
        group = self.groups[numbers.pop()]
        assert group.is_whole and not group.is_taken and not group.is_rolled_back
        group.is_taken = True
        assert {row["session_id"]: row["reward"] for row in rows} == group.rewards
        assert taken["failed"] == max(group.ended, SIZE) - len(group.rewards), "it is short without saying so"
        rewards = list(group.rewards.values())
        deviation = statistics.stdev(rewards) if len(rewards) > 1 else 0
        for row in rows:
            assert self.rig.check(row) > 0
            assert row["advantage"] == pytest.approx((row["reward"] - statistics.fmean(rewards)) / (deviation + 1e-6))

    async def check_the_rest(self):
        while await self.read():
            pass
        listed = (await self.router.get("/groups/open")).ok["groups"]
        awaited = {session for group in listed for session in group["waiting_for"]}
        left_out = Counter()
        for group in (group for group in self.groups if not group.is_taken):
            if group.is_overtaken:
                # Until a rollout of the next use has ended, the router knows of none.
                is_known = any(one.ended for one in self.groups[group.number + 1 :] if one.name == group.name)
                left_out["given up"] += group.ended > 0 and is_known
            elif group.is_whole:
                assert group.is_rolled_back or not group.rewards, f"{group} never came out"
                left_out["stale" if group.rewards else "failed"] += 1
            elif group.kind != "named":
                assert awaited >= {*group.running, *group.vanished}, f"{group} waits unseen"
            elif group.ended:
                assert any(one["group_id"] == group.name and one["missing"] == SIZE - group.ended for one in listed)
        given_up = left_out.pop("given up", 0)
        assert all(self.skipped[cause] >= count for cause, count in left_out.items())
        assert self.skipped.total() >= left_out.total() + min(given_up, 1) and not self.skipped["lost"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
async def test_no_group_is_mixed_short_repeated_or_left_waiting_unseen(rig, tmp_path, seed):
    run = Run(rig, await rig.worker(models.letters(), version="5"), str(tmp_path), seed)
    await run.restart()
    for event in run.chance.choices(list(EVENTS), list(EVENTS.values()), k=150):
        await getattr(run, event)()
    await run.check_the_rest()
    assert any(group.is_taken for group in run.groups)
