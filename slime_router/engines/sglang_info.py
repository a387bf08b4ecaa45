"""What an SGLang server says of itself, and the launches that the router refuses."""

import logging

import msgspec

from slime_router.core.errors import Unfit
from slime_router.core.sampling import Json
from slime_router.engines.base import RuntimeConfig
from slime_router.web.json_body import decode_reply

logger = logging.getLogger(__name__)

EXTRAS = ("version", "tp_size", "pp_size", "ep_size", "page_size", "max_req_input_len", "max_queued_requests", "dtype",
          "enable_lora", "enable_return_routed_experts", "speculative_algorithm", "model_type",
          "enable_deterministic_inference", "disable_radix_cache")  # fmt: skip
THRESHOLDS = ("speculative_accept_threshold_single", "speculative_accept_threshold_acc")


def runtime_config(info: Json) -> RuntimeConfig:
    """`info` has the server's launch arguments. Raises `Unfit` if they would give wrong rows."""
    if isinstance(info.get("preferred_sampling_params"), str):  # Some releases give the flag's own text.
        info = info | {"preferred_sampling_params": decode_reply(info["preferred_sampling_params"].encode(), object)}
    config = RuntimeConfig(extras={key: info[key] for key in EXTRAS if key in info})
    config.returns_routed_experts = info.get("enable_return_routed_experts")
    for field in msgspec.structs.fields(config):
        if info.get(field.name) is None or field.name == "extras":
            continue
        try:
            setattr(config, field.name, msgspec.convert(info[field.name], field.type))
        except msgspec.ValidationError:
            logger.warning("ignoring a worker's %s of %r", field.name, info[field.name])
    config.logprobs_mode_is_assumed = bool(info.get("version"))  # Servers that only speak its protocol have none.
    config.max_running_requests = _running_limit(info) or config.max_running_requests
    if info.get("speculative_algorithm"):
        config.returns_sampling_mask = False
    if problem := _problem_with(info, config):
        raise Unfit(problem)
    return config


def _running_limit(info: Json) -> int:
    """Of all ranks together. The flag is unset by default, and may be meant for each rank."""
    ranks = info.get("internal_states") or ()
    return sum(rank.get("effective_max_running_requests_per_dp") or 0 for rank in ranks)


def _problem_with(info: Json, config: RuntimeConfig) -> str | None:
    if (info.get("tokenizer_worker_num") or 1) > 1:
        return "leave out --tokenizer-worker-num: each of those processes keeps a weight version of its own"
    if info.get("hicache_storage_backend") and config.is_older_than("0.5.23"):
        return (
            f"leave out --hicache-storage-backend, or use SGLang 0.5.23 or later: {info['version']} would read the KV "
            "of older weights from it"
        )
    if not info.get("speculative_algorithm"):
        return None
    is_rocm = info.get("attention_backend") == "aiter"
    if info.get("device") in ("cpu", "xpu") or (is_rocm and not info.get("speculative_use_rejection_sampling")):
        return (
            "leave out --speculative-algorithm: on this device SGLang then takes the likeliest token, and not a sample"
        )
    for name in THRESHOLDS:
        if info.get(name) not in (None, 1):
            return f"set --{name.replace('_', '-')} to 1: below that, speculation does not sample from the model"
    return None
