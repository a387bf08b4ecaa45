"""`bench`."""

from pathlib import Path
from typing import Literal, get_args

from slime_router.core.config import SMALL_MODEL
from slime_router.core.errors import RouterError
from slime_router.core.extras import require
from slime_router.core.urls import base_url

Suite = Literal[
    "hit-rate",
    "routing",
    "overhead",
    "shards",
    "engines",
    "lookup",
    "in-flight",
    "overload",
    "memory",
    "long-context",
    "experts",
    "stalls",
    "runner",
    "sessions",
    "step",
    "capacity",
    "streams",
    "storage",
    "trees",
    "reading",
    "viewer",
    "lone-turn",
    "path",
    "with-sglang",
    "real-step",
]


def bench(
    *suites: Suite,
    model: str = SMALL_MODEL,
    out: Path = Path("bench-results"),
    replay: Path | None = None,
    mocker: tuple[str, ...] = (),
    sglang: str = "",
    workers: tuple[str, ...] = (),
    quick: bool = False,
) -> None:
    """Measure hit rates, overhead and scaling on this machine.

    Args:
        suites: Which to run. Default: all, which takes about an hour and a half on two cores.
        model: Model name or folder. Only its tokenizer and chat template are read.
        out: Folder for the tables, JSON and plots.
        replay: An export to play in `hit-rate` and `routing`, instead of their own workloads.
        mocker: The URL of a Dynamo mocker, on which `step` then runs. Give it once for each worker.
        sglang: A command that starts SGLang, on which `with-sglang` then runs. The model's flags are added to it.
        workers: The URL of an SGLang worker with --model's vocabulary, on which `real-step` then runs. Give it once for
            each worker. Their caches are flushed.
        quick: Tiny workloads, which show that everything runs and measure nothing.
    """
    for module in ("matplotlib", "pygtrie", "sglang_router", "smg", "vllm_router"):
        require(module, "bench", "the benchmark")
    from slime_router.benchmarks.run import run

    out, replay = out.expanduser(), replay and replay.expanduser()
    if replay and not replay.is_file():
        raise RouterError(f"there is no file {replay}")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RouterError(f"cannot write to {out}: {error.strerror}") from None
    default = tuple(suite for suite in get_args(Suite) if suite not in ("with-sglang", "real-step"))
    if workers:
        default = ("real-step",)
    elif sglang:
        default = ("with-sglang",)
    elif mocker:
        default = ("step",)
    elif replay:
        default = ("hit-rate", "routing")
    addresses = {"mockers": list(map(base_url, mocker)), "workers": list(map(base_url, workers))}
    run(suites or default, model, out, quick=quick, replay=replay, sglang=sglang, **addresses)
