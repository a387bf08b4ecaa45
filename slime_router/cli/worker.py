"""`worker`."""

from typing import Annotated, Literal

from cyclopts import Parameter

from slime_router.core.config import SMALL_MODEL
from slime_router.core.errors import RouterError
from slime_router.core.extras import require
from slime_router.embedded.echo import EchoEngine
from slime_router.embedded.scheduler import Batcher, Sampler
from slime_router.embedded.server import WorkerServer
from slime_router.models.model import load_model
from slime_router.server import process, serving

DEFAULT_BATCH_SIZES = {"transformers": 64, "echo": 4096}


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

    Args:
        engine: `transformers` samples the model. `echo` repeats the prompt's tokens, and needs only its tokenizer.
        model: Model name or folder.
        delay: Seconds that `echo` takes for each token.
        device: Torch device. Default: a GPU if there is one.
        max_running_requests: Batch size. Default: 64, or 4096 for `echo`.
        host: Address to listen on.
        port: Port to listen on.
        weight_version: The name of the weights that it starts with.
        context_length: Most tokens in a prompt and its reply together.
        incremental_streaming_output: Send only the new tokens in each streamed event.
        trust_remote_code: Let the model run its own code.
    """
    process.set_up_logging()
    if not 0 <= port < 65536 or delay < 0 or context_length < 2 or (max_running_requests or 1) < 1:
        raise RouterError("--port, --delay, --context-length or --max-running-requests is out of range")
    with serving.bind(host, port) as socket:
        loaded = load_model(model, trust_remote_code)
        chosen: Sampler = EchoEngine(delay)
        if engine == "transformers":
            require("torch", "torch", "--engine transformers")
            from slime_router.embedded.transformers import TransformersEngine

            chosen = TransformersEngine(model, device, trust_remote_code)
        batch_size = max_running_requests or DEFAULT_BATCH_SIZES[engine]
        scheduler = Batcher(chosen, batch_size, version=weight_version)
        app = WorkerServer(loaded, scheduler, context_length, incremental_streaming_output).app
        serving.Server(app, 0, scheduler.abort, tune_process=True).run([socket])
