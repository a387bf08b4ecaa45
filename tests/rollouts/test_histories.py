"""Random histories of a training run, against an oracle that knows the true groups.

Every rollout has the number of its true group in its metadata. No history is left out: a trainer may use a name again,
or open one member too many. Each of three readers then ends with true groups, or with the error.
"""

import asyncio
import os
import random
import statistics
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from slime_router.rollouts import default_folder
from tests.generate.test_teaching import teach
from tests.harness import models
from tests.harness.serving import until
from tests.harness.worker import HOLD

SIZE = 3
SEEDS = int(os.environ.get("HISTORIES", 12))
EVENTS = {"begin": 5, "reward": 12, "fail": 1, "delete": 1, "vanish": 1, "cut": 1, "retry": 1, "relabel": 1,
          "close": 0.5, "update": 2, "roll_back": 0.5, "restart": 0.7, "read": 5, "teach": 2}  # fmt: skip
READERS = {
    "trainer": f"/groups?size={SIZE}&limit=2",
    "picky": f"/groups?size={SIZE}&limit=2&informative=true",
    "archive": "/trajectories?finished=true&limit=5",
}


@dataclass
class Member:
    session: str
    number: int  # Of its true group.
    version: int
    reward: float | None = None
    is_rolled_back: bool = False


@dataclass
class Group:
    """All that the trainer has put under one name, or under one declaration."""

    name: str
    kind: str  # `declared`, `opened` with its name, or `named` only by its rewards.
    has_teacher: bool
    sessions: int = 0  # Of a declared one.
    running: list = field(default_factory=list)
    vanished: list = field(default_factory=list)
    ended: list = field(default_factory=list)
    is_closed: bool = False

    @property
    def is_whole(self):
        if self.kind == "declared":
            return self.is_closed or len(self.rewards) >= SIZE or len(self.ended) >= self.sessions
        return len(self.ended) >= SIZE

    @property
    def rewards(self):
        counted = self.ended if self.kind == "declared" else self.ended[:SIZE]
        return {member.session: member.reward for member in counted if member.reward is not None}

    @property
    def members_seen(self):
        return len(self.ended) + (len(self.running) + len(self.vanished)) * (self.kind == "opened")


@dataclass
class Reader:
    cursor: str = ""
    skipped: Counter = field(default_factory=Counter)
    taken: list = field(default_factory=list)
    mixed: list = field(default_factory=list)
    is_stopped: bool = False


class Run:
    def __init__(self, rig, worker, teacher, seed):
        self.rig, self.worker, self.teacher, self.chance = rig, worker, teacher, random.Random(seed)
        self.carelessness = self.chance.choice([0, 0.03, 0.3])  # How often the trainer breaks the rule for names.
        self.routers, self.groups, self.members, self.version = [], [], [], 5
        self.readers, self.true_groups = {name: Reader() for name in READERS}, []

    @property
    def router(self):
        return self.chance.choice(self.routers)

    @property
    def is_careless(self):
        return self.chance.random() < self.carelessness

    async def restart(self):
        """On the default folder, as after SIGTERM or after a kill."""
        folder = Path((await self.router.stats())["data_dir"]) if self.routers else None
        for router in self.routers:
            await router.stop()
        if folder and self.chance.random() < 0.5:
            default_folder.drop_delivered(folder)
        self.routers = await self.rig.shards(self.worker, self.chance.choice([1, 2, 2, 3]), max_cache_mb=0.01)
        if not folder:
            (await self.router.post("/workers", {"url": self.teacher.url, "frozen_model": "teacher"})).ok
        await until(lambda: all(one.pipeline.models.frozen["teacher"].served.is_loaded for one in self.routers))

    async def teach(self):
        self.teacher.released = not self.teacher.released

    async def update(self):
        self.version += 1
        self.worker.set_version(str(self.version))

    async def roll_back(self):
        await self.router.page(max_staleness=0, limit=1)  # Which has every shard look at the worker.
        self.version -= self.chance.randint(1, 2)
        self.worker.set_version(str(self.version))
        await self.router.page(max_staleness=0, limit=1)
        for member in self.members:
            member.is_rolled_back |= member.version > self.version

    async def begin(self):
        kind, number = self.chance.choice(["declared", "opened", "named"]), len(self.true_groups)
        earlier = [group for group in self.groups if group.kind == kind]
        if kind != "declared" and earlier and self.is_careless:
            group = self.chance.choice(earlier)
        else:
            name = f"declared-{number % 2}" if kind == "declared" else f"{kind}-{number}"
            for same in (one for one in earlier if one.name == name and not one.is_whole):
                same.is_closed = True
            self.groups.append(group := Group(name, kind, kind != "named" and self.chance.random() < 0.3))
        self.true_groups.append(group)
        if kind != "declared":
            for _ in range(SIZE + self.is_careless):
                await self.add_member(group, number)
            return
        group.sessions = SIZE + self.chance.randint(0, 2)
        setup = {"size": SIZE, "spare": group.sessions - SIZE} | self.setup(group, number)
        opened = await self.router.open_group(group.name, **setup)
        await asyncio.gather(*(self.play(group, number, one["session_id"]) for one in opened))

    @staticmethod
    def setup(group, number):
        return {"metadata": number, "owner_key": "ours", "teacher": "teacher" if group.has_teacher else None}

    async def add_member(self, group, number, session=None):
        session = session or f"s{len(self.members)}"
        if group.kind != "named":
            await self.router.open(session, group_id=group.name, **self.setup(group, number))
        await self.play(group, number, session)

    async def play(self, group, number, session):
        self.members.append(member := Member(session, number, self.version))
        await self.router.generate("Q:", session, params={"n": self.chance.randint(1, 2)})
        group.running.append(member)

    def take_running(self, wanted=lambda group: True):
        groups = [one for one in self.groups if one.running and not (one.kind == "declared" and one.is_whole)]
        groups = list(filter(wanted, groups))
        if not groups:
            return None, None
        group = self.chance.choice(groups)
        return group, group.running.pop(self.chance.randrange(len(group.running)))

    async def end(self, group, member, reward):
        body = {"session_id": member.session, "group_id": group.name, "metadata": member.number, "owner_key": "ours"}
        (await self.router.post("/rewards", body | {"reward": reward, "failed": reward is None})).ok
        member.reward = reward
        group.ended.append(member)

    async def reward(self):
        group, member = self.take_running()
        if group:
            await self.end(group, member, self.chance.choice([0, 1, 1, 0.25]))
        return bool(group)

    async def fail(self):
        group, member = self.take_running()
        if group:
            await self.end(group, member, None)

    async def delete(self):
        group, member = self.take_running()
        if group:
            (await self.router.request("DELETE", f"/sessions/{member.session}", {"owner_key": "ours"})).ok
            (group.vanished if group.kind == "named" else group.ended).append(member)

    async def vanish(self):
        group, member = self.take_running()
        if group:
            group.vanished.append(member)

    async def cut(self):
        group, member = self.take_running()
        if not group:
            return
        self.worker.say(" half", HOLD)
        body = {"text": "Q: ok<end>", "stream": True, "sampling_params": {"stream_interval": 1}}
        async with self.rig.session.post(f"{self.router.url}/sessions/{member.session}/generate", json=body) as reply:
            await reply.content.readline()
            reply.close()
        await until(lambda: not any(len(router.pipeline.in_flight) for router in self.routers))
        await self.end(group, member, 0)

    async def retry(self):
        """Only a declared group has a place for a second try. Elsewhere it is one member more."""
        is_careless = self.is_careless
        group, member = self.take_running(lambda one: one.kind == "declared" or (is_careless and one.kind == "opened"))
        if not group:
            return
        if group.kind == "opened":
            group.ended.append(member)
        elif len(group.ended) + 1 < group.sessions and self.chance.random() < 0.5:
            await self.router.fail(member.session, owner_key="ours")
        await self.add_member(group, member.number, member.session)

    async def relabel(self):
        for group in [one for one in self.groups if one.kind != "declared" and one.rewards and not one.is_whole][:1]:
            member = next(member for member in group.ended if member.reward is not None)
            moved = {"group_id": f"elsewhere-{member.session}", "replace": True, "owner_key": "ours"}
            await self.router.reward(member.reward, session_id=member.session, **moved)
            group.ended.remove(member)
            await self.add_member(group, member.number)

    async def close(self):
        for group in [group for group in self.groups if group.kind == "declared" and not group.is_whole][:1]:
            (await self.router.post(f"/groups/{group.name}/close", {"owner_key": "ours"})).ok
            group.is_closed = True

    async def read(self, name=None):
        """Returns whether there is more."""
        name = name or self.chance.choice(list(READERS))
        reader = self.readers[name]
        answer = await self.router.get(f"{READERS[name]}&reader={name}&cursor={reader.cursor}")
        if answer.status == 409:
            [group] = (group for group in self.groups if f"'{group.name}'" in answer.message)
            assert group.members_seen > SIZE and "PUT /groups/{id}" in answer.message, "it is stopped without cause"
            reader.is_stopped = True
            return False
        page = answer.ok
        reader.cursor = page["next_cursor"]
        reader.skipped.update(page["skipped"])
        for group in page.get("groups", ()):
            self.check(reader, group)
        reader.taken += dict.fromkeys(row["session_id"] for row in page.get("trajectories", ()))
        return page["more"]

    def check(self, reader, taken):
        rows = taken["trajectories"]
        numbers = {row["metadata"] for row in rows}
        group = self.true_groups[min(numbers)]
        if len(numbers) > 1:
            assert group.kind == "named", "it is mixed, though the router had seen every member begin"
            reader.mixed.append(group)
        assert group.is_whole and not any(group is other for other in reader.taken)
        reader.taken.append(group)
        assert group.kind == "declared" or group.members_seen == SIZE, "it has a member too many"
        assert {row["session_id"]: row["reward"] for row in rows} == group.rewards
        assert not any(member.is_rolled_back for member in group.ended if member.reward is not None)
        assert taken["failed"] == max(len(group.ended), SIZE) - len(group.rewards), "it is short without saying so"
        rewards = list(group.rewards.values())
        deviation = statistics.stdev(rewards) if len(rewards) > 1 else 0
        for row in rows:
            assert self.rig.check(row) > 0 and bool(row.get("teacher_logp")) == group.has_teacher
            assert row["advantage"] == pytest.approx((row["reward"] - statistics.fmean(rewards)) / (deviation + 1e-6))

    async def finish(self):
        while await self.reward():
            pass
        self.teacher.released = True
        await until(lambda: not any(router.pipeline.teaching.waiting("teacher") for router in self.routers))
        for name in READERS:
            while await self.read(name):
                pass

    def check_the_rest(self, reader):
        if reader.is_stopped:
            return
        assert all(len(group.ended) <= SIZE for group in self.groups if group.kind != "declared"), "it was not stopped"
        # Without an error, two uses mix only if a whole group's worth of their members never showed itself.
        assert all(len(group.vanished) >= SIZE for group in reader.mixed)
        left_out = Counter()
        for group in (group for group in self.groups if not any(group is other for other in reader.taken)):
            if group.is_whole:
                is_stale = any(member.is_rolled_back for member in group.ended if member.reward is not None)
                is_flat = reader is self.readers["picky"] and len(set(group.rewards.values())) == 1
                assert is_stale or is_flat or not group.rewards, f"{group} never came out"
                left_out["failed" if not group.rewards else "stale or uninformative"] += 1
        skipped = reader.skipped.copy()
        skipped["stale or uninformative"] = skipped.pop("stale") + skipped.pop("uninformative")
        assert +skipped == left_out

    async def check_what_waits(self):
        listed = (await self.router.get("/groups/open")).ok["groups"]
        awaited = {session for group in listed for session in group["waiting_for"]}
        for group in (group for group in self.groups if not group.is_whole):
            if group.kind != "named":
                assert awaited >= {member.session for member in group.vanished}, f"{group} waits unseen"
            elif group.ended:
                assert any(
                    one["group_id"] == group.name and one["missing"] == SIZE - len(group.ended) for one in listed
                )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
async def test_every_history_ends_in_true_groups_or_in_the_error(rig, seed):
    teacher = teach(await rig.worker(models.letters()))
    teacher.improvise = lambda generation: [HOLD, "a"]
    run = Run(rig, await rig.worker(models.letters(), version="5"), teacher, seed)
    await run.restart()
    for name in READERS:
        await run.read(name)
    for event in run.chance.choices(list(EVENTS), list(EVENTS.values()), k=150):
        await getattr(run, event)()
    await run.finish()
    trainer, picky, archive = run.readers.values()
    run.check_the_rest(trainer)
    run.check_the_rest(picky)
    await run.check_what_waits()
    assert sorted(archive.taken) == sorted(member.session for member in run.members if member.reward is not None)
    assert (trainer.is_stopped and run.carelessness) or trainer.taken
