"""What workers speak. Each engine is one module, with a subclass of `Engine` that is listed here."""

from urllib.parse import urlsplit

from slime_router.core.errors import NotAWorker, RouterError
from slime_router.core.extras import require
from slime_router.engines.base import Engine, Network
from slime_router.engines.dynamo import Dynamo
from slime_router.engines.sglang import SGLang
from slime_router.engines.sglang_grpc import SGLangGrpc
from slime_router.engines.trtllm import TensorRTLLM
from slime_router.engines.vllm import VLLM

ENGINES: tuple[type[Engine], ...] = (SGLang, VLLM, TensorRTLLM, Dynamo, SGLangGrpc)


def candidates(address: str, name: str | None = None) -> list[type[Engine]]:
    """The engines that a worker may be running, going by its address and by the name that it was registered with."""
    named = [kind for kind in ENGINES if name in (None, kind.name)]
    if not named:
        raise RouterError(f"engine must be one of {', '.join(kind.name for kind in ENGINES)}, not {name!r:.100}")
    kinds = [kind for kind in named if urlsplit(address).scheme in kind.schemes]
    if not kinds:
        raise RouterError(f"the URL of a {name} worker begins with {named[0].schemes[0]}://, unlike {address}")
    for kind in kinds:
        if kind.needs:
            require(kind.needs.module, kind.needs.extra, f"the worker {address}")
    return kinds


async def detect(address: str, network: Network, name: str | None = None) -> Engine:
    """The first engine that recognises the server at an address. Raises `Unreachable` if none does."""
    problems = []
    for kind in candidates(address, name):
        engine = kind(address, network)
        try:
            await engine.status()
            return engine
        except NotAWorker as error:
            problems.append(str(error))
            await engine.close()
        except BaseException:
            await engine.close()
            raise
    raise NotAWorker("; ".join(dict.fromkeys(problems)))
