"""The matching rules, through /generate and /retrieve_from_text."""

import asyncio
import json

import pytest

from tests.harness import DATA
from tests.harness.oracle import trained
from tests.harness.rig import pairs
from tests.harness.worker import HOLD

LONG = " one two three four five six seven eight nine ten eleven twelve"
sessions = pytest.mark.parametrize("session", [None, "s"])


@sessions
async def test_two_sampled_tokens_are_not_merged_into_one(router, worker, session):
    sampled = worker.say(" di", "agrams")
    assert len(sampled) > len(worker.ids(" diagrams"))
    reply = await router.generate("Draw some", session)
    await router.generate("Draw some" + reply["text"] + " now", session)
    assert worker.last["input_ids"] == worker.ids("Draw some") + sampled + worker.ids(" now")
    assert "text" not in worker.last


async def test_equal_texts_keep_their_own_ids_logprobs_and_versions(router, worker):
    first = worker.say(" di", "agrams")
    await router.generate("Draw some", "a")
    worker.set_version("1")
    second = worker.say(" diagrams")
    await router.generate("Draw some", "b")
    for session, sampled, version in (("a", first, "default"), ("b", second, "1")):
        found = await router.retrieve("Draw some diagrams", session)
        assert (trained(found), found["weight_versions"][0]["version"]) == ([*sampled, worker.eos], version)
        assert not found["ambiguous"]
    found = await router.retrieve("Draw some diagrams")
    assert (trained(found), found["ambiguous"]) == ([*second, worker.eos], True)


async def test_one_reply_does_not_lend_its_ids_to_a_longer_one(router, worker):
    cat, category = worker.say(" The", " cat"), worker.say(" The", " category", " is")
    await router.generate("Q:")
    await router.generate("Q:")
    for text, sampled in ((" The category is", category), (" The cat", cat)):
        await router.generate(f"Q:{text}\nQ:")
        assert worker.last["input_ids"] == worker.ids("Q:") + sampled + worker.ids("\nQ:")


@pytest.mark.parametrize(("budget", "mask"), [(10, 1), (1, 0)])
async def test_the_end_token_appears_once_and_trains_only_if_sampled(router, worker, budget, mask):
    worker.say("ok")
    await router.generate("Q:", params={"max_new_tokens": budget})
    await router.generate("Q:ok<|im_end|>\nQ:")
    assert worker.last["input_ids"].count(worker.eos) == 1
    [row] = await router.rows()
    assert row["loss_mask"][row["tokens"].index(worker.eos)] == mask


async def test_an_end_token_that_the_prompt_does_not_spell_is_left_out_and_counted(router, worker):
    worker.say("ok")
    await router.generate("Q:")
    assert trained(await router.retrieve("Q:ok")) == [*worker.ids("ok"), worker.eos]
    await router.generate("Q:ok\nQ:")
    assert worker.eos not in worker.last["input_ids"]
    assert (await router.stats())["tokens_left_out"]["hidden_tail"] == 1


@pytest.mark.parametrize("rest", ["\nNext", "larg", "largest city", "large"])
@pytest.mark.parametrize("no_stop_trim", [False, True])
async def test_after_a_stop_inside_a_token_the_worker_sees_what_the_client_wrote(router, worker, rest, no_stop_trim):
    kept = worker.say(" Paris is the", " largest", " city")[:3]
    reply = await router.generate("Q:", params={"stop": ["larg"], "no_stop_trim": no_stop_trim})
    await router.generate(prompt := "Q:" + reply["text"] + rest)
    assert worker.text(worker.last["input_ids"]) == prompt
    [row] = await router.rows()
    assert trained(row)[:3] == kept


async def test_a_special_token_hidden_inside_a_reply_stays(router, worker):
    sampled = worker.say(" a", "<|im_start|>", " b")
    assert (await router.generate("Q:"))["text"] == " a b"
    await router.generate("Q: a b!")
    assert worker.last["input_ids"] == worker.ids("Q:") + sampled + worker.ids("!")


@pytest.mark.parametrize("rest", ["\ufffd more", " more", "🦩 more"])
async def test_a_reply_cut_inside_a_character(router, worker, rest):
    worker.say(" see", worker.ids("🦩")[:1])
    await router.generate("Q:", params={"max_new_tokens": 2})
    await router.generate("Q: see" + rest)
    assert worker.text(worker.last["input_ids"]) == "Q: see" + rest
    assert len(await router.rows()) == 1


async def test_two_broken_characters_do_not_leak_into_a_prompt_that_lacks_them(router, worker):
    worker.say(worker.ids("🦩")[:1] * 2)
    await router.generate("Q:", params={"max_new_tokens": 2})
    await router.generate("Q:")
    assert worker.last["input_ids"] == worker.ids("Q:")


async def test_a_seen_prompt_does_not_change_how_a_longer_one_is_split(router, worker):
    for prompt in ("1+1", "1+10", "1+1=", "Draw some di", "Draw some diagrams"):
        await router.generate(prompt)
        assert worker.last["input_ids"] == worker.ids(prompt)


async def test_an_older_rollout_with_the_same_prompt_does_not_lend_its_ancestors(router, worker):
    worker.say(" di", "agrams")
    await router.generate("Draw some")
    worker.say(" old")
    await router.generate("Draw some diagrams!")
    fresh = worker.say(" diagrams")
    await router.generate("Draw some")
    await router.generate("Draw some diagrams!")
    assert worker.last["input_ids"] == worker.ids("Draw some") + fresh + worker.ids("!")


async def test_unseen_and_half_seen_texts_get_no_invented_mask(router, worker):
    sampled = worker.say(" yes")
    await router.generate("Q:")
    unseen, half = await router.retrieve("Never sent"), await router.retrieve("Q: yes and é more")
    assert (unseen["tokens"], trained(unseen), unseen["matched_chars"]) == (worker.ids("Never sent"), [], 0)
    assert (trained(half), half["matched_chars"], half["response"]) == (sampled, 6, "Q: yes and é more")
    assert half["token_length"] == half["loss_mask_length"] == len(half["tokens"])
    for text, status in (("Never sent", 404), ("Q: yes and", 404), ("Q: yes", 200)):
        assert (await router.post("/retrieve_from_text", {"text": text, "strict": True})).status == status
    assert (await router.stats())["memory"]["turns"] == 1


@sessions
async def test_a_cut_reply_keeps_its_start_and_the_original_is_trimmed(router, worker, session):
    sampled = worker.say(LONG, "</search>", " invented results follow")
    await router.generate("Q:", session)
    await router.generate(f"Q:{LONG}</search>\nreal results", session)
    original, branch = await router.rows()
    assert (original["status"], branch["status"]) == ("trimmed", "completed")
    assert trained(original) == [*worker.ids(" invented results follow"), worker.eos]
    assert trained(branch)[:-2] == sampled[:-3]
    assert [row["id"] for row in await router.rows(status="completed,truncated")] == [branch["id"]]


@pytest.mark.parametrize(("session", "kept"), [(None, 0), ("s", 3)])
async def test_a_short_common_start_matches_only_in_a_session(router, worker, session, kept):
    worker.say(LONG)
    await router.generate("Q:", session)
    await router.generate("Q: one two three, stop", session)
    assert len(trained((await router.rows())[-1])) == kept + 2


@pytest.mark.parametrize(("ending", "status"), [(LONG, "completed"), ("", "trimmed")])
async def test_a_long_reply_changed_near_its_end_trains_every_token_once(router, worker, ending, status):
    sampled = worker.say(*[LONG] * 166, " the quick brown fox", ending)
    reply = await router.generate("Q:", params={"max_new_tokens": 4000})
    await router.generate("Q:" + reply["text"].replace("brown", "crown") + "\nQ:")
    original, branch = await router.rows()
    assert trained(branch)[:-2] + trained(original) == [*sampled, worker.eos]
    assert (worker.text(trained(original)), original["status"]) == (f" brown fox{ending}<|im_end|>", status)
    assert (await router.stats())["tokens_left_out"]["trimmed"] == (0 if ending else 3)


async def test_eight_rollouts_that_say_the_same_are_eight_trajectories(router, worker):
    await asyncio.gather(*(router.generate("Q:") for _ in range(8)))
    worker.improvise = lambda generation: [" done", HOLD]
    second = asyncio.gather(*(router.generate("Q: ok<|im_end|>Q:") for _ in range(8)))
    asyncio.get_running_loop().call_later(0.2, setattr, worker, "released", True)
    await second
    rows = await router.rows()
    assert [len(row["turns"]) for row in rows] == [2] * 8
    assert len({row["rollout_id"] for row in rows}) == len({tuple(row["rollout_logp"]) for row in rows}) == 8


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"session_id": "a"}, {"session_id": "b"}),
        ({"session_id": "a"}, {}),
        ({}, {"session_id": "a"}),
        ({"lora_path": "x"}, {"lora_path": "y"}),
        ({"lora_path": "x"}, {}),
    ],
)
async def test_another_session_or_adapter_never_matches(router, worker, first, second):
    sampled = worker.say(" di", "agrams")
    await router.generate("Draw some", **first)
    await router.generate("Draw some diagrams!", **second)
    assert worker.last["input_ids"] == worker.ids("Draw some diagrams!")
    await router.generate("Draw some diagrams!", **first)
    assert worker.last["input_ids"] == worker.ids("Draw some") + sampled + worker.ids("!")


async def test_a_session_is_named_by_url_then_header_then_body_then_routing_key(router):
    body, headers = {"text": "Q:", "session_id": "body"}, {"X-Session-Id": "header", "X-SMG-Routing-Key": "key"}
    await router.post("/sessions/u%2Frl/generate", body, headers)
    await router.post("/generate", body, headers)
    await router.post("/generate", body, {"X-SMG-Routing-Key": "key"})
    await router.post("/generate", {"text": "Q:"}, {"X-SMG-Routing-Key": "key"})
    assert [row["session_id"] for row in await router.rows()] == ["u/rl", "header", "body", "key"]


@sessions
async def test_ids_are_forwarded_as_they_are_linked_and_found_by_text(router, worker, session):
    prompt = worker.ids("A prompt that is long enough to have a head: draw some di") + worker.ids("agrams")
    sampled = worker.say(" Sure")
    await router.generate(prompt, session)
    second = [*prompt, *sampled, worker.eos, 71]
    spaced = json.dumps({"input_ids": second, "session_id": session}, indent=1).encode()
    reply = (await router.post("/generate", spaced)).ok
    assert worker.last["input_ids"] == second
    [row] = await router.rows()
    found = await router.retrieve(worker.text(second) + reply["text"], session)
    assert found["tokens"] == row["tokens"] == second + reply["output_ids"]
    assert found["loss_mask"] == row["loss_mask"]


async def test_an_id_is_not_a_prefix_of_a_longer_one(router, worker):
    worker.say([71])
    await router.generate([500], "s", params={"max_new_tokens": 1})
    await router.generate([500, 712], "s")
    assert [len(row["turns"]) for row in await router.rows()] == [1, 1]


@pytest.mark.slow
async def test_a_trajectory_deeper_than_the_recursion_limit(router, worker):
    text = "Q"
    for _ in range(1100):
        text += (await router.generate(text, "s"))["text"] + "!"
    [row] = await router.rows()
    assert len(row["turns"]) == 1100
    assert router.cache.forest.tokens <= len(row["tokens"]) + 1100
    assert (await router.request("DELETE", "/sessions/s")).ok["deleted"]
    assert router.cache.bytes_used == 0


async def test_real_replies_that_drift_come_back_exact(rig, router, worker):
    samples = [json.loads(line) for line in (DATA / "drift-samples.jsonl").read_text().split("\n")[:-1]]
    drifted = 0
    for sample in samples:
        request, reply = sample["request"], sample["response"]
        prompt, sampled = reply["prompt_token_ids"], reply["output_ids"]
        rig.note(prompt, reply)
        worker.answer(reply)
        assert (await router.post("/generate", request)).ok == reply
        assert worker.last["input_ids"] == prompt
        found = await router.retrieve(request["text"] + reply["text"])
        assert (found["tokens"], found["loss_mask"]) == (prompt + sampled, [0] * len(prompt) + [1] * len(sampled))
        assert found["rollout_logp"][len(prompt) :] == [logprob for _, logprob in pairs(reply)]
        await router.generate(request["text"] + reply["text"] + "<|im_end|>\n")
        assert worker.last["input_ids"][: len(found["tokens"])] == found["tokens"]
        drifted += worker.ids(request["text"] + reply["text"]) != found["tokens"]
    assert len(samples) == 30
    assert drifted > 5


@sessions
@pytest.mark.parametrize("shared_end", ["\n```", "\nProcess finished with exit code 0, after 1 s\n```"])
async def test_invented_output_is_trimmed_although_the_real_output_looks_like_it(router, worker, session, shared_end):
    code = f"{LONG}\n```python\nprint(6 * 7)\n```"
    worker.say(code, "\nOutput:\n```\nForty-one, as any fool can plainly see from the above", shared_end)
    await router.generate("Q:", session)
    await router.generate(f"Q:{code}\n```output\n42{shared_end}\n", session)
    assert [row["status"] for row in await router.rows()] == ["trimmed", "completed"]
