"""The promise, under interleaved rollouts whose clients trim, edit and resend, with aborts, updates and eviction."""

import asyncio
import os
import random
import tempfile
from collections import Counter
from unittest import mock

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.harness import models, oracle
from tests.harness.rig import Rig
from tests.harness.worker import ABORT

pytestmark = pytest.mark.slow

# Few pieces, with several spellings of the same text, so that rollouts collide.
PIECES = [" di", "agrams", " diagrams", " cat", "egory", " category", "1", "10", "\n", "🦩", "</", "s>", " a"]
turns = st.fixed_dictionaries(
    {
        "echo": st.sampled_from(["whole"] * 4 + ["cut", "edit", "resend", "strip"]),
        "follow": st.sampled_from(["", "<|im_end|>\nQ:", "\nQ:", "s", "0", "</s>"]),
        "budget": st.sampled_from([2, 9, 64]),
        "stop": st.sampled_from([[], ["</s>"], ["gor"]]),
        "stream": st.booleans(),
        "mode": st.sampled_from(["auto", "resume", "restart", "return", "update"]),
        "n": st.sampled_from([1, 1, 1, 2]),
    }
)
rollouts = st.lists(
    st.tuples(st.sampled_from(["Q:", "Q: di", "1+1"]), st.booleans(), st.lists(turns, min_size=1, max_size=5)),
    min_size=1,
    max_size=6,
)
# The interleaving differs from run to run, so shrinking a failure would mostly lose it.
examples = settings(
    max_examples=int(os.environ.get("ORACLE_EXAMPLES", 60)),
    deadline=None,
    phases=[Phase.reuse, Phase.generate],
    suppress_health_check=[HealthCheck.too_slow],
)


def improviser(worker, chance):
    def update():
        version = worker.scheduler.version
        worker.set_version("1" if version == "default" else str(int(version) + 1))

    def improvise(generation):
        steps = [update if chance.random() < 0.03 else chance.choice(PIECES) for _ in range(chance.randrange(14))]
        script = worker.script(*steps)
        return [script[: chance.randint(0, len(script))], ABORT] if chance.random() < 0.3 else [script]

    return improvise


def echoed(reply, how):
    return {"whole": reply, "cut": reply[: len(reply) * 3 // 4], "edit": reply[:-3] + reply[-3:].upper()}.get(
        how, reply[:0] if how == "resend" else reply.strip()
    )


async def play(router, worker, name, session, kept_whole, opening, as_ids, plan):
    """Returns each turn's prompt, as the worker first got it, and its sampled ids."""
    prompt, played = worker.ids(opening) if as_ids else opening, []
    for number, turn in enumerate(plan):
        rid, params = f"{name}.{number}.", {"max_new_tokens": turn["budget"], "stop": turn["stop"], "n": turn["n"]}
        answer = await router.send(
            prompt, session, {"X-On-Abort": turn["mode"]}, params, stream=turn["stream"], rid=rid
        )
        reply = answer.events[-1] if turn["stream"] else answer.ok if turn["n"] == 1 else answer.ok[0]
        sent = next(body for body in worker.received() if body["rid"].startswith(rid))["input_ids"]
        assert (sent if as_ids else worker.text(sent)) == prompt, "the worker must see what the client wrote"
        played.append((sent, reply["output_ids"]))
        if as_ids:
            kept = {"cut": -2, "resend": 0}.get(turn["echo"])
            prompt = prompt + reply["output_ids"][:kept] + (worker.ids(turn["follow"]) if kept != 0 else [])
        else:
            found = await router.retrieve(prompt + reply["text"], session)
            shows_a_token = reply["text"].strip("\ufffd") and reply["text"].startswith(
                worker.text(reply["output_ids"][:1])
            )
            assert oracle.trained(found) or not (kept_whole and shows_a_token), "the reply must train"
            prompt += echoed(reply["text"], turn["echo"]) + (turn["follow"] if turn["echo"] != "resend" else "")
    return played


async def run(model, plans, seed, sessions, evicting, **settings):
    kept_whole = not evicting or (sessions and "data_dir" in settings)
    async with Rig() as rig:
        worker = await rig.worker(model, old=seed % 3 == 0)
        worker.improvise = improviser(worker, random.Random(seed))
        router = await rig.router(worker, max_cache_mb=0.012 if evicting else 64, **settings)
        played = await asyncio.gather(
            *(
                play(router, worker, name, f"s{name}" if sessions else None, kept_whole, *plan)
                for name, plan in enumerate(plans)
            )
        )
        rows = await router.rows(limit=3)  # Which checks each against the worker's notes.
        samples = Counter(
            (oracle.digest(row["tokens"][: at + 1]), row["rollout_logp"][at])
            for row in rows
            for at, bit in enumerate(row["loss_mask"])
            if bit
        )
        assert set(samples.values()) <= {1}, "a sampled token trains once"
        if not evicting or settings:
            contexts = {context for context, _ in samples}
            for sent, sampled in (turn for turns in played for turn in turns):
                assert not sampled or oracle.digest(sent + sampled[:1]) in contexts
            stats = await router.stats()
            assert len(samples) <= stats["sampled_tokens"] <= len(samples) + stats["tokens_left_out"]["hidden_tail"]


@pytest.mark.parametrize("sessions", [False, True])
@pytest.mark.parametrize("evicting", [False, True])
@examples
@given(plans=rollouts, seed=st.integers(0, 2**32))
def test_every_trainable_token_was_sampled_in_its_context(plans, seed, sessions, evicting):
    # An example whose worker gets an earlier one's port would otherwise go on with that one's default store.
    with tempfile.TemporaryDirectory() as state, mock.patch.dict(os.environ, XDG_STATE_HOME=state):
        asyncio.run(run(models.smol(), plans, seed, sessions, evicting))


@examples
@given(plans=rollouts, seed=st.integers(0, 2**32), sessions=st.booleans())
def test_a_store_keeps_all_that_is_evicted(plans, seed, sessions):
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(models.smol(), plans, seed, sessions, True, data_dir=folder))


@pytest.mark.parametrize("field", ["tokens", "rollout_logp", "loss_mask", "weight_versions"])
async def test_the_oracle_notices_a_changed_row(rig, router, field):
    await router.generate("Q:")
    [row] = await router.rows()
    if field == "weight_versions":
        row[field][0]["version"] = "1"
    else:
        row[field][-1 if field == "rollout_logp" else 0] += 1
    with pytest.raises(AssertionError):
        rig.check(row)


async def test_the_oracle_notices_a_mask_of_zeros(router):
    await router.generate("Q:")
    [row] = await router.rows()
    assert oracle.untrained([row]) == 0
    assert oracle.untrained([row | {"loss_mask": [0] * len(row["tokens"])}]) == 2
