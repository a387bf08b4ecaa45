"""Finding out whether an SGLang worker was started with `SGLANG_RETURN_ORIGINAL_LOGPROB`, which makes logprobs raw.

Only a sampled token shows it. That is not asked for when the worker joins, since its memory may be released then.
"""

from contextlib import aclosing

from msgspec.structs import replace

from slime_router.core.errors import Unreachable
from slime_router.core.reply import TOP_LOGPROBS
from slime_router.core.request import PROBE_PREFIX, GenerationRequest, IdsPrompt, WorkerRequest, new_rid
from slime_router.core.sampling import Sampling
from slime_router.fleet.routes import Route

# At this temperature all tokens are equally likely, so the likeliest few differ only in logprobs that leave it out.
FLAT = Sampling({"temperature": 1e6, "max_new_tokens": 1, "top_k": -1, "top_p": 1.0})
COMPARED_TOKENS = 20
RAW_ABOVE = 1e-3


async def confirm_tempered(route: Route, request: WorkerRequest) -> bool:
    """False if the test token was aborted. Raises `Unreachable` for raw logprobs, so that `request` is routed again."""
    rid, config = new_rid(PROBE_PREFIX), route.worker.config
    generation = GenerationRequest(IdsPrompt(b"0,"), FLAT, rid, top_logprobs=COMPARED_TOKENS)
    probe = replace(request, generation=generation, rid=rid, ids=[b"0,"], length=1, sampling=FLAT, text=None)
    probe = replace(probe, stream=False, resumed=False, experts_start=None, relay=None)
    async with aclosing(route.worker.engine.generate(probe, route.prefill.engine if route.prefill else None)) as chunks:
        found = [chunk.columns[TOP_LOGPROBS].values[0] async for chunk in chunks if TOP_LOGPROBS in chunk.columns]
    if not found:
        return False
    logprobs = [logprob for logprob, _ in found[0] if logprob is not None]
    config.logprobs_mode_is_assumed = False
    if logprobs and max(logprobs) - min(logprobs) > RAW_ABOVE:
        config.logprobs_mode = "raw"
        raise Unreachable("its logprobs are raw, as with SGLANG_RETURN_ORIGINAL_LOGPROB=1")
    return True
