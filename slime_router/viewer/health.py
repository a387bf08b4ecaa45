"""A run by weight version. Each shard's catalog gives sums, and those of all shards make the figures."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, get_args

from slime_router.core.advantages import are_all_equal
from slime_router.core.rows import Outcome
from slime_router.core.sampling import Json
from slime_router.core.sqlite import SqliteFile
from slime_router.rollouts.groups.views import GroupOverview
from slime_router.viewer.summary import UNTRAINED

OUTCOMES = get_args(Outcome)
# The groups that reach a baseline, or would have but for their age, their equal rewards or a filter.
WHOLE = ("complete", "taken", "uninformative", "stale", "filtered", "unsized")
SUMS = {
    "all": "count(*)",
    "all_rewarded": "count(reward)",
    "all_failed": "count(*) FILTER (WHERE outcome IS NOT NULL AND reward IS NULL)",
    **{name: f"total({name})" for name in ("turns", "sampled", *UNTRAINED)},
    # Evaluation is in none of the rest but its own reward.
    "rollouts": "total(train)",
    **{name: f"total({name} * train)" for name in ("length", "truncated", "staleness")},
    **{f"ended_{name}": f"count(*) FILTER (WHERE train AND outcome = '{name}')" for name in OUTCOMES},
    "rewarded": "count(reward) FILTER (WHERE train AND outcome IS NOT NULL)",
    "reward": "total(reward) FILTER (WHERE train AND outcome IS NOT NULL)",
    "evaluated": "count(reward) FILTER (WHERE NOT train)",
    "evaluation_reward": "total(reward) FILTER (WHERE NOT train)",
}


class VersionSums(NamedTuple):
    version: str
    order: tuple[int, float]
    sums: dict[str, float]
    parts: dict[str, tuple[float, int]]  # Each one's sum and count.
    task_sets: dict[str, tuple[float, int]]  # Likewise, of the reward.

    def joined(self, other: "VersionSums") -> "VersionSums":
        sums = Counter(self.sums)
        sums.update(other.sums)
        parts, task_sets = _added([self.parts, other.parts]), _added([self.task_sets, other.task_sets])
        return self._replace(sums=dict(sums), parts=parts, task_sets=task_sets)


class GroupSums(NamedTuple):
    """Sums over the members that train."""

    id: int
    name: str
    latest: int  # The rollout that began last,
    version: str  # and its newest version.
    members: int
    sampled: float
    least_reward: float
    most_reward: float
    replies: int | None  # Their digest, if all have the same.

    def joined(self, other: "GroupSums") -> "GroupSums":
        return max(self, other, key=lambda sums: sums.latest)._replace(
            members=self.members + other.members,
            sampled=self.sampled + other.sampled,
            least_reward=min(self.least_reward, other.least_reward),
            most_reward=max(self.most_reward, other.most_reward),
            replies=self.replies if self.replies == other.replies else None,
        )


class Sums(NamedTuple):
    versions: list[VersionSums]
    groups: list[GroupSums]


def version_sums(file: SqliteFile, condition: str, values: list[Any]) -> list[VersionSums]:
    parts: dict[str, dict[str, tuple[float, int]]] = defaultdict(dict)
    given = f"SELECT version, parts FROM summaries WHERE {condition} AND train AND parts IS NOT NULL"
    sql = f"SELECT version, key, total(value), count(*) FROM ({given}), json_each(parts) GROUP BY version, key"
    for version, name, total, count in file.rows(sql, *values):
        parts[version][name] = total, count
    task_sets: dict[str, dict[str, tuple[float, int]]] = defaultdict(dict)
    name = "task_set || iif(train, '', ', evaluation')"
    rewarded = f"summaries WHERE {condition} AND task_set != '' AND reward NOT NULL"
    sql = f"SELECT version, {name}, total(reward), count(*) FROM {rewarded} GROUP BY 1, 2"
    for version, name, total, count in file.rows(sql, *values):
        task_sets[version][name] = total, count
    sql = f"SELECT version, epoch, version_order, {', '.join(SUMS.values())} FROM summaries WHERE {condition}"
    return [
        VersionSums(version, (epoch, order), dict(zip(SUMS, sums, strict=True)), parts[version], task_sets[version])
        for version, epoch, order, *sums in file.rows(f"{sql} GROUP BY version", *values)
    ]


def group_sums(file: SqliteFile, condition: str, values: list[Any]) -> list[GroupSums]:
    sums = (
        "use, max(id) AS latest, count(*) AS members, total(sampled) AS tokens, min(least_reward) AS least,"
        " max(most_reward) AS most, iif(min(replies) = max(replies), min(replies), NULL) AS digest"
    )
    groups = f"SELECT {sums} FROM summaries WHERE {condition} AND use AND train AND trains GROUP BY use"
    columns = "groups.use, group_id, latest, version, members, tokens, least, most, digest"
    return list(
        map(
            GroupSums._make,
            file.rows(f"SELECT {columns} FROM ({groups}) AS groups JOIN summaries ON id = latest", *values),
        )
    )


def totals(versions: Iterable[VersionSums]) -> Json:
    names = {
        "rollouts": "all",
        "rewarded": "all_rewarded",
        "failed": "all_failed",
        "turns": "turns",
        "sampled": "sampled",
    }
    rows = list(versions)
    return {name: sum(row.sums[key] for row in rows) for name, key in names.items()}


def by_version(shards: list[Sums], grouping: GroupOverview) -> list[Json]:
    """A rollout counts under its newest version, and a group under that of its latest rollout."""
    sums: dict[str, Counter[str]] = defaultdict(Counter)
    rows: dict[str, list[VersionSums]] = defaultdict(list)
    orders, identical = {}, {}
    for row in (row for shard in shards for row in shard.versions):
        sums[row.version].update(row.sums)
        orders[row.version] = row.order
        rows[row.version].append(row)
    for group in _whole_groups(shards):
        verdict, own = grouping.verdicts.get(group.id), sums[group.version]
        if verdict not in (None, "open", "complete", "unsized", "overfull"):
            result = "taken" if verdict == "taken" else "skipped"
            own[f"{result}_rollouts"] += group.members
            own[f"{result}_tokens"] += int(group.sampled)
        if group.members > 1 and verdict in WHOLE:
            own["groups"] += 1
            own["uninformative"] += are_all_equal((group.least_reward, group.most_reward))
            if group.replies is not None:
                own["identical"] += 1
                identical[group.version] = {"name": group.name, "rollout": f"{group.latest:x}"}
    return [
        _figures(sums[version], rows[version]) | {"version": version, "an_identical_group": identical.get(version)}
        for version in sorted(orders, key=orders.__getitem__)
    ]


def _whole_groups(shards: list[Sums]) -> Iterable[GroupSums]:
    groups: dict[int, GroupSums] = {}
    for part in (part for shard in shards for part in shard.groups):
        groups[part.id] = groups[part.id].joined(part) if part.id in groups else part
    return groups.values()


def _figures(sums: Counter[str], rows: list[VersionSums]) -> Json:
    def mean(part: str, whole: str) -> float | None:
        return sums[part] / sums[whole] if sums[whole] else None

    return {
        "rollouts": sums["rollouts"],
        "dropped": sums["dropped"],
        "reward": mean("reward", "rewarded"),
        "evaluation": mean("evaluation_reward", "evaluated"),
        **{name: mean(name, "rollouts") for name in ("length", "truncated", "staleness")},
        **{name: mean(name, "groups") for name in ("uninformative", "identical")},
        **{f"{result}_length": mean(f"{result}_tokens", f"{result}_rollouts") for result in ("taken", "skipped")},
        "groups": sums["groups"],
        "sampled": sums["sampled"],
        "untrained": {cause: sums[cause] for cause in UNTRAINED if sums[cause]},
        "outcomes": {name: sums[f"ended_{name}"] for name in OUTCOMES if sums[f"ended_{name}"]},
        "parts": _means([row.parts for row in rows]),
        "task_sets": _means([row.task_sets for row in rows]),
    }


def _added(tables: list[dict[str, tuple[float, int]]]) -> dict[str, tuple[float, int]]:
    names = sorted({name for table in tables for name in table})
    pairs = {name: [table[name] for table in tables if name in table] for name in names}
    return {name: (sum(total for total, _ in own), sum(count for _, count in own)) for name, own in pairs.items()}


def _means(tables: list[dict[str, tuple[float, int]]]) -> dict[str, float]:
    return {name: total / count for name, (total, count) in _added(tables).items()}
