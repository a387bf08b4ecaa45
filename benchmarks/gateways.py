"""The Rust gateways that the router is compared with. They record nothing, and leave tokenizing to the worker."""

from collections.abc import Sequence

from slime_router import launch

COMMANDS = {
    "sglang-router": ("sglang_router.launch_router",),
    "smg": ("smg.cli", "launch", "--disable-tokenizer-autoload"),
}


def gateway(name: str, workers: Sequence[launch.Process]) -> launch.Process:
    flags = ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1", "--prometheus-port", str(launch.free_port())]
    flags += ["--policy", "cache_aware", "--log-level", "warn", "--worker-urls", *(one.wait().url for one in workers)]
    return launch.Process(launch.python(*COMMANDS[name], *flags), probe="/readiness")
