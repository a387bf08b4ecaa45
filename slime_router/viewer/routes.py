"""`/ui`: the viewer's files, and the data behind it. Looking at a rollout does not deliver it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.resources import files
from typing import Annotated, NamedTuple

import msgspec
from fastapi import APIRouter, Query, Request, Response

from radix.clock import seconds
from radix.spelling import Vocabulary
from slime_router.errors import RouterError
from slime_router.generation import Json
from slime_router.rollouts.filters import Filter
from slime_router.rollouts.groups.grouper import MAX_SIZE
from slime_router.rollouts.groups.views import Look, Seen, Use
from slime_router.rollouts.model import Rollout
from slime_router.viewer import health
from slime_router.viewer.comparison import MOST_SHOWN, describe_group
from slime_router.viewer.detail import describe_rollout
from slime_router.viewer.explorer import Answer, Health, Question, RolloutList, Totals, Whole
from slime_router.viewer.search import Position, Search
from slime_router.web.exchange import JSON, json_response

MEDIA_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
# Model output is untrusted. Should markup ever reach the page, it still could not run or load anything.
HEADERS = {"Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'", "X-Content-Type-Options": "nosniff"}


class Run(NamedTuple):
    """A live router, or a data folder."""

    ask: Callable[[Question], Awaitable[list[Answer]]]  # Every shard.
    look: Callable[[Look], Awaitable[Seen]]
    events: Callable[[], Awaitable[Json]]
    status: Callable[[], Awaitable[Json]]  # A live router's workers and figures, or a folder's name.
    notices: Callable[[], Awaitable[list[str]]]  # What is wrong just now.
    vocabulary: Callable[[], Vocabulary]


def _id(text: str) -> int:
    with suppress(ValueError):
        if 0 <= int(text, 16) < 2**63:
            return int(text, 16)
    raise RouterError(f"{text!r:.40} is not an id")


def _position(text: str) -> Position:
    key, _, rollout = text.partition(":")
    try:
        return float(key), _id(rollout)
    except ValueError:
        raise RouterError(f"{text!r:.40} is not a place in a list") from None


class ViewerRoutes:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._files = {}
        for file in (files(__package__) / "static").iterdir():
            suffix = file.name.rpartition(".")[2]
            if suffix in MEDIA_TYPES:
                self._files[file.name] = file.read_bytes(), MEDIA_TYPES[suffix]
        self.router = APIRouter(include_in_schema=False)
        for path, route in (
            ("/ui/data/notices", self.notices),
            ("/ui/data/overview", self.overview),
            ("/ui/data/health", self.health),
            ("/ui/data/rollouts", self.rollouts),
            ("/ui/data/rollouts/{rollout}", self.rollout),
            ("/ui/data/group", self.group),
            ("/ui", self.file),
            ("/ui/{name:path}", self.file),
        ):
            self.router.get(path)(route)

    async def file(self, name: str = "index.html") -> Response:
        if name not in self._files:
            raise RouterError("the viewer has no such file", 404)
        content, media_type = self._files[name]
        return Response(content, media_type=media_type, headers=HEADERS)

    async def notices(self) -> Response:
        return json_response({"notices": await self._run.notices()})

    async def overview(self) -> Response:
        answers, status, events = await asyncio.gather(self._run.ask(Totals()), self._run.status(), self._run.events())
        totals = health.totals(row for answer in answers for row in answer.sums.versions)
        return json_response(status | events | {"totals": totals} | _gaps(answers))

    async def health(self, request: Request) -> Response:
        answers = await self._run.ask(Health(Search.from_form(dict(request.query_params))))
        gaps, seen = _gaps(answers), Seen()
        try:
            seen = seen if gaps["pending"] else await self._run.look(Look(verdicts=True))
        except RouterError as error:
            gaps["no_groups"] = str(error)
        rest = await self._run.events() | gaps | {"size": seen.size or None}
        return await _in_thread(lambda: {"versions": health.by_version([one.sums for one in answers], seen)} | rest)

    async def rollouts(self, request: Request) -> Response:
        form = dict(request.query_params)
        after = form.pop("after", "")
        asked = RolloutList(Search.from_form(form), _position(after) if after else None)
        answers = await self._run.ask(asked)
        rows, stopped_at = _merged(answers, asked.limit)
        return json_response(
            {
                "rollouts": rows,
                "named": [row for answer in answers for row in answer.named],
                "after": stopped_at and f"{stopped_at[0]!r}:{stopped_at[1]:x}",
                "count": sum(answer.count for answer in answers),
                **_gaps(answers),
            }
        )

    async def _whole(self, ids: list[int]) -> tuple[list[Rollout], Json]:
        answers = await self._run.ask(Whole(ids))
        return [rollout.linked() for answer in answers for rollout in answer.rollouts], _gaps(answers)

    async def rollout(self, rollout: str, branch: str = "", find: str = "") -> Response:
        leaf = _id(branch) if branch else None
        found, gaps = await self._whole([_id(rollout)])
        if found:
            return await _in_thread(lambda: describe_rollout(found[0], leaf, find.strip(), self._run.vocabulary()))
        if gaps["missing_shards"]:
            raise RouterError("this rollout may be on a shard that does not answer", 503)
        raise RouterError("this rollout has been dropped or deleted, or never was", 404)

    async def group(
        self, name: str, rollout: str = "", size: Annotated[int | None, Query(ge=1, le=MAX_SIZE)] = None
    ) -> Response:
        """The use of a name that has this rollout, or else its latest."""
        members = [_id(rollout)] if rollout else []
        seen = await self._run.look(Look(size, members, name))
        if not seen.uses and name != name.strip():
            seen = await self._run.look(Look(size, members, name.strip()))
        use = next((one for one in seen.uses if not members or one.group.id in seen.group_of.values()), None)
        if use is None:  # The store has forgotten the group, though it may still have rollouts of that name.
            answers = await self._run.ask(RolloutList(Search(Filter(group_id=name)), limit=MOST_SHOWN))
            members = [_id(row["id"]) for row in _merged(answers, MOST_SHOWN)[0]]
        rollouts, gaps = await self._whole(use.rollouts if use else members)
        is_whole = use and use.state in ("complete", "unsized") and len(rollouts) == len(use.rollouts)
        choice = seen.choice if is_whole else None
        about = gaps | {
            "size": seen.size or None,
            "use": use and _described(use),
            "uses": list(map(_described, seen.uses)),
        }
        if not rollouts:
            return json_response({"members": []} | about)
        return await _in_thread(lambda: describe_group(rollouts, choice, self._run.vocabulary()) | about)


def _described(use: Use) -> Json:
    return {
        "time": seconds(use.group.id),
        "rollout": f"{next(iter(use.rollouts), 0):x}",
        "members": len(use.rollouts),
        "state": use.state,
        "fate": use.group.fate,
        "train": use.group.train,
        "is_declared": bool(use.group.size),
    }


async def _in_thread(describe: Callable[[], Json]) -> Response:
    return Response(await asyncio.to_thread(lambda: msgspec.json.encode(describe())), media_type=JSON.decode())


def _gaps(answers: list[Answer]) -> Json:
    """What a page must own up to."""
    return {"pending": sum(one.pending for one in answers), "missing_shards": sum(one.is_missing for one in answers)}


def _merged(answers: list[Answer], limit: int) -> tuple[list[Json], Position | None]:
    """The shards' lists as far as all have been read, and where to go on from."""
    horizon = max((answer.stopped_at for answer in answers if answer.stopped_at), default=None)
    listed = [pair for answer in answers for pair in answer.listed if horizon is None or pair[0] >= horizon]
    listed.sort(key=lambda pair: pair[0], reverse=True)
    if len(listed) > limit:
        horizon = listed[limit - 1][0]
    return [row for _, row in listed[:limit]], horizon
