"""`/ui`: the viewer's files, and the data behind it. Looking at a rollout does not count as fetching it."""

import codecs
import math
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import Any

import msgspec
from fastapi import APIRouter, Response
from msgspec import Raw, Struct

from radix.clock import seconds
from radix.spelling import Vocabulary
from radix.trajectory import describe_turn, leaves, trajectory_id
from radix.turn import ID_BYTES, Rollout, Span, Turn, unpack_ids
from slime_router.api.http import json_response
from slime_router.api.monitor import MonitorRoutes
from slime_router.api.services import Services
from slime_router.errors import RouterError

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
    label = f"{span.version} to {span.through}" if span.through else span.version
    return f"{label} (epoch {span.epoch})" if span.epoch else label


def _summary(rollout: Rollout, search: Search, vocabulary: Vocabulary) -> Json | None:
    turns, statuses = list(rollout.turns.values()), leaves(rollout)
    reward = rollout.reward_of(next(reversed(statuses), 0))
    if not turns or (search.status and search.status not in statuses.values()) or (search.rewarded and not reward):
        return None
    names = f"{rollout.id:x}\n{rollout.session}\n{reward.group_id if reward else ''}"
    if (needle := search.text.lower()) not in names.lower():
        texts = (vocabulary.decode(unpack_ids(turn.context + turn.sampled)) for turn in turns)
        if not any(needle in text.lower() for text in texts):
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
        if summary := _summary(rollout, search, vocabulary):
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
    try:
        if 0 <= (number := int(text, 16)) <= NEWEST:
            return number
    except ValueError:
        pass
    raise RouterError(f"{text!r:.40} is not a rollout id")


class ViewerRoutes:
    def __init__(self, services: Services, monitor: MonitorRoutes) -> None:
        self._services, self._monitor, self._ledger = services, monitor, services.pipeline.ledger
        self._files = {
            file.name: (file.read_bytes(), MEDIA_TYPES[suffix])
            for file in (files(__package__) / "static").iterdir()
            if (suffix := file.name.rpartition(".")[2]) in MEDIA_TYPES
        }
        self._search = services.shards.operation(self._search_here)
        self._tree = services.shards.operation(self._tree_here)
        routes = self.routes = APIRouter(prefix="/ui", include_in_schema=False)
        routes.get("/data/overview")(self.overview)
        routes.get("/data/rollouts")(self.rollouts)
        routes.get("/data/rollouts/{rollout}")(self.rollout)
        routes.get("")(self.file)
        routes.get("/{name:path}")(self.file)

    async def file(self, name: str = "index.html") -> Response:
        if name not in self._files:
            raise RouterError("the viewer has no such file", 404)
        content, media_type = self._files[name]
        return Response(content, media_type=media_type, headers=HEADERS)

    async def overview(self) -> Response:
        workers = [worker.describe() for worker in self._services.pipeline.fleet.workers.values()]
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
        vocabulary = self._ledger.cache.vocabulary
        return await self._ledger.newest(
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
        if (rollout := await self._ledger.snapshot(rollout_id)) is None:
            return Raw(b"null")
        return await self._ledger.off_loop(lambda: _tree(rollout, self._ledger.cache.vocabulary))
