"""The promise, as a check: a token with mask 1 was sampled after exactly the tokens before it."""

from functools import reduce


def extend(context, token):
    return hash((context, token))


def digest(tokens):
    return reduce(extend, tokens, 0)


def check_row(row, was_sampled):
    """`was_sampled(digest of the token and its context, logprob, version)`. Returns the number of mask-1 tokens."""
    tokens, mask, logprobs = row["tokens"], row["loss_mask"], row["rollout_logp"]
    assert len(tokens) == len(mask) == len(logprobs)
    versions = {at: span["version"] for span in row["weight_versions"] for at in range(span["start"], span["end"])}
    context = 0
    for at, token in enumerate(tokens):
        context = extend(context, token)
        if mask[at]:
            assert was_sampled(context, logprobs[at], versions.get(at)), f"token {at} was never sampled like this"
        else:
            assert logprobs[at] == 0.0
    return sum(mask)


def trained(row):
    return [token for token, bit in zip(row["tokens"], row["loss_mask"], strict=True) if bit]
