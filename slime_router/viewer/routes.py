"""`/ui`: the viewer's files, and the data behind it. Looking at a rollout does not deliver it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from importlib.resources import files
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response

from radix.clock import seconds
from slime_router.core.errors import RouterError
from slime_router.core.sampling import Json
from slime_router.core.session_settings import MAX_GROUP_SIZE
from slime_router.fleet.events import FleetEvent
from slime_router.rollouts.filters import Filter
from slime_router.rollouts.groups.views import GroupOverview, GroupQuery, NamedGroup
from slime_router.rollouts.model import Rollout
from slime_router.shards.operations import Sharded
from slime_router.viewer import health
from slime_router.viewer.comparison import MOST_SHOWN, describe_group
from slime_router.viewer.detail import describe_rollout
from slime_router.viewer.explorer import SHARD_SECONDS, Explorer, ShardList, ShardSums
from slime_router.viewer.search import Position, SearchForm
from slime_router.web.exchange import JSON, json_response

PAGE_ROLLOUTS = 50
MEDIA_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
# Model output is untrusted. Should markup ever reach the page, it still could not run or load anything.
HEADERS = {"Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'", "X-Content-Type-Options": "nosniff"}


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


class ViewerRoutes(Sharded, ABC):
    def __init__(self, explorer: Explorer) -> None:
        super().__init__(explorer.shards)
        self._explorer = explorer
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

    @abstractmethod
    async def events(self) -> list[FleetEvent]: ...

    @abstractmethod
    async def status(self) -> Json:
        """A live router's workers and figures, or a folder's name."""

    async def problems(self) -> list[str]:
        """What is wrong just now."""
        return []

    def _gaps(self, answers: Mapping[int, ShardSums | ShardList]) -> Json:
        """What a page must own up to."""
        missing = self.shards.count - len(answers)
        return {"pending": sum(one.pending for one in answers.values()), "missing_shards": missing}

    async def file(self, name: str = "index.html") -> Response:
        if name not in self._files:
            raise RouterError("the viewer has no such file", 404)
        content, media_type = self._files[name]
        return Response(content, media_type=media_type, headers=HEADERS)

    async def _groups(self, query: GroupQuery) -> GroupOverview:
        try:
            async with asyncio.timeout(SHARD_SECONDS):
                return await self._explorer.feed.overview(query)
        except TimeoutError:
            raise RouterError("a shard does not answer", 503) from None

    async def notices(self) -> Response:
        return json_response({"notices": await self.problems()})

    async def overview(self) -> Response:
        answers, status, events = await asyncio.gather(self._explorer.totals(), self.status(), self.events())
        totals = health.totals(row for answer in answers.values() for row in answer.sums.versions)
        return json_response(status | {"events": events, "totals": totals} | self._gaps(answers))

    async def health(self, request: Request) -> Response:
        answers = await self._explorer.sums(SearchForm.from_form(dict(request.query_params)))
        gaps, grouping = self._gaps(answers), GroupOverview()
        try:
            grouping = grouping if gaps["pending"] else await self._groups(GroupQuery(verdicts=True))
        except RouterError as error:
            gaps["no_groups"] = str(error)
        rest = gaps | {"events": await self.events(), "size": grouping.size or None}
        sums = [answer.sums for answer in answers.values()]
        return await _in_thread(lambda: {"versions": health.by_version(sums, grouping)} | rest)

    async def rollouts(self, request: Request) -> Response:
        form = dict(request.query_params)
        after = form.pop("after", "")
        answers = await self._explorer.listing(
            SearchForm.from_form(form), _position(after) if after else None, PAGE_ROLLOUTS
        )
        rows, stopped_at = _merged(answers.values(), PAGE_ROLLOUTS)
        return json_response(
            {
                "rollouts": rows,
                "named": [row for answer in answers.values() for row in answer.named],
                "after": stopped_at and f"{stopped_at[0]!r}:{stopped_at[1]:x}",
                "count": sum(answer.count for answer in answers.values()),
                **self._gaps(answers),
            }
        )

    async def _whole(self, ids: list[int]) -> tuple[list[Rollout], Json]:
        batches = await self._explorer.whole(ids)
        gaps = {"missing_shards": self.shards.count - len(batches)}
        return [rollout for batch in batches.values() for rollout in batch.rollouts()], gaps

    async def rollout(self, rollout: str, branch: str = "", find: str = "") -> Response:
        leaf = _id(branch) if branch else None
        found, gaps = await self._whole([_id(rollout)])
        if found:
            vocabulary = await self._explorer.queries.vocabulary()
            return await _in_thread(lambda: describe_rollout(found[0], leaf, find.strip(), vocabulary))
        if gaps["missing_shards"]:
            raise RouterError("this rollout may be on a shard that does not answer", 503)
        raise RouterError("this rollout has been dropped or deleted, or never was", 404)

    async def group(
        self, name: str, rollout: str = "", size: Annotated[int | None, Query(ge=1, le=MAX_GROUP_SIZE)] = None
    ) -> Response:
        """The use of a name that has this rollout, or else its latest."""
        members = [_id(rollout)] if rollout else []
        grouping = await self._groups(GroupQuery(size, members, name))
        if not grouping.uses and name != name.strip():
            grouping = await self._groups(GroupQuery(size, members, name.strip()))
        use = next((one for one in grouping.uses if not members or one.group.id in grouping.group_of.values()), None)
        if use is None:  # The store has forgotten the group, though it may still have rollouts of that name.
            answers = await self._explorer.listing(SearchForm(Filter(group_id=name)), None, MOST_SHOWN)
            members = [_id(row["id"]) for row in _merged(answers.values(), MOST_SHOWN)[0]]
        rollouts, gaps = await self._whole(use.rollouts if use else members)
        is_whole = use and use.state in ("complete", "unsized") and len(rollouts) == len(use.rollouts)
        choice = grouping.choice if is_whole else None
        about = gaps | {
            "size": grouping.size or None,
            "use": use and _described(use),
            "uses": list(map(_described, grouping.uses)),
        }
        if not rollouts:
            return json_response({"members": []} | about)
        vocabulary = await self._explorer.queries.vocabulary()
        return await _in_thread(lambda: describe_group(rollouts, choice, vocabulary) | about)


def _described(use: NamedGroup) -> Json:
    return {
        "time": seconds(use.group.id),
        "rollout": f"{next(iter(use.rollouts), 0):x}",
        "members": len(use.rollouts),
        "state": use.state,
        "result": use.group.result,
        "train": use.group.train,
        "is_declared": bool(use.group.size),
    }


async def _in_thread(describe: Callable[[], Json]) -> Response:
    return Response(await asyncio.to_thread(lambda: msgspec.json.encode(describe())), media_type=JSON.decode())


def _merged(answers: Collection[ShardList], limit: int) -> tuple[list[Json], Position | None]:
    """The shards' lists as far as all have been read, and where to go on from."""
    horizon = max((answer.stopped_at for answer in answers if answer.stopped_at), default=None)
    listed = [pair for answer in answers for pair in answer.listed if horizon is None or pair[0] >= horizon]
    listed.sort(key=lambda pair: pair[0], reverse=True)
    if len(listed) > limit:
        horizon = listed[limit - 1][0]
    return [row for _, row in listed[:limit]], horizon
