"""One control request, sent to many workers."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from slime_router.errors import RouterError
from slime_router.fleet.upstream import Unreachable, Upstream
from slime_router.fleet.worker import Worker

MAX_NAMED = 32
MAX_QUOTED = 200

# Routes that change a worker and mean the same on each, with the seconds that each may take.
FOR_ALL = {
    "/pause_generation": 600,
    "/continue_generation": 60,
    "/flush_cache": 600,
    "/update_weight_version": 60,
    "/update_weights_from_disk": 3600,
    "/update_weights_from_distributed": 3600,
    "/begin_weight_update": 3600,
    "/end_weight_update": 3600,
    "/post_process_weights": 3600,
    "/destroy_weights_update_group": 600,
    "/load_lora_adapter": 3600,
    "/unload_lora_adapter": 3600,
    "/release_memory_occupation": 3600,
    "/resume_memory_occupation": 3600,
    "/set_internal_state": 60,
    "/slow_down": 60,
    "/configure_logging": 60,
    "/set_trace_level": 60,
    "/freeze_gc": 60,
    "/start_profile": 600,
    "/stop_profile": 3600,
    "/start_expert_distribution_record": 600,
    "/stop_expert_distribution_record": 600,
    "/dump_expert_distribution_record": 600,
    "/add_external_corpus": 3600,
    "/remove_external_corpus": 600,
    "/clear_hicache_storage_backend": 600,
    "/hicache/storage-backend/clear": 600,
}
# Routes that only read, although they are posted to.
READ_ONLY = ("/v1/", "/generate", "/tokenize", "/detokenize", "/encode", "/classify", "/parse_function_call",
             "/separate_reasoning", "/get_weights_by_name", "/invocations")  # fmt: skip
# Any other route with one of these in its name is about one worker's own GPUs, ranks or role. So it is with
# `/update_weights_from_tensor`, `_from_ipc` and `/init_weights_update_group`, whose bodies differ for each worker.
ONE_WORKERS_STATE = ("weight", "lora", "memory", "cache", "pd_role")


def may_change_a_worker(method: str, path: str) -> bool:
    return method not in ("GET", "HEAD", "OPTIONS") and not path.startswith(READ_ONLY)


def is_about_one_worker(path: str) -> bool:
    return any(word in path for word in ONE_WORKERS_STATE)


class Answer(NamedTuple):
    worker: Worker
    status: int  # 0 if there was none.
    body: bytes


async def fan_out(
    upstream: Upstream, workers: Sequence[Worker], method: str, path: str, body: bytes | None, timeout: float
) -> list[Answer]:
    async def ask(worker: Worker) -> Answer:
        try:
            return Answer(
                worker, *await upstream.call(method, worker.base + path, body, timeout, upstream.admin_headers)
            )
        except Unreachable as error:
            return Answer(worker, 0, str(error).encode())

    return await asyncio.gather(*map(ask, workers))


def require_all(path: str, answers: Sequence[Answer]) -> None:
    """Raise an error that names the workers which failed. A 4xx from all of them keeps its status."""
    failed = [answer for answer in answers if not 200 <= answer.status < 300]
    if not failed:
        return
    named = "; ".join(
        f"{worker.url}: {status or 'unreachable'} {body[:MAX_QUOTED].decode(errors='replace').strip()}"
        for worker, status, body in failed[:MAX_NAMED]
    )
    more = f"; and {len(failed) - MAX_NAMED} more" if len(failed) > MAX_NAMED else ""
    refused = len(failed) == len(answers) and all(400 <= answer.status < 500 for answer in failed)
    message = f"{path} failed on {len(failed)} of {len(answers)} workers: {named}{more}"
    raise RouterError(message, failed[0].status if refused else 502)
