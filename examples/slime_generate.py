"""A multi-turn rollout for slime: `--custom-generate-function-path examples.slime_generate.generate`.

The loop works on text. The tokens, mask and logprobs come from the router at the end.
"""

import functools

from slime_router import AsyncClient

MAX_TURNS = 3
client_for = functools.cache(AsyncClient)


def observe(reply):
    """Your environment: the text that follows a reply, or None when the episode is over."""
    if "ANSWER" in reply:
        return None
    return "<|im_end|>\n<|im_start|>user\nGo on, and end with ANSWER.<|im_end|>\n<|im_start|>assistant\n"


async def generate(args, sample, sampling_params):
    client = client_for(f"{args.sglang_router_ip}:{args.sglang_router_port}")
    async with client.session(delete=True) as session:
        text, metas = sample.prompt, []
        while True:
            reply = await session.generate(text, sampling_params=sampling_params)
            text += reply["text"]
            metas.append(reply["meta_info"])
            finish = metas[-1]["finish_reason"]["type"]
            if finish != "stop" or len(metas) == MAX_TURNS or (observation := observe(reply["text"])) is None:
                break
            # slime samples with no_stop_trim, so the reply may already end in the end token.
            text = text.removesuffix("<|im_end|>") + observation
        found = await session.retrieve(text)

    first = found["weight_versions"][0]["start"] if found["weight_versions"] else len(found["tokens"])
    sample.tokens, sample.response = found["tokens"], text[len(sample.prompt) :]
    sample.response_length = len(found["tokens"]) - first
    sample.loss_mask, sample.rollout_log_probs = found["loss_mask"][first:], found["rollout_logp"][first:]
    sample.weight_versions = [span["version"] for span in found["weight_versions"]]
    sample.status = type(sample.status)({"stop": "completed", "length": "truncated", "abort": "aborted"}[finish])
    return sample
