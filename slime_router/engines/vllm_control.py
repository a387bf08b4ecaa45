"""Fleet control for vLLM: from SGLang's words to its own. Most of its routes exist only in its development mode."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlencode

from slime_router.core.errors import RouterError, Unreachable, WorkerError
from slime_router.core.sampling import Json
from slime_router.engines import orders
from slime_router.engines.base import Control, Engine
from slime_router.web.client import HttpAnswer
from slime_router.web.json_body import decode_reply

NO_SUCH_ROUTE = (403, 404)
PAUSES = {
    "abort": "/pause?mode=abort",
    "retract": "/pause?mode=keep&clear_cache=true",
    "in_place": "/pause?mode=keep&clear_cache=false",
}
OWN_WORDS = ("/pause", "/resume", "/sleep", "/wake_up", "/abort_requests", "/reset_prefix_cache", "/start_profile",
             "/stop_profile", "/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/init_weight_transfer_engine",
             "/shutdown_weight_transfer_engine", "/start_weight_update", "/update_weights",
             "/reset_encoder_cache", "/reset_mm_cache")  # fmt: skip


async def _read(engine: Engine, path: str) -> Json:
    """Empty if the server lacks the route."""
    answer = await engine.get(path)
    if answer.status in NO_SUCH_ROUTE:
        return {}
    if answer.status != 200:
        raise Unreachable(f"{path} answered {answer.status}")
    return decode_reply(answer.body, Json)


async def is_paused(engine: Engine) -> bool:
    """vLLM counts as paused while it sleeps, too."""
    return bool((await _read(engine, "/is_paused")).get("is_paused"))


async def version(engine: Engine) -> str | None:
    found = (await _read(engine, "/weight_info")).get("weight_version")
    return None if found is None else str(found)


async def call(engine: Engine, path: str, body: object, seconds: float) -> HttpAnswer:
    answer = await engine.post(path, body, seconds, admin=True)
    if answer.status in NO_SUCH_ROUTE and "lora" not in path:
        raise RouterError(f"{path} answered {answer.status}: start vLLM with VLLM_SERVER_DEV_MODE=1")
    if answer.status != 200:
        raise WorkerError(*answer)
    return answer


async def translate(engine: Engine, control: Control) -> HttpAnswer:
    seconds = control.seconds
    match control.path:
        case "/pause_generation":
            await call(engine, PAUSES[orders.read(control, orders.Pause).mode], None, seconds)
        case "/continue_generation":
            await call(engine, "/resume", None, seconds)
        case "/flush_cache":
            await _flush(engine, seconds)
        case "/release_memory_occupation":
            tags = orders.read(control, orders.Memory).tags
            if tags and not {"weights", "kv_cache"} <= set(tags):
                raise RouterError(
                    "tags must be left out, or have both weights and kv_cache: vLLM releases the two at once"
                )
            await call(engine, "/sleep?level=1", None, seconds)
        case "/resume_memory_occupation":
            await _wake(engine, orders.read(control, orders.Memory), seconds)
        case "/load_lora_adapter":
            await call(engine, "/v1/load_lora_adapter", orders.read(control, orders.LoadAdapter), seconds)
        case "/unload_lora_adapter":
            await call(engine, "/v1/unload_lora_adapter", orders.read(control, orders.UnloadAdapter), seconds)
        case path if path in OWN_WORDS:
            return await engine.pass_on(control)
        case _:
            raise orders.no_such_order(engine.title, control)
    return orders.DONE


async def _flush(engine: Engine, seconds: float) -> None:
    answer = await call(engine, "/reset_prefix_cache", None, seconds)
    if answer.body and not decode_reply(answer.body, Json).get("success"):  # Older releases do not say.
        raise RouterError("the cache was not flushed, because requests are running")


async def _wake(engine: Engine, order: orders.Memory, seconds: float) -> None:
    tags = [("tags", tag) for tag in order.tags or () if tag != "cuda_graph"]  # It never releases those.
    if tags or not order.tags:
        await call(engine, f"/wake_up?{urlencode(tags)}", None, seconds)


@asynccontextmanager
async def loading_weights(engine: Engine, order: orders.FromDisk, seconds: float) -> AsyncIterator[None]:
    """The block runs once they are loaded, while it is still paused. vLLM would swap them under running requests."""
    was_paused = await is_paused(engine)
    if not was_paused:
        mode = "abort" if order.abort_all_requests else "wait"
        await call(engine, f"/pause?mode={mode}&clear_cache=false", None, seconds)
    try:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": order.model_path}}
        await call(engine, "/collective_rpc", reload, seconds)
        yield
        if order.flush_cache:
            await call(engine, "/reset_prefix_cache?reset_running_requests=true", None, seconds)
    finally:
        if not was_paused and not order.keep_pause:
            await call(engine, "/resume", None, seconds)
