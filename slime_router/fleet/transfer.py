"""vLLM's weight transfer, in which a trainer broadcasts to every GPU of what it takes for a single server.

So the fleet's world size is the sum of its workers', and each worker gets the ranks after those of the one before.
"""

from collections.abc import Sequence
from itertools import accumulate

import msgspec
from msgspec import Struct

from slime_router.core.errors import RouterError
from slime_router.core.sampling import Json
from slime_router.core.versions import DEFAULT
from slime_router.engines.base import Control
from slime_router.fleet.control import fan_out, require_all
from slime_router.fleet.worker import Worker
from slime_router.web.json_body import convert, decode_json, decode_reply

INIT, FINISH = "/init_weight_transfer_engine", "/finish_weight_update"
ROUTES = (INIT, "/start_weight_update", "/update_weights", FINISH, "/shutdown_weight_transfer_engine")
SECONDS = 3600


class WorldSize(Struct):
    world_size: int


class Ranks(Struct):
    rank_offset: int | None = None  # A transfer through shared memory has no ranks.
    world_size: int | None = None


class Init(Struct):
    init_info: Ranks


def takes_transfers(workers: Sequence[Worker]) -> bool:
    return bool(workers) and all(worker.engine.name == "vllm" for worker in workers)


async def world_sizes(workers: Sequence[Worker], query: str = "") -> list[int]:
    answers = await fan_out((worker, worker.engine.get(f"/get_world_size?{query}")) for worker in workers)
    require_all("/get_world_size", answers)
    return [decode_reply(answer.body, WorldSize).world_size for answer in answers]


async def for_each(control: Control, workers: Sequence[Worker], version: str) -> list[Control]:
    """What each worker gets. `version` is the fleet's."""
    if control.path not in (INIT, FINISH):
        return [control] * len(workers)
    body = decode_json(control.body, Json)
    if control.path == FINISH:
        bodies = [body | {"weight_version": body.get("weight_version") or _after(version)}] * len(workers)
    else:
        bodies = await _with_own_ranks(body, workers)
    return [control._replace(body=msgspec.json.encode(one)) for one in bodies]


def _after(version: str) -> str:
    """TRL names no version, and rows must still tell its weights apart."""
    stem, dot, number = ("0" if version == DEFAULT else version).rpartition(".")
    return f"{stem}{dot}{int(number) + 1}" if number.isdecimal() else f"{version}.1"


async def _with_own_ranks(body: Json, workers: Sequence[Worker]) -> list[Json]:
    ranks = convert(body, Init).init_info
    if ranks.rank_offset is None:
        return [body] * len(workers)
    *offsets, end = accumulate(await world_sizes(workers), initial=ranks.rank_offset)
    if ranks.world_size not in (None, end):  # The group would wait for ever for its missing ranks.
        found = f"the {len(workers)} live workers have the ranks up to {end}"
        raise RouterError(f"world_size is {ranks.world_size}, but {found}: ask /get_world_size again", 409)
    return [body | {"init_info": body["init_info"] | {"rank_offset": offset}} for offset in offsets]
