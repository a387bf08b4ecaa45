"""What clients speak. Each protocol is one module, with a subclass of `Protocol` that is listed here."""

from slime_router.core.errors import RouterError
from slime_router.protocols.anthropic.messages import CountTokens, Messages
from slime_router.protocols.base import Protocol
from slime_router.protocols.openai.base import OpenAIProtocol
from slime_router.protocols.openai.chat import ChatCompletions
from slime_router.protocols.openai.completions import Completions
from slime_router.protocols.openai.responses import Responses
from slime_router.protocols.openai.vllm_tokens import VllmGenerate
from slime_router.protocols.sglang.generate import Generate

PROTOCOLS: tuple[type[Protocol], ...] = (
    Generate,
    ChatCompletions,
    Completions,
    Responses,
    Messages,
    CountTokens,
    VllmGenerate,
)


def error_body(path: str, error: RouterError) -> bytes:
    """An error in the shape of the API that a path belongs to."""
    for protocol in PROTOCOLS:
        if path.startswith(protocol.path):
            return protocol.error_body(error)
    if path.startswith("/v1/"):
        return OpenAIProtocol.error_body(error)
    return Protocol.error_body(error)
