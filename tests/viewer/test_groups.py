"""The viewer has the trainer's own groups and advantages."""

import pytest
from playwright.async_api import expect

from tests.harness.worker import ABORT

pytestmark = [pytest.mark.browser, pytest.mark.asyncio(loop_scope="session")]


async def play(router, worker, group, rewards, replies=None, declares=False):
    sessions = [f"{group}-{number}" for number in range(len(rewards))]
    if declares:
        sessions = [one["session_id"] for one in await router.open_group(group, size=len(rewards))]
    for number, (session, reward) in enumerate(zip(sessions, rewards, strict=True)):
        worker.say(replies[number] if replies else f" reply {number}")
        await router.generate("Q:", session)
        await router.reward(reward, session_id=session, group_id=group)
    return sessions


def cells(page, version):
    return page.locator(".health tbody tr", has=page.get_by_role("link", name=version, exact=True)).locator("td")


@pytest.mark.parametrize("query", [None, {}, {"normalize": "false", "baseline": "leave_one_out"}], ids=str)
async def test_a_name_that_is_declared_in_two_steps(rig, worker, page, query):
    router, _ = await rig.shards(worker)
    played = []
    for version, rewards in (("1", [0, 0, 0, 0.2]), ("2", [0.8, 1, 1, 1])):
        (await router.post("/update_weight_version", {"new_version": version})).ok
        played += await play(router, worker, "task", rewards, declares=True)
    wanted = [["+1.5", "-0.5", "-0.5", "-0.5"], ["+0.5", "+0.5", "+0.5", "-1.5"]]
    if query is not None:
        groups = (await router.groups(size=4, **query))["groups"]
        advantages = [sorted((row["advantage"] for row in one["trajectories"]), reverse=True) for one in groups]
        wanted = [[f"{value:+.3g}" for value in own] for own in advantages]
    await page.goto(router.url + "/ui#/group?name=task")
    await expect(page.locator(".advantage")).to_have_text(wanted[1])
    await page.locator(".uses a").click()
    await expect(page.locator(".advantage")).to_have_text(wanted[0])
    await page.goto(router.url + f"/ui#/rollouts?text={played[3]}")
    await page.get_by_role("link", name="task", exact=True).click()
    await expect(page.locator(".reward").first).to_have_text("0.2")


async def test_health_counts_each_group_and_what_the_trainer_did_with_it(router, worker, page):
    for version, reward in (("1", 0), ("2", 1)):
        worker.set_version(version)
        await play(router, worker, f"task{version}", [reward] * 2, [" a b c d e f g"] * 2)
        await play(router, worker, f"other{version}", [0, 1], [" a", " b"])
    await play(router, worker, "still open", [1])
    for _ in range(2):
        await router.groups(size=2, informative="true")
    await page.goto(router.url + "/ui#/health")
    for version in "12":
        await expect(cells(page, version).nth(6)).to_have_text("50.0%")
    lengths = page.locator("figure", has_text="Sampled tokens a rollout").locator("title")
    await expect(lengths.first).to_have_text("1: groups that trained 2, skipped groups 8")
    await cells(page, "2").nth(7).get_by_role("link", name="50.0%").click()
    await expect(page.get_by_text("skipped it as uninformative")).to_be_visible()
    await expect(page.get_by_text("The same tokens as the first")).to_be_visible()
    metrics = (await router.get("/metrics")).content.decode()
    for line in (
        'groups_read_total{cause="taken"} 2',
        'group_tokens_total{cause="uninformative"} 32',
        "identical_groups_total 2",
        "open_groups 1",
    ):
        assert f"slime_router_{line}.0" in metrics


async def test_readers_and_a_name_with_too_many_members_are_shown(router, worker, page):
    await play(router, worker, "task", [0, 1, 1])
    assert (await router.get("/groups?size=2&reader=learner")).status == 409
    await page.goto(router.url + "/ui")
    await expect(page.locator("tr", has_text="learner").locator("td")).to_contain_text(["learner", "groups", "3"])
    await page.goto(router.url + "/ui#/group?name=task")
    await expect(page.get_by_text("more members than a group has")).to_be_visible()


async def test_only_branches_that_train_are_compared_and_rewards_are_not_rounded_alike(router, worker, page):
    for session, answer, reward in (("a", " four", 1234), ("b", " five", 1231), ("c", " six", 0.99999996)):
        worker.say(" on and" * 30, ABORT)
        await router.generate("A side call:", session, headers={"X-On-Abort": "return"})
        worker.say(answer)
        await router.generate("2+2?", session)
        await router.reward(reward, session_id=session, group_id="sum")
    await page.goto(router.url + "/ui#/group?name=+sum+")
    await expect(page.locator(".member mark")).to_contain_text(["four", "five", "six"])
    await expect(page.locator(".reward")).to_have_text(["1,234", "1,231", "0.99999996"])
    assert await page.get_by_text("The same tokens").count() == 0


async def test_a_tasks_rewards_and_their_parts_over_the_run(router, worker, page):
    for version, reward in (("1", 0.25), ("2", 0.75)):
        worker.set_version(version)
        for task in (7, 17):
            await router.generate("Q:", session := f"{task}-{version}")
            await router.reward(reward * task, session_id=session, metadata={"task": task}, parts={"tests": reward})
    await page.goto(router.url + "/ui#/rollouts")
    await page.get_by_role("link", name="7-1", exact=True).click()
    await page.locator(".labels a").click()
    rewards = page.locator("figure", has_text="Mean reward")
    await expect(rewards.locator("title")).to_have_text(["1: 1.75", "2: 5.25"])
    await expect(rewards.locator(".y small, .x text")).to_have_text(["5.25", "2.63", "0", "1", "2"])
    await expect(page.locator("figure", has_text="part: tests").locator("title")).to_have_text(["1: 0.25", "2: 0.75"])
    await rewards.locator("rect").last.click()
    await expect(page.locator(".rollout-link")).to_have_text(["7-2"])
