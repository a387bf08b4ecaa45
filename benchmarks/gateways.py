"""The Rust gateways that the router is compared with. They record nothing, and leave tokenizing to the worker."""

import json
import math
from collections.abc import Sequence

from slime_router.cli import launch
from slime_router.core.children import python_command

from .gpu import Costs

GATEWAYS = ("sglang-router", "smg")  # Those that speak SGLang's dialect.
COMMANDS = {
    "sglang-router": ("sglang_router.launch_router",),
    "smg": ("smg.cli", "launch", "--disable-tokenizer-autoload"),
    "vllm-router": ("vllm_router.launch_router",),
}


def gateway(name: str, workers: Sequence[launch.Process], *more: str) -> launch.Process:
    flags = ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1", "--prometheus-port", str(launch.free_port())]
    flags += ["--policy", "cache_aware", "--log-level", "error", "--worker-urls", *(one.wait().url for one in workers)]
    return launch.Process(python_command(*COMMANDS[name], *flags, *more), probe="/readiness")


def vllm_router(
    workers: Sequence[launch.Process],
    kv_tokens: int,
    rollouts: int,
    token_scale: float,
    time_scale: float,
    cap: int | None = None,
) -> launch.Process:
    """Admitting by program, and calibrated by its manual and its tuning guide, with the simulator's true costs.

    Its other settings that are in tokens or seconds are its defaults, scaled as the workload is.
    With a `cap` on each worker's programs, its bounds on waiting are not scaled, or they would undo the cap.
    """
    speed_up = time_scale / token_scale
    config = {
        "program_scheduling_enable_key": "auto",
        "global_queue": True,
        "token_capacity_per_dp_rank": round(0.95 * kv_tokens / token_scale),
        "max_active_programs_per_target": cap or math.ceil(1.2 * rollouts / len(workers)),
        "prefill_cost_model": {
            "intercept_seconds": 0,
            "linear_seconds_per_1k_tokens": 1000 * Costs().prefill_a_token / speed_up,
            "quadratic_seconds_per_1k_tokens_squared": 0,
            "decode_throughput_alpha": 0.15,
        },
        "decode_throughput_model": {
            "fixed_step_seconds": Costs().step / speed_up,
            "batch_step_seconds_per_request": 0,
            "context_step_seconds_per_token": Costs().step_a_token * token_scale / speed_up,
        },
        "decode_buffer_tokens": math.ceil(100 / token_scale),
        "metrics_interval_seconds": 1 / time_scale,
    }
    if cap is None:
        config["max_acting_ttl_seconds"] = 10 / time_scale
        config["force_resume_timeout_seconds"] = 300 / time_scale
        config["shared_prefix_freshness_warmup_seconds"] = 100 / time_scale
    flags = ("--enable-program-scheduling", "--program-scheduling-config-json", json.dumps(config))
    return gateway("vllm-router", workers, *flags)
