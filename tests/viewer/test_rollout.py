"""A rollout's page: what trains, why it forked, and what the agent did."""

import random
import re

import pytest
from playwright.async_api import expect

from tests.generate.test_teaching import teach
from tests.harness import models
from tests.harness.agents import CALL, TOOLS, reasoning_chat
from tests.harness.worker import ABORT
from tests.viewer.test_forks import SYSTEM, Agent

pytestmark = [pytest.mark.browser, pytest.mark.asyncio(loop_scope="session")]

MARKUP = "<img src=x onerror='window.ran=1'><script>window.ran=1</script><b>bold</b>"
END = "<|im_end|>"
REPLY = " The answer is forty two, because the old book on the shelf says so in its last chapter."


async def open_rollout(page, router, name):
    await page.goto(router.url + "/ui#/rollouts")
    await page.locator(".rollout-link", has_text=name).click()


def colour(locator):
    return locator.evaluate("element => getComputedStyle(element).backgroundColor")


async def shown_as_trained(page, router, row):
    """The positions of the green tokens on a row's page."""
    rollout, _, leaf = row["id"].partition("-")
    await page.goto(f"{router.url}/ui#/rollouts/{rollout}?branch={leaf}")
    await expect(page.locator("article section").last).to_have_id(f"turn-{leaf}")
    await expect(page.locator("article section")).to_have_count(len(row["turns"]))
    await page.wait_for_function("() => !document.querySelector('.sampled:not(:has(span))')")
    return await page.locator(".sampled .trained").evaluate_all("all => all.map(one => Number(one.dataset.position))")


async def grow_forest(router, worker, chance, session):
    """Each prompt goes on from any earlier reply: whole, cut, edited or left out."""
    histories = [("Q:", "")]
    for number in range(chance.randint(2, 7)):
        prompt, reply = chance.choice(histories)
        prompt += chance.choice([reply] * 3 + [reply[:-9], reply.replace("cat", "dog"), reply.strip(), ""])
        prompt += chance.choice(["", f"\nTool {number}:"])
        words = chance.choices([" cat", " sat", " down", " there", "\n", "🦩"], k=chance.randint(1, 12))
        worker.say(*words, *[ABORT] * (chance.random() < 0.15))
        answer = await router.generate(prompt, session, headers={"X-On-Abort": "return"})
        histories.append((prompt, answer["text"]))


async def test_masks_are_those_of_the_rows_over_generated_forests(router, worker, page):
    await page.set_viewport_size({"width": 1024, "height": 5000})
    for seed in range(15):
        await grow_forest(router, worker, random.Random(seed), f"s{seed}")
    rows = await router.rows()
    assert {row["status"] for row in rows} >= {"completed", "trimmed", "abandoned", "aborted"}
    exported = {row["id"] for row in await router.rows(status="completed,truncated")}
    for row in rows:
        assert await shown_as_trained(page, router, row) == [at for at, bit in enumerate(row["loss_mask"]) if bit]
        assert await page.locator(".verdict.held").count() == (row["id"] not in exported)


async def test_shared_tokens_train_on_one_branch(router, worker, page):
    worker.say(" one two")
    await router.generate("Q:", "s")
    for tool in "AB":
        worker.say(f" from {tool}")
        await router.generate(f"Q: one two{END}\n{tool}:", "s")
    rows = await router.rows()
    assert sorted([len(await shown_as_trained(page, router, row)) for row in rows]) == [3, 6]
    await shown_as_trained(page, router, min(rows, key=lambda row: sum(row["loss_mask"])))
    await expect(page.locator(".sampled .elsewhere")).to_have_text([" one", " two", END])


async def test_a_cut_reply_shows_its_fork_and_its_leaf_is_not_green(router, worker, page):
    worker.say(" kept", ABORT)
    worker.say(lambda: worker.set_version("1"), " also", " invented")
    await router.generate("Q:", "forked")
    await router.generate("Q: kept also\nreal", "forked")
    await open_rollout(page, router, "forked")
    await expect(page.locator(".parting")).to_contain_text("does not go on from turn 1")
    await expect(page.locator(".parting del")).to_have_text(f"invented{END}")
    await expect(page.locator(".sampled .dropped")).to_have_text([" invented", END])
    first, second = (page.locator(".sampled .trained").nth(index) for index in range(2))
    assert await colour(first) == (green := await colour(second))
    await page.get_by_label("version", exact=True).check()
    await expect(page.locator(".legend")).to_contain_text("default")
    assert await colour(first) != await colour(second)
    await page.get_by_label("mask", exact=True).check()
    await page.get_by_role("link", name="Turn 1").click()
    await expect(page.locator(".verdict")).to_contain_text("Not exported by default")
    await expect(page.locator(".sampled .trained")).to_have_text([" invented", END])
    assert await colour(first) != green


@pytest.mark.parametrize("session", ["s", None])
@pytest.mark.parametrize(
    ("echo", "recorded", "sent"),
    [
        (REPLY.lstrip(), " ", None),
        (REPLY.replace("The", "One"), "The", "One"),
        (REPLY.replace("chapter", "verse"), "chapter", "verse"),
    ],
    ids=["no leading space", "first word", "near the end"],
)
async def test_an_edit_is_a_fork_with_the_difference_marked(router, worker, page, session, echo, recorded, sent):
    worker.say(REPLY)
    await router.generate("Q:", session)
    await router.generate(f"Q:{echo}{END}\nAnd then?", session)
    assert {cause: count for cause, count in (await router.stats())["forks"].items() if count} == {"edited": 1}
    await open_rollout(page, router, "")
    await expect(page.locator(".parting .fork")).to_contain_text("does not go on from turn 1")
    assert (await page.locator(".parting del").first.text_content()).startswith(recorded)
    if sent:
        await expect(page.locator(".parting ins").first).to_contain_text(sent)


COUNTRIES = ["France", "Peru", "Kenya", "Japan"]


@pytest.mark.parametrize("turns", [4, 40])
async def test_a_chat_that_keeps_its_last_messages_shows_what_it_dropped_since_the_turn_before(
    router, worker, page, turns
):
    agent, said = Agent(router, worker, is_chat=True), []
    for number in range(turns):
        agent.messages = [SYSTEM, *agent.messages[1:][-4:]]
        said += [f"What is the capital of {COUNTRIES[number % 4]} {number}?", f"City {number}."]
        await agent.turn(*said[-2:])
    await open_rollout(page, router, "s")
    await expect(page.locator(".conversation .prose")).to_have_text([SYSTEM["content"], *said[-6:]])
    await expect(page.locator(".parting del")).to_have_text(said[-8:-6])
    await expect(page.locator(".parting ins")).to_have_text([said[-2]])
    await expect(page.locator(".parting .fork")).to_contain_text(f"does not go on from turn {turns - 1}.")


@pytest.mark.parametrize("is_chat", [True, False])
async def test_a_reworded_exchange_is_shown_as_that_and_given_no_cause(router, worker, page, is_chat):
    agent = Agent(router, worker, is_chat)
    await agent.turns(3)
    agent.messages[-2]["content"] = "Question 2 about the plan?"
    await agent.turn("And now?", "Done.")
    await open_rollout(page, router, "s")
    compared = "messages" if is_chat else "text"
    await expect(page.locator(".parting .fork")).to_have_text(
        f"This prompt does not go on from turn 3. These are the differences in their {compared}."
    )
    await expect(page.locator(".parting del")).to_have_text([re.compile("^task")])
    await expect(page.locator(".parting ins").first).to_have_text(re.compile("^plan"))
    if is_chat:
        await expect(page.locator(".conversation .prose")).to_have_text([one["content"] for one in agent.messages])


async def test_the_conversation_has_roles_reasoning_and_calls(rig, page):
    worker = await rig.worker(models.family("qwen3"))
    router = await rig.router(worker)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is it raining?"}]
    for reply in (f"<think>\nI should look.\n</think>\n\n{CALL}", "<think>\nWet.\n</think>\n\nYes."):
        worker.say(reply)
        body = {"messages": messages, "tools": TOOLS, "session_id": "agent"}
        messages.append(said := (await router.post("/v1/chat/completions", body)).ok["choices"][0]["message"])
        messages += [
            {"role": "tool", "tool_call_id": call["id"], "content": "Rain"} for call in said.get("tool_calls") or []
        ]
    await open_rollout(page, router, "agent")
    await expect(page.locator(".message > h4")).to_have_text(["system", "user", "assistant", "tool", "assistant"])
    await expect(page.locator(".reasoning .prose")).to_have_text(["I should look.", "Wet."])
    await expect(page.locator(".call")).to_contain_text(["weather"])
    await expect(page.locator(".message.tool")).to_contain_text("Rain")


async def test_the_address_holds_the_turn_and_the_colouring_and_back_works(rig, page):
    worker = await rig.worker(models.family("qwen3"))
    router = await rig.router(worker)
    await reasoning_chat(router, worker, "long", 12)
    await open_rollout(page, router, "long")
    await expect(page.locator(".parting .fork")).to_contain_text("does not go on from turn 11")
    await page.get_by_label("logprob", exact=True).check()
    await page.get_by_role("link", name="Turn 3 ").press("Enter")
    await page.reload()
    await expect(page.get_by_role("heading", name="Turn 3 ")).to_be_in_viewport()
    await expect(page.get_by_label("logprob", exact=True)).to_be_checked()
    await page.go_back()
    await expect(page.get_by_role("heading", name="Turn 12 ")).to_be_visible()
    await page.go_back()
    await expect(page.get_by_label("mask", exact=True)).to_be_checked()


async def test_logprobs_are_read_without_hovering_and_every_token_can_be_seen(router, worker, page):
    worker.say(" a", "\n", "🦩", "\u200b", " b")
    logprobs = [logprob for logprob, *_ in (await router.generate("Q:", "s"))["meta_info"]["output_token_logprobs"]]
    await open_rollout(page, router, "s")
    await page.locator(".unlikely a").first.click()
    await expect(page.locator(".picked")).to_contain_text(f"logprob {round(min(logprobs), 4):g},")
    await expect(page.locator(".legend")).to_contain_text("below -3")
    tokens = page.locator(".sampled [data-position]")
    widths = await tokens.evaluate_all("all => all.map(one => one.getClientRects()[0].width)")
    assert len(widths) == len(logprobs) and min(widths) > 3
    await tokens.first.click()
    await expect(page.locator(".picked")).to_contain_text('" a"')
    await page.locator("article").press("ArrowRight")
    await expect(page.locator(".picked")).to_contain_text(r'"\n"')


async def test_model_output_is_text_and_never_markup(router, worker, page):
    worker.say(MARKUP)
    await router.generate(MARKUP, MARKUP)
    await router.reward(1, session_id=MARKUP, group_id=MARKUP, metadata={MARKUP: MARKUP})
    await open_rollout(page, router, "onerror")
    await expect(page.locator(".sampled")).to_have_text(MARKUP + END)
    assert await page.locator("main img, main script, main b").count() == 0
    await page.get_by_role("link", name="Group").click()
    await expect(page.locator(".member")).to_contain_text(MARKUP)
    assert await page.locator("main img, main script, main b").count() == 0
    assert await page.evaluate("window.ran") is None


async def test_only_the_visible_part_of_100k_tokens_is_drawn(router, worker, page):
    worker.say(worker.ids(" one two three four five six seven eight nine\n") * 10_000, " finally")
    await router.generate("Q:", "long", params={"max_new_tokens": None})
    await open_rollout(page, router, "long")
    await expect(page.locator(".sampled .trained").first).to_have_text(" one")
    await page.locator(".sampled").last.scroll_into_view_if_needed()
    await expect(page.locator(".sampled .trained").last).to_have_text(END)
    assert await page.locator("*").count() < 10_000


async def test_a_missing_rollout_is_explained(router, page):
    await page.goto(router.url + "/ui#/rollouts/abc")
    await expect(page.get_by_role("alert")).to_contain_text("dropped or deleted")


async def test_a_range_of_versions_is_shown_as_one(rig, page):
    worker = await rig.worker(old=True, version="1")
    router = await rig.router(worker)
    worker.say(" a", lambda: worker.set_version("2"), " b")
    await router.generate("Q:", "ranged")
    await open_rollout(page, router, "ranged")
    await page.get_by_label("version", exact=True).check()
    await expect(page.locator(".legend")).to_contain_text("1 to 2")


async def test_tokens_are_coloured_by_the_teachers_disagreement(rig, worker, page):
    teacher = teach(await rig.worker())
    router = await rig.router(worker_urls=(worker.url, f"teacher={teacher.url}"), hf_checkpoint=worker.model.name)
    opened = await router.open("s", teacher="teacher")
    worker.say(" one two three four five six")
    await router.generate("Q:", "s")
    await router.reward(1, session_id="s")
    [row] = (await router.page(finished="true", wait=20))["trajectories"]
    await page.goto(f"{router.url}/ui#/rollouts/{opened['rollout_id']}?colour=teacher&token=3")
    await expect(page.locator(".picked")).to_contain_text(f"the teacher's {round(row['teacher_logp'][3], 4):g}")
    gaps = [theirs - ours for theirs, ours in zip(row["teacher_logp"][2:], row["rollout_logp"][2:], strict=True)]
    await expect(page.locator(".sampled .likes")).to_have_count(sum(gap > 0.25 for gap in gaps))
    await expect(page.locator(".sampled :is(.g1, .g2, .g3, .g4)")).to_have_count(sum(gap < -0.25 for gap in gaps))
