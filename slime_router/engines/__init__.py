"""What workers speak. Each engine is one module, with a subclass of `Engine` that is listed here."""

from slime_router.engines.base import Engine, Network
from slime_router.engines.sglang import SGLang
from slime_router.errors import NotAWorker

ENGINES: tuple[type[Engine], ...] = (SGLang,)


async def detect(address: str, network: Network) -> Engine:
    """The first engine that recognises the server at an address. Raises `Unreachable` if none does."""
    problems = []
    for kind in ENGINES:
        engine = kind(address, network)
        try:
            await engine.status()
            return engine
        except NotAWorker as error:
            problems.append(str(error))
    raise NotAWorker("; ".join(problems))
