"""The promise, as a check: a token with mask 1 was sampled after exactly the tokens before it.

And the other way round: a sampled token has mask 1, unless the router has counted it as masked.
"""

from functools import reduce
from itertools import accumulate


def extend(context, token):
    return hash((context, token))


def digest(tokens):
    return reduce(extend, tokens, 0)


def possible_versions(span):
    if "through" not in span:
        return [span["version"]]
    first = 0 if span["version"] == "default" else int(span["version"])
    return [span["version"], *map(str, range(first, int(span["through"]) + 1))]


def untrained(rows):
    """How many of the sampled tokens in these rows train in none of them."""
    sampled, trains = set(), set()
    for row in rows:
        contexts = list(accumulate(row["tokens"], extend, initial=0))[1:]
        for span in row["weight_versions"]:
            for at in range(span["start"], span["end"]):
                sampled.add(token := (row.get("rollout_id"), contexts[at]))
                if row["loss_mask"][at]:
                    trains.add(token)
    return len(sampled - trains)


def shows_why_it_is_masked(rows):
    """Whether one session's rows have a grammar, greedy sampling, calls to several models, or a teacher."""
    turns = [turn for row in rows for turn in row["turns"]]
    is_constrained = any({"grammar", "greedy"} & set(turn["flags"]) for turn in turns)
    return is_constrained or len({turn["model"] for turn in turns}) > 1 or any("teacher_logp" in row for row in rows)


def check_row(row, was_sampled):
    """`was_sampled(digest of the token and its context, logprob, version)`. Returns the number of mask-1 tokens."""
    tokens, mask, logprobs = row["tokens"], row["loss_mask"], row["rollout_logp"]
    assert len(tokens) == len(mask) == len(logprobs)
    versions = {
        at: possible_versions(span) for span in row["weight_versions"] for at in range(span["start"], span["end"])
    }
    context = 0
    for at, token in enumerate(tokens):
        context = extend(context, token)
        if mask[at]:
            found = (was_sampled(context, logprobs[at], version) for version in versions.get(at, ()))
            assert any(found), f"token {at} was never sampled like this"
        else:
            assert logprobs[at] == 0.0
    return sum(mask)


def trained(row):
    return [token for token, bit in zip(row["tokens"], row["loss_mask"], strict=True) if bit]
