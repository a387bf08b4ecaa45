"""`/ui`: the viewer's files, and the data behind it. Looking at a rollout does not count as fetching it."""

import codecs
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.resources import files
from itertools import chain
from typing import Any

import msgspec
from fastapi import Response
from msgspec import Raw, Struct

from radix.clock import seconds
from radix.spelling import Vocabulary
from radix.trajectory import describe_turn, leaves, trajectory_id
from radix.turn import ID_BYTES, Reward, Rollout, Span, Turn, unpack_ids
from slime_router.api.monitor import MonitorRoutes
from slime_router.api.routes import Routes
from slime_router.errors import RouterError
from slime_router.services import Services
from slime_router.web.exchange import json_response

MEDIA_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
# Model output is untrusted. Should markup ever reach the page, it still could not run or load anything.
HEADERS = {"Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'", "X-Content-Type-Options": "nosniff"}
PAGE_ROLLOUTS = 50
SCANNED_ROLLOUTS = 1000
PREVIEW_TOKENS = 40
NEWEST = 2**63 - 1

Json = dict[str, Any]


class Search(Struct):
    before: int
    text: str
    status: str
    rewarded: bool


class Found(Struct):
    rollouts: list[tuple[int, Json]]
    stopped_at: int  # The last rollout looked at, or 0 if there are no older ones.


def _label(span: Span) -> str:
    label = span.version
    if span.through:
        label += f" to {span.through}"
    if span.epoch:
        label += f" (epoch {span.epoch})"
    return label


def _mentions(rollout: Rollout, reward: Reward | None, needle: str, vocabulary: Vocabulary) -> bool:
    names = [f"{rollout.id:x}", rollout.session]
    if reward:
        names.append(str(reward.group_id))
    texts = (vocabulary.decode(unpack_ids(turn.context + turn.sampled)) for turn in rollout.turns.values())
    return any(needle.lower() in text.lower() for text in chain(names, texts))


def _summary(rollout: Rollout, search: Search, vocabulary: Vocabulary) -> Json | None:
    turns, statuses = list(rollout.turns.values()), leaves(rollout)
    reward = rollout.reward_of(next(reversed(statuses), 0))
    if not turns or (search.rewarded and not reward):
        return None
    if search.status and search.status not in statuses.values():
        return None
    if not _mentions(rollout, reward, search.text, vocabulary):
        return None
    return {
        "id": f"{rollout.id:x}",
        "time": seconds(turns[-1].id),
        "session": rollout.session,
        "turns": len(turns),
        "trajectories": len(statuses),
        "statuses": sorted(set(statuses.values())),
        "tokens": sum(len(turn.context) // ID_BYTES + turn.length for turn in turns),
        "versions": list(dict.fromkeys(_label(span) for turn in turns for span in turn.spans)),
        "reward": reward.value if reward else None,
        "preview": vocabulary.decode(turns[-1].sampled_ids(0, PREVIEW_TOKENS), True),
    }


def _search(rollouts: Iterable[Rollout], exhausted: bool, search: Search, vocabulary: Vocabulary) -> Found:
    found, last = [], 0
    for rollout in rollouts:
        last = rollout.id
        summary = _summary(rollout, search, vocabulary)
        if summary:
            found.append((rollout.id, summary))
            if len(found) == PAGE_ROLLOUTS:
                return Found(found, last)
    return Found(found, 0 if exhausted else last)


def _pieces(ids: Sequence[int], vocabulary: Vocabulary) -> list[str]:
    """A character that spans tokens shows in the last of them."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return [decoder.decode(vocabulary.piece(token)) for token in ids]


def _tree(rollout: Rollout, vocabulary: Vocabulary) -> Raw:
    statuses = leaves(rollout)

    def described(turn: Turn) -> Raw:
        reward = rollout.reward_of(turn.id) if turn.id in statuses else None
        content = describe_turn(turn, turn.length) | {
            "id": f"{turn.id:x}",
            "parent": f"{turn.parent:x}" if turn.parent else None,
            "kept": turn.kept,
            "link": turn.link,
            "fork": turn.fork,
            "worker": turn.worker,
            "context": vocabulary.decode(unpack_ids(turn.context)),
            "ids": turn.sampled_ids(),
            "pieces": _pieces(turn.sampled_ids(), vocabulary),
            "logprobs": [None if math.isnan(value) else round(value, 4) for value in turn.sampled_logprobs().tolist()],
            "spans": [(_label(span), span.end) for span in turn.spans],
            "status": statuses.get(turn.id),
            "trajectory": trajectory_id(rollout.id, turn.id),
            "reward": reward.value if reward else None,
        }
        return Raw(msgspec.json.encode(content))

    return Raw(msgspec.json.encode({"session": rollout.session, "turns": list(map(described, rollout.turns.values()))}))


def _rollout_id(text: str) -> int:
    with suppress(ValueError):
        if 0 <= int(text, 16) <= NEWEST:
            return int(text, 16)
    raise RouterError(f"{text!r:.40} is not a rollout id")


class ViewerRoutes(Routes):
    def __init__(self, services: Services, monitor: MonitorRoutes) -> None:
        super().__init__(services, "viewer")
        self._monitor = monitor
        self._files = {}
        for file in (files(__package__) / "static").iterdir():
            suffix = file.name.rpartition(".")[2]
            if suffix in MEDIA_TYPES:
                self._files[file.name] = file.read_bytes(), MEDIA_TYPES[suffix]
        self._search = self.shards.operation(self._search_here)
        self._tree = self.shards.operation(self._tree_here)
        for path, route in (
            ("/ui/data/overview", self.overview),
            ("/ui/data/rollouts", self.rollouts),
            ("/ui/data/rollouts/{rollout}", self.rollout),
            ("/ui", self.file),
            ("/ui/{name:path}", self.file),
        ):
            self.router.get(path, include_in_schema=False)(route)

    async def file(self, name: str = "index.html") -> Response:
        if name not in self._files:
            raise RouterError("the viewer has no such file", 404)
        content, media_type = self._files[name]
        return Response(content, media_type=media_type, headers=HEADERS)

    async def overview(self) -> Response:
        workers = [worker.describe() for worker in self.fleet.workers.values()]
        return json_response(
            {"workers": workers, "stats": await self._monitor.summary(), "history": await self._monitor.history()}
        )

    async def rollouts(self, before: str = "", text: str = "", status: str = "", rewarded: bool = False) -> Response:
        search = Search(_rollout_id(before) - 1 if before else NEWEST, text, status, rewarded)
        parts = (await self._search.where_possible(search)).values()
        horizon = max(part.stopped_at for part in parts)
        found = sorted(
            (pair for part in parts for pair in part.rollouts if pair[0] >= horizon), key=lambda pair: -pair[0]
        )
        return json_response(
            {"rollouts": [summary for _, summary in found], "before": f"{horizon:x}" if horizon else None}
        )

    async def _search_here(self, search: Search) -> Found:
        vocabulary = self.ledger.cache.vocabulary
        return await self.ledger.reader.newest(
            search.before,
            SCANNED_ROLLOUTS,
            lambda rollouts, exhausted: _search(rollouts, exhausted, search, vocabulary),
        )

    async def rollout(self, rollout: str) -> Response:
        for tree in (await self._tree.where_possible(_rollout_id(rollout))).values():
            if bytes(tree) != b"null":
                return json_response(tree)
        raise RouterError("this rollout has been evicted or deleted, or never was", 404)

    async def _tree_here(self, rollout_id: int) -> Raw:
        rollout = await self.ledger.reader.one(rollout_id)
        if rollout is None:
            return Raw(b"null")
        return await self.ledger.reader.in_thread(lambda: _tree(rollout, self.ledger.cache.vocabulary))
