"""`/ui`: the viewer's files, and the data behind it. Looking at a rollout does not deliver it."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.resources import files

import msgspec
from fastapi import APIRouter, Request, Response

from radix.spelling import Vocabulary
from slime_router.errors import RouterError
from slime_router.generation import Json
from slime_router.rollouts.filters import Filter
from slime_router.rollouts.groups.advantages import are_all_equal
from slime_router.rollouts.model import Rollout
from slime_router.viewer.catalog import Order, Position
from slime_router.viewer.detail import describe_group, describe_rollout
from slime_router.viewer.explorer import Answer, Health, Question, RolloutList, Totals, Whole
from slime_router.viewer.summary import UNTRAINED
from slime_router.web.exchange import JSON, json_response

MEDIA_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
# Model output is untrusted. Should markup ever reach the page, it still could not run or load anything.
HEADERS = {"Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'", "X-Content-Type-Options": "nosniff"}
MAX_GROUP = 64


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


def _rollout_list(form: dict[str, str], after: Position | None) -> RolloutList:
    """The search form has one value for each of a filter's fields, and metadata as KEY=VALUE."""
    text, order = form.pop("text", ""), {name: form.pop(name) for name in Order.__struct_fields__ if name in form}
    fields: Json = {"group_id" if name == "group" else name: value for name, value in form.items()}
    unknown = fields.keys() - set(Filter.__struct_fields__)
    if unknown:
        raise RouterError(f"the search is not valid: there is no field {min(unknown)!r:.40}")
    if "metadata" in form:
        key, equals, value = form["metadata"].partition("=")
        if not equals:
            raise RouterError("metadata is searched as KEY=VALUE")
        fields["metadata"] = {key: value}
    fields |= {name: [form[name]] for name in ("status", "flag") if name in form}
    try:
        wanted = msgspec.convert(fields, Filter, strict=False)
        return RolloutList(wanted, msgspec.convert(order, Order, strict=False), text, after)
    except msgspec.ValidationError as error:
        raise RouterError(f"the search is not valid: {error}") from None


class ViewerRoutes:
    def __init__(
        self,
        ask: Callable[[Question], Awaitable[list[Answer]]],
        status: Callable[[], Awaitable[Json]],
        vocabulary: Callable[[], Vocabulary],
    ) -> None:
        """`ask` asks every shard that is up. `status` gives `events`, and of a live router its workers and figures."""
        self._ask = ask
        self._status = status
        self._vocabulary = vocabulary
        self._files = {}
        for file in (files(__package__) / "static").iterdir():
            suffix = file.name.rpartition(".")[2]
            if suffix in MEDIA_TYPES:
                self._files[file.name] = file.read_bytes(), MEDIA_TYPES[suffix]
        self.router = APIRouter(include_in_schema=False)
        for path, route in (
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

    async def overview(self) -> Response:
        answers, status = await asyncio.gather(self._ask(Totals()), self._status())
        totals = {name: sum(answer.totals[name] for answer in answers) for name in answers[0].totals}
        return json_response(status | {"totals": totals, "pending": _pending(answers)})

    async def health(self) -> Response:
        answers, status = await asyncio.gather(self._ask(Health()), self._status())
        versions = await asyncio.to_thread(_by_version, answers)
        return json_response({"versions": versions, "events": status["events"], "pending": _pending(answers)})

    async def rollouts(self, request: Request) -> Response:
        query = {name: value for name, value in request.query_params.items() if value}
        after = _position(query.pop("after")) if "after" in query else None
        search = _rollout_list(query, after)
        answers = await self._ask(search)
        rows, stopped_at = _merged(answers, search.limit)
        return json_response(
            {
                "rollouts": rows,
                "named": [row for answer in answers for row in answer.named],
                "after": stopped_at and f"{stopped_at[0]!r}:{stopped_at[1]:x}",
                "count": sum(answer.count for answer in answers),
                "pending": _pending(answers),
            }
        )

    async def _whole(self, ids: list[int]) -> list[Rollout]:
        return [rollout.linked() for answer in await self._ask(Whole(ids)) for rollout in answer.rollouts]

    async def rollout(self, rollout: str, branch: str = "") -> Response:
        leaf = _id(branch) if branch else None
        for found in await self._whole([_id(rollout)]):
            return await _in_thread(lambda: describe_rollout(found, leaf, self._vocabulary()))  # noqa: B023
        raise RouterError("this rollout has been dropped or deleted, or never was", 404)

    async def group(self, name: str) -> Response:
        answers = await self._ask(RolloutList(Filter(group_id=name), Order(), limit=MAX_GROUP))
        rollouts = await self._whole([_id(row["id"]) for row in _merged(answers, MAX_GROUP)[0]])
        counts = {"count": sum(answer.count for answer in answers), "pending": _pending(answers)}
        if not rollouts:
            return json_response({"members": []} | counts)
        return await _in_thread(lambda: describe_group(rollouts, self._vocabulary()) | counts)


async def _in_thread(describe: Callable[[], Json]) -> Response:
    return Response(await asyncio.to_thread(lambda: msgspec.json.encode(describe())), media_type=JSON.decode())


def _pending(answers: list[Answer]) -> int:
    return sum(answer.pending for answer in answers)


def _merged(answers: list[Answer], limit: int) -> tuple[list[Json], Position | None]:
    """The shards' lists as far as all have been read, and where to go on from."""
    horizon = max((answer.stopped_at for answer in answers if answer.stopped_at), default=None)
    listed = [pair for answer in answers for pair in answer.listed if horizon is None or pair[0] >= horizon]
    listed.sort(key=lambda pair: pair[0], reverse=True)
    if len(listed) > limit:
        horizon = listed[limit - 1][0]
    return [row for _, row in listed[:limit]], horizon


def _by_version(answers: list[Answer]) -> list[Json]:
    """A rollout counts under its newest version, and a group under that of its latest rollout."""
    sums: dict[str, Counter[str]] = defaultdict(Counter)
    orders = {}
    for row in (row for answer in answers for row in answer.versions):
        sums[row["version"]].update(row["sums"])
        orders[row["version"]] = tuple(row["order"])
    parts = defaultdict(list)
    for name, *part in (group for answer in answers for group in answer.groups):
        parts[name].append(part)
    for group in parts.values():
        counts, least, most, times, versions = zip(*group, strict=True)
        if sum(counts) > 1:
            sums[max(zip(times, versions, strict=True))[1]].update(
                groups=1, uninformative=int(are_all_equal([*least, *most]))
            )
    return [_health_of(version, sums[version]) for version in sorted(orders, key=orders.__getitem__)]


def _health_of(version: str, sums: Counter[str]) -> Json:
    def mean(part: str, whole: str) -> float | None:
        return sums[part] / sums[whole] if sums[whole] else None

    return {
        "version": version,
        "rollouts": sums["rollouts"],
        "reward": mean("reward", "rewarded"),
        "evaluation": mean("evaluation_reward", "evaluated"),
        **{name: mean(name, "rollouts") for name in ("length", "truncated", "staleness")},
        "uninformative": mean("uninformative", "groups"),
        "sampled": sums["sampled"],
        "untrained": {cause: sums[cause] for cause in UNTRAINED if sums[cause]},
    }
