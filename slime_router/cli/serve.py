"""`serve` and `worker`."""

import signal
from typing import Annotated, Literal

from cyclopts import Parameter

from slime_router import process, server
from slime_router.app import run_router
from slime_router.config import Config
from slime_router.embedded.echo import EchoEngine
from slime_router.embedded.scheduler import Sampler, Scheduler
from slime_router.embedded.server import WorkerServer
from slime_router.errors import RouterError
from slime_router.extras import require
from slime_router.text.model import load_model

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_BATCH_SIZES = {"transformers": 64, "echo": 4096}


def serve(*, config: Annotated[Config, Parameter(name="*")] = Config()) -> None:  # noqa: B008
    """Run the router."""
    if config.shards == 1:
        run_router(config)
        return
    from slime_router.cluster import start_shards

    process.set_up_logging()
    with start_shards(config):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            while True:
                signal.pause()
        except KeyboardInterrupt:
            pass


def worker(
    *,
    engine: Literal["transformers", "echo"] = "transformers",
    model: Annotated[str, Parameter(alias=("--hf-checkpoint", "--model-path"))] = SMALL_MODEL,
    host: str = "127.0.0.1",
    port: int = 31000,
    delay: float = 0.0,
    device: str | None = None,
    weight_version: str = "default",
    context_length: int = 32_768,
    max_running_requests: int | None = None,
    incremental_streaming_output: bool = False,
    trust_remote_code: bool = False,
) -> None:
    """Run a small worker that speaks SGLang's protocol.

    Parameters
    ----------
    engine: `transformers` samples the model. `echo` repeats the prompt's tokens, and needs only its tokenizer.
    model: Model name or folder.
    delay: Seconds that `echo` takes for each token.
    device: Torch device. Default: a GPU if there is one.
    max_running_requests: Batch size. Default: 64, or 4096 for `echo`.
    """
    process.set_up_logging()
    if not 0 <= port < 65536 or delay < 0 or context_length < 2 or (max_running_requests or 1) < 1:
        raise RouterError("--port, --delay, --context-length or --max-running-requests is out of range")
    with server.bind(host, port) as socket:
        loaded = load_model(model, trust_remote_code)
        chosen: Sampler = EchoEngine(delay)
        if engine == "transformers":
            require("torch", "torch", "--engine transformers")
            from slime_router.embedded.transformers import TransformersEngine

            chosen = TransformersEngine(model, device, trust_remote_code)
        batch_size = max_running_requests or DEFAULT_BATCH_SIZES[engine]
        scheduler = Scheduler(chosen, batch_size, version=weight_version)
        app = WorkerServer(loaded, scheduler, context_length, incremental_streaming_output).app
        server.Server(app, 0, scheduler.abort, tune_process=True).run([socket])
