"""The viewer's search form: what it asks for, and that as SQL on the catalog."""

from functools import lru_cache
from typing import Any, Literal

import msgspec
from msgspec import Struct

from slime_router.core.errors import RouterError
from slime_router.core.rows import Outcome
from slime_router.core.sampling import Json
from slime_router.rollouts.filters import METADATA, Filter, metadata_has
from slime_router.viewer.summary import SEPARATOR

Sort = Literal["time", "reward", "length", "sampled", "turns", "version"]
LAST = -1e300  # Where those without a reward sort, in either direction.
Position = tuple[float, int]  # In a list: its sort key, and its id. Lists go from high to low.


class SearchForm(Struct, frozen=True):
    wanted: Filter = Filter()
    text: str = ""  # To be found in a rollout or in its names.
    newest: str | None = None  # The version that Health counts it under.
    outcome: Outcome | None = None
    no_turn: bool = False
    sort: Sort = "time"
    ascending: bool = False

    @classmethod
    def from_form(cls, given: dict[str, str]) -> "SearchForm":
        """The form has one value for each of a filter's fields, and metadata as KEY=VALUE."""
        form = {name: value.strip() for name, value in given.items() if value.strip()}
        own = {name: form.pop(name) for name in cls.__struct_fields__[1:] if name in form}
        metadata = {name.removeprefix(METADATA): form.pop(name) for name in list(form) if name.startswith(METADATA)}
        if "metadata" in form:
            key, equals, value = form.pop("metadata").partition("=")
            if not equals:
                raise RouterError("metadata is searched as KEY=VALUE")
            metadata[key.strip()] = value.strip()
        fields: Json = {"group_id" if name == "group" else name: value for name, value in form.items()}
        unknown = fields.keys() - set(Filter.__struct_fields__)
        if unknown:
            raise RouterError(f"the search is not valid: there is no field {min(unknown)!r:.40}")
        fields |= {name: [form[name]] for name in ("status", "flag") if name in form} | {"metadata": metadata}
        try:
            return msgspec.convert({"wanted": fields, **own}, cls, strict=False)
        except msgspec.ValidationError as error:
            raise RouterError(f"the search is not valid: {error}") from None

    @property
    def key(self) -> str:
        sign = "-" if self.ascending else ""
        keys = {"reward": "least_reward" if self.ascending else "most_reward", "version": "epoch * 1e9 + version_order"}
        return f"coalesce({sign}({keys.get(self.sort, self.sort)}) * 1.0, {LAST})"

    def conditions(self) -> tuple[str, list[Any]]:
        """All but its `text`, which no index has."""
        wanted = self.wanted
        pairs: list[tuple[str, Any]] = [
            ("trim(group_id) = ?", wanted.group_id and wanted.group_id.strip()),
            ("most_reward >= ?", wanted.min_reward),
            ("least_reward <= ?", wanted.max_reward),
            ("length >= ?", wanted.min_length),
            ("length <= ?", wanted.max_length),
            ("time >= ?", wanted.since),
            ("time <= ?", wanted.until),
            ("(reward IS NOT NULL) = ?", wanted.rewarded or None),
            ("version = ?", "" if self.no_turn else self.newest),
            ("outcome = ?", self.outcome),
            (
                f"instr(replace(versions, ' (epoch ', '{SEPARATOR}(') || versions, ?)",
                wanted.version and _around(wanted.version),
            ),
            # SQLite rules most rows out, before Python reads any JSON.
            *(("instr(metadata, ?)", value) for value in wanted.metadata.values() if value.isdigit()),
            *(("metadata_has(metadata, ?)", f"{key}={value}") for key, value in wanted.metadata.items()),
        ]
        for column, names in {"statuses": wanted.status, "flags": wanted.flag, "models": [wanted.model]}.items():
            pairs += [(f"instr({column}, ?)", _around(name)) for name in names if name]
        given = [(condition, value) for condition, value in pairs if value is not None]
        return " AND ".join(condition for condition, _ in given) or "1", [value for _, value in given]


def _around(name: str) -> str:
    return SEPARATOR + name + SEPARATOR


@lru_cache(maxsize=64)  # The rollouts of a group lie together, and have the same metadata.
def has_pair(metadata: str, pair: str) -> bool:
    key, _, value = pair.partition("=")
    return metadata_has(msgspec.json.decode(metadata), key, value)
