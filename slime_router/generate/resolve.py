"""What a session's settings make of a request."""

from dataclasses import replace

import msgspec
from msgspec import structs

from slime_router.generation import ChatPrompt, GenerationRequest
from slime_router.rollouts.model import Setup

# As the first row of routed experts that the client wants: past any prompt, so it is sent none.
ONLY_RECORDED = 2**31


def resolve(request: GenerationRequest, setup: Setup) -> GenerationRequest:
    prompt, experts_start = request.prompt, request.experts_start
    if isinstance(prompt, ChatPrompt):
        prompt = replace(
            prompt, template_arguments=prompt.template_arguments | msgspec.json.decode(setup.template_arguments)
        )
    if setup.routed_experts and experts_start is None:
        experts_start = ONLY_RECORDED
    return structs.replace(
        request,
        prompt=prompt,
        sampling=request.sampling.forced(msgspec.json.decode(setup.sampling)),
        adapter=request.adapter if setup.adapter is None else setup.adapter,
        experts_start=experts_start,
        max_length=setup.max_length,
    )
