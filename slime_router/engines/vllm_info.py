"""What a vLLM server says of itself, or shows when it is tried."""

import re

from msgspec import Struct, field

from slime_router.core.errors import Unfit, message_in
from slime_router.core.request import PROBE_PREFIX, new_rid
from slime_router.core.sampling import Json, LogprobsMode
from slime_router.engines.base import Engine, Load, RuntimeConfig
from slime_router.engines.openai_style import served_model
from slime_router.engines.vllm_control import NO_SUCH_ROUTE
from slime_router.web.json_body import decode_reply

ROUTE = "/inference/v1/generate"
SLOW_SECONDS = 120  # The first `/server_info` surveys the whole machine, and a test token may have to queue.
MODES: dict[str, LogprobsMode] = {"raw_logprobs": "raw", "processed_logprobs": "processed"}


class ModelSettings(Struct):
    logprobs_mode: str
    tokenizer: str | None = None
    return_sampling_mask: bool | None = None
    max_logprobs: int = -1  # For no limit.


class OutputSettings(Struct):
    enable_return_routed_experts: bool | None = None


class SchedulerSettings(Struct):
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None


class ParallelSettings(Struct):
    data_parallel_size: int = 1
    api_processes: int = field(default=1, name="_api_process_count")
    # With either, this server is the front of only some of the ranks.
    data_parallel_external_lb: bool = False
    data_parallel_hybrid_lb: bool = False


class VllmConfig(Struct):
    model_config: ModelSettings
    scheduler_config: SchedulerSettings
    parallel_config: ParallelSettings
    aux_output_config: OutputSettings = field(default_factory=OutputSettings)


class ServerInfo(Struct):
    vllm_config: VllmConfig


async def read_config(engine: Engine) -> RuntimeConfig:
    card = await served_model(engine, "vllm")
    config = RuntimeConfig(model_path=card.root, served_model_name=card.id, context_length=card.max_model_len)
    release = await engine.get("/version")
    if release.status == 200:
        config.extras["version"] = decode_reply(release.body, Json).get("version")
    _add_cache(config, (await engine.metrics()).body.decode(errors="replace"))
    info = await engine.get("/server_info?config_format=json", SLOW_SECONDS)
    if info.status == 200:
        _add_settings(config, decode_reply(info.body, ServerInfo).vllm_config)
    else:
        config.logprobs_mode = await _observe_mode(engine)
    return config


def _add_cache(config: RuntimeConfig, metrics: str) -> None:
    """The metrics have a line of labels for each rank's cache. Before 0.24, its size is only in blocks."""
    for line in re.findall(r"(?m)^vllm:cache_config_info\{.*", metrics):
        sizes = {name: int(value) for name, value in re.findall(r'(\w+)="(\d+)"', line)}
        page = config.extras["page_size"] = sizes.get("block_size", 1)
        tokens = sizes.get("kv_cache_size_tokens") or page * sizes.get("num_gpu_blocks", 0)
        config.max_total_num_tokens = (config.max_total_num_tokens or 0) + tokens or None
        config.extras["disable_radix_cache"] = 'enable_prefix_caching="False"' in line


def _add_settings(config: RuntimeConfig, settings: VllmConfig) -> None:
    model, scheduler = settings.model_config, settings.scheduler_config
    if model.logprobs_mode not in MODES:
        raise Unfit(f"with --logprobs-mode {model.logprobs_mode} it gives no logprobs: use {' or '.join(MODES)}")
    config.logprobs_mode = MODES[model.logprobs_mode]
    config.extras["max_logprobs"] = model.max_logprobs
    config.tokenizer_path = model.tokenizer
    config.returns_sampling_mask = model.return_sampling_mask
    config.returns_routed_experts = settings.aux_output_config.enable_return_routed_experts
    config.max_prefill_tokens = scheduler.max_num_batched_tokens
    parallel = settings.parallel_config
    config.extras["has_one_front"] = parallel.data_parallel_size == parallel.api_processes == 1
    if not (parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb):
        config.dp_size = parallel.data_parallel_size
    if scheduler.max_num_seqs:
        config.max_running_requests = scheduler.max_num_seqs * parallel.data_parallel_size


async def _observe_mode(engine: Engine) -> LogprobsMode:
    """When top-k leaves one token, its processed logprob is 0, and its raw one is below that."""
    body = {"token_ids": [0], "sampling_params": {"max_tokens": 1, "top_k": 1, "temperature": 1, "logprobs": 0}}
    answer = await engine.post(ROUTE, body | {"request_id": new_rid(PROBE_PREFIX)}, SLOW_SECONDS)
    match decode_reply(answer.body, object):
        case {"choices": [{"logprobs": {"content": [{"logprob": 0}]}}]}:
            return "processed"
        case {"choices": [{"logprobs": {"content": [{"logprob": float(value)}]}}]} if value < 0:
            return "raw"
    raise Unfit(f"it gave no logprob for a test token: check --logprobs-mode ({answer.body[:200]!r})")


async def finds_stops(engine: Engine) -> bool:
    """vLLM must refuse this request. A `--tokens-only` server does so for the stop string, and any other for the id."""
    body = {
        "token_ids": [2**31 - 1],
        "sampling_params": {"stop": ["x"], "top_k": 1},
        "request_id": new_rid(PROBE_PREFIX),
    }
    answer = await engine.post(ROUTE, body, engine.network.check_seconds)
    if answer.status in NO_SUCH_ROUTE:
        raise Unfit(f"{ROUTE} answered {answer.status}: start vLLM with --enable-scale-out")
    return "stop strings" not in message_in(answer.body)


async def load(engine: Engine) -> Load | None:
    page = (await engine.metrics()).body
    running = _gauge(page, b"num_requests_running")
    if not running:
        return None
    waiting = _gauge(page, b"num_requests_waiting")
    return Load(int(sum(running)), int(sum(waiting)), max(_gauge(page, b"kv_cache_usage_perc"), default=None))


def _gauge(page: bytes, name: bytes) -> list[float]:
    """A value for each data-parallel rank. Parsing the whole page would hold up the event loop."""
    return [float(value) for value in re.findall(rb"(?m)^vllm:%b\{.*\} (\d[\d.e+-]*)" % name, page)]
