"""Reading a run file. A key at its top holds for every set, unless the set has its own."""

import re
import tomllib
from pathlib import Path
from typing import TypeVar

import msgspec

from slime_router.core.errors import RouterError
from slime_router.core.sampling import Json
from slime_router.runner.run import RunSettings
from slime_router.runner.task_set import TaskSet

T = TypeVar("T")

KINDS = {"train": False, "evaluate": True}
NOT_IN_A_FILE = {"name", "here", "evaluate", "restart"}
# An evaluation does not take these from the top of the file.
ONLY_FOR_TRAINING = {"passes", "weight", "favour_informative"}
SET_NAME = re.compile(r"\w[\w.-]{0,63}")


def split(options: Json) -> tuple[Json, Json]:
    """Those of the whole run, and those of a set."""
    of_run = {name: value for name, value in options.items() if name in RunSettings.__struct_fields__}
    return of_run, {name: value for name, value in options.items() if name not in of_run}


def read_run_file(path: Path, flags: Json, *, only_evaluations: bool) -> tuple[list[TaskSet], RunSettings]:
    """`flags` take the place of the keys at the file's top."""
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise RouterError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    tables = {kind: _converted(content.pop(kind, {}), dict[str, Json], f"[{kind}.NAME] in {path}") for kind in KINDS}
    top = _keys(content, str(path))
    if "folder" in top:
        top["folder"] = str(path.parent / Path(str(top["folder"])).expanduser())
    of_run, shared = split(top | flags)
    sets = []
    for kind, evaluate in KINDS.items():
        inherited = {key: value for key, value in shared.items() if not (evaluate and key in ONLY_FOR_TRAINING)}
        for name, table in tables[kind].items():
            place = f"[{kind}.{name}] in {path}"
            if not SET_NAME.fullmatch(name):
                raise RouterError(f"{place} needs a name of letters, digits, `_`, `-` and `.`")
            own = inherited | _keys(table, place) | {"name": name, "here": str(path.parent), "evaluate": evaluate}
            sets.append(_converted(own, TaskSet, place))
            sets[-1].tasks = path.parent / Path(str(sets[-1].tasks)).expanduser()
    sets = [one for one in sets if one.evaluate or not only_evaluations]
    if not sets:
        raise RouterError(f"{path} has no table [{'evaluate' if only_evaluations else 'train'}.NAME]")
    return sets, _converted(of_run, RunSettings, str(path))


def _keys(table: Json, place: str) -> Json:
    """A key may be spelled as its flag is."""
    keys = {key.replace("-", "_").replace("favor_", "favour_"): value for key, value in table.items()}
    known = {*TaskSet.__struct_fields__, *RunSettings.__struct_fields__} - NOT_IN_A_FILE
    if unknown := keys.keys() - known:
        raise RouterError(f"{place} has the unknown key `{min(unknown)}`; there are {', '.join(sorted(known))}")
    return keys | {key: [keys[key]] for key in ("show", "require") if isinstance(keys.get(key), str)}


def _converted(content: object, kind: type[T], place: str) -> T:
    try:
        return msgspec.convert(content, kind)
    except (msgspec.ValidationError, RouterError) as error:
        raise RouterError(f"{place} is not valid: {error}") from None
