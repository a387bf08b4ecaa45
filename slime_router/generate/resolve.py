"""What a session's settings make of a request."""

from dataclasses import replace

import msgspec
from msgspec import structs

from slime_router.generation import ONLY_RECORDED, ChatPrompt, GenerationRequest
from slime_router.rollouts.model import Setup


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
        sampling_mask=request.sampling_mask or setup.sampling_mask,
        top_logprobs=max(request.top_logprobs, setup.top_logprobs),
        max_length=setup.max_length,
    )
