"""The bodies of SGLang's control routes, for engines that have other words for them."""

from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct

from slime_router.core.errors import RouterError
from slime_router.engines.base import Control, ProxiedState
from slime_router.web.client import HttpAnswer
from slime_router.web.json_body import decode_json

T = TypeVar("T")
Name = Annotated[str, Meta(min_length=1, max_length=4096)]

DONE = HttpAnswer(200, b'{"success":true,"message":"Success"}')


class Pause(Struct):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class NewVersion(Struct):
    new_version: Name | int
    abort_all_requests: bool = True


class FromDisk(Struct):
    model_path: Name
    weight_version: Name | int | None = None
    abort_all_requests: bool = False
    flush_cache: bool = True
    keep_pause: bool = False


class Memory(Struct):
    tags: list[Literal["weights", "kv_cache", "cuda_graph"]] | None = None


class LoadAdapter(Struct):
    lora_name: Name
    lora_path: Name


class UnloadAdapter(Struct):
    lora_name: Name


def read(control: Control, kind: type[T]) -> T:
    return decode_json(control.body, kind)


def no_such_order(engine: str, control: Control) -> RouterError:
    return RouterError(f"{engine} has nothing that {control.path} could be translated to")


class Effects(Struct):
    """Read from a body that the workers have judged already."""

    lora_name: object = None
    flush_cache: object = True
    new_version: object = None
    weight_version: object = None
    late: object = None  # Whether the workers may have sampled from the new weights before this order.


def adapter_in(control: Control) -> str:
    """The name of the adapter that it loads or unloads, if any."""
    name = read(control, Effects).lora_name if control.path.endswith("load_lora_adapter") else None
    return name if isinstance(name, str) else ""


def version_in(control: Control) -> str | None:
    """The one that it gives the workers, if any."""
    effects = read(control, Effects)
    version = effects.new_version if control.path == "/update_weight_version" else effects.weight_version
    return None if version is None else str(version)


def is_late(control: Control, state: ProxiedState | None) -> bool:
    """Unless the order says so itself: whether a worker that cannot name its weights was running until now."""
    said = read(control, Effects).late
    if isinstance(said, bool):
        return said
    return state is not None and state.version is not None and not state.paused


def empties_cache(control: Control) -> bool:
    if control.path.startswith("/update_weights_from_"):
        return read(control, Effects).flush_cache is True
    return control.path == "/flush_cache"
