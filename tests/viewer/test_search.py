"""Which rollouts are bad, and why one of a group lost."""

import asyncio
import time

import pytest
from playwright.async_api import expect

from tests.harness.agents import CALL, TOOLS

pytestmark = [pytest.mark.browser, pytest.mark.asyncio(loop_scope="session")]


async def test_the_oldest_of_many_rollouts_is_found(router, page):
    await router.generate("A needle?", "oldest")
    for hundred in range(11):
        await asyncio.gather(*(router.generate(f"Hay {hundred}?", f"s{hundred}.{one}") for one in range(100)))
    await page.goto(router.url + "/ui#/rollouts")
    links = page.locator(".rollout-link")
    await expect(page.get_by_text("50 of 1,101 rollouts")).to_be_visible()
    await page.get_by_role("button", name="Show more").click()
    await expect(links).to_have_count(100)
    for text in ("oldest", "a NEEDLE"):
        await page.get_by_role("searchbox").fill(text)
        await page.keyboard.press("Enter")
        await expect(links).to_have_text(["oldest"])
    await router.generate("Also a needle.", "newest")
    await router.reward(1, session_id="newest")
    await page.get_by_role("button", name="Search").click()
    await expect(links).to_have_text(["newest", "oldest"])
    assert (await router.get("/readers")).ok == {"readers": []}


async def test_every_filter_and_order_covers_all_shards(rig, worker, page):
    router, _ = await rig.shards(worker)
    await router.generate("Q:", "short", params={"max_new_tokens": 1})
    await router.generate("Q:" * 200, "long")
    await asyncio.sleep(0.01)
    between = time.time()
    await asyncio.sleep(0.01)
    worker.set_version("1")
    worker.say(CALL.replace("}}", "}"))
    chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS, "model": "judge", "session_id": "chat"}
    (await router.post("/v1/chat/completions", chat)).ok
    await router.generate("Q:", "open")
    for session, reward in {"short": 0, "long": 1, "chat": 0.5}.items():
        await router.reward(reward, session_id=session, group_id=session[0], metadata={"task": session.upper()})
    links = page.locator(".rollout-link")
    for query, expected in {
        "": ["open", "chat", "long", "short"],
        "sort=reward": ["long", "chat", "short", "open"],
        "sort=reward&ascending=true": ["short", "chat", "long", "open"],
        "min_reward=0.2&max_reward=0.8": ["chat"],
        "group=l": ["long"],
        "status=truncated": ["short"],
        "version=1": ["open", "chat"],
        "flag=malformed_call": ["chat"],
        "min_length=400": ["long"],
        f"since={between}": ["open", "chat"],
        f"until={between}": ["long", "short"],
        "model=judge": ["chat"],
        "metadata=task%3DSHORT": ["short"],
    }.items():
        await page.goto(f"{router.url}/ui#/rollouts?{query}")
        await expect(links).to_have_text(expected)
    await page.get_by_label("Metadata").fill("")
    await page.get_by_role("checkbox").check()
    await page.get_by_role("button", name="Search").click()
    await expect(links).to_have_count(3)
    await page.get_by_role("link", name="Reward").click()
    await expect(links).to_have_text(["long", "chat", "short"])
    await page.go_back()
    await expect(links).to_have_text(["chat", "long", "short"])


async def test_branches_with_different_rewards_show_their_range(router, worker, page):
    rewards = {" right": 1, " wrong": -0.5}
    for reply in rewards:
        worker.say(reply)
        await router.generate("Q:", "s")
    for reply, reward in rewards.items():
        await router.reward(reward, session_id="s", text="Q:" + reply, finish=reply == list(rewards)[-1])
    await page.goto(router.url + "/ui#/rollouts")
    await expect(page.locator("tbody tr")).to_contain_text(["-0.5 to 1"])


async def test_a_group_is_side_by_side_with_the_advantages_that_train(router, worker, page):
    for session, reply, reward in (("lost", " It is five", 0), ("won", " It is four", 1), ("mute", " No idea", 0)):
        worker.say(reply)
        await router.generate("2+2?", session)
        await router.reward(reward, session_id=session, group_id="sum")
    [group] = (await router.groups(size=3))["groups"]
    advantages = sorted((row["advantage"] for row in group["trajectories"]), reverse=True)
    await page.goto(router.url + "/ui#/rollouts")
    await page.get_by_role("link", name="sum").first.click()
    await expect(page.locator(".advantage")).to_have_text([f"{advantage:+.3g}" for advantage in advantages])
    await expect(page.locator(".member mark").nth(1)).to_contain_text("five")
    await page.get_by_role("link", name="lost").click()
    await expect(page.locator(".chosen")).to_have_text(" five")
