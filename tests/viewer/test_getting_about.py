import asyncio

import pytest
from playwright.async_api import expect

pytestmark = [pytest.mark.browser, pytest.mark.asyncio(loop_scope="session")]

FRAMES = "async () => { for (let frame = 0; frame < 20; frame++) await new Promise(requestAnimationFrame); }"
TOP_TOKEN = """() => Number([...document.querySelectorAll("[data-position]")]
    .find((one) => one.getBoundingClientRect().top > 150).dataset.position)"""


async def test_a_far_token_stays_in_sight_and_the_colouring_keeps_the_place(router, worker, page):
    worker.say(worker.ids(" one two three four five six seven eight nine\n") * 10_000)
    await router.generate("Q:", "long", params={"max_new_tokens": None})
    [listed] = (await router.get("/ui/data/rollouts")).ok["rollouts"]
    for token in (78_888, 31_007, 99_000):
        await page.goto("about:blank")
        await page.goto(f"{router.url}/ui#/rollouts/{listed['id']}?token={token}")
        await expect(page.locator(".chosen")).to_have_attribute("data-position", str(token))
        await page.evaluate(FRAMES)
        await expect(page.locator(".chosen")).to_be_in_viewport(timeout=1000)
    await page.mouse.wheel(0, -60_000)
    await page.evaluate(FRAMES)
    before = await page.evaluate(TOP_TOKEN)
    await page.get_by_label("logprob", exact=True).check()
    await page.evaluate(FRAMES)
    assert before < 90_000 and abs(await page.evaluate(TOP_TOKEN) - before) < 50


async def test_arrow_keys_work_at_once_and_a_search_hit_is_found_inside(router, worker, page):
    worker.say(" straw" * 3000, " a Needle")
    await router.generate("hay " * 2000 + "needle " + "hay " * 2000, "s", params={"max_new_tokens": None})
    await router.generate("Another branch", "s")
    await page.goto(router.url + "/ui#/rollouts?text=needle")
    await page.locator(".rollout-link").click()
    await expect(page.locator(".context mark")).to_be_in_viewport()
    await expect(page.locator(".found")).to_have_text("1 of 2")
    await page.get_by_role("searchbox").press("Enter")
    await expect(page.locator(".chosen")).to_contain_text("Need")
    await expect(page.locator(".chosen")).to_be_in_viewport()
    await page.goto(router.url + "/ui#/rollouts")
    await page.locator(".rollout-link").click()
    await expect(page.locator(".verdict")).to_be_visible()
    for piece in (" ok", "<|im_end|>"):
        await page.keyboard.press("ArrowRight")
        await expect(page.locator(".chosen")).to_have_text(piece)


async def test_back_returns_to_the_same_row_though_more_have_come(router, page):
    for number in range(120):
        await router.generate([500], f"s{number}")
    await page.goto(router.url + "/ui#/rollouts")
    await page.get_by_role("button", name="Show more").click()
    await (clicked := page.get_by_role("link", name="s30", exact=True)).click()
    await expect(page.locator(".verdict")).to_be_visible()
    await asyncio.gather(*(router.generate([500], f"new{number}") for number in range(30)))
    await page.go_back()
    await expect(clicked).to_be_in_viewport()


async def test_searches_keep_their_order_their_filters_and_their_epoch(rig, page):
    worker = await rig.worker(version="2")
    router, links = await rig.router(worker), page.locator(".rollout-link")
    for session, reward in (("cat", 1), ("cats", 2), ("dog", 0)):
        await router.generate("Q", session)
        await router.reward(reward, session_id=session, group_id=session[0])
    await page.goto(router.url + "/ui#/rollouts?text=cat&sort=reward")
    await expect(links).to_have_text(["cats", "cat"])
    await page.goto(router.url + "/ui#/rollouts")
    await page.get_by_label("Group").fill(" c ")
    await page.get_by_label("Version", exact=True).fill("2 ")
    await page.get_by_role("link", name="Reward").click()
    await expect(links).to_have_text(["cats", "cat"])
    for version in "12":
        worker.set_version(version)
        await router.generate("Q", f"again-{version}")
    for name, sessions in (("2 (epoch 1)", ["again-2"]), ("2", ["dog", "cats", "cat"])):
        await page.get_by_role("link", name="Health").click()
        await page.locator(".health td:first-child").get_by_role("link", name=name, exact=True).click()
        await expect(links).to_have_text(sessions)


async def test_a_page_that_was_opened_in_a_network_cut_fills_in(router, page):
    await router.generate("Q", "s")
    await page.goto(router.url + "/ui")
    for link, content in (("Rollouts", ".rollout-link"), ("s", ".sampled")):
        await expect(page.locator("#offline")).to_be_hidden()
        await page.context.set_offline(True)
        await page.get_by_role("link", name=link, exact=True).click()
        await expect(page.locator("#offline")).to_be_visible()
        await page.context.set_offline(False)
        await expect(page.locator(content)).to_be_visible()


async def test_a_narrow_window_cuts_no_number_and_opens_rollouts(router, page):
    await router.generate("Q" * 2000, "s")
    await router.reward(-1234567.5, session_id="s", group_id="g")
    await page.set_viewport_size({"width": 360, "height": 700})
    cut = "all => all.filter((one) => one.scrollWidth > one.clientWidth && /^[-0-9,.%]+$/.test(one.innerText)).length"
    for path in ("", "health", "rollouts"):
        await page.goto(f"{router.url}/ui#/{path}")
        await expect(page.locator("td").first).to_be_visible()
        assert await page.locator("td, dd, .clipped").evaluate_all(cut) == 0
        assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    await page.locator(".rollout-link").click()
    await expect(page.locator(".sampled")).to_be_visible()


async def test_a_search_finds_texts_and_names_and_says_when_it_fails(router, page):
    await router.generate("Q", "my-session")
    [row] = await router.rows()
    await page.goto(f"{router.url}/ui#/rollouts?text={row['rollout_id'][3:9]}")
    await expect(page.get_by_role("status").last).to_have_text("No rollout matches.")
    await page.goto(f"{router.url}/ui#/rollouts?metadata=no-sign")
    await expect(page.get_by_role("status").last).to_have_text("The search failed.")
    await page.goto(f"{router.url}/ui#/rollouts?text=my-sess")
    await page.get_by_role("link", name="my-session").click()
    await expect(page.locator(".tools")).to_be_visible()
    await expect(page.get_by_placeholder("Find")).to_have_value("")
    await page.locator("[role=radiogroup] input").first.press("ArrowRight")
    await expect(page.locator("[role=radiogroup] input").nth(1)).to_be_checked()
    assert "token=" not in page.url


async def test_the_lowest_branch_sorts_first_and_long_names_keep_their_ends(router, page):
    for prompt in "AB":
        await router.generate(prompt, "forked")
    for row, reward in zip(await router.rows(), (-10, 12), strict=True):
        await router.reward(reward, trajectory_id=row["id"], finish=False)
    await router.generate("C", "plain")
    await router.reward(-1, session_id="plain", group_id="a long name " * 20 + "number 17")
    await page.goto(router.url + "/ui#/rollouts?sort=reward&ascending=true")
    await expect(page.locator(".rollout-link")).to_have_text(["forked", "plain"])
    await expect(page.locator(".named > :last-child", has_text="number 17")).to_be_in_viewport(ratio=0.99)


async def test_a_chart_names_its_versions_and_its_only_line(router, worker, page):
    for version in "12345":
        worker.set_version(version)
        await router.generate("Q", version)
        await router.reward(1, session_id=version, train=False)
    await page.goto(router.url + "/ui#/health")
    await expect(page.locator("figure").first.locator(".x text, .keys small")).to_have_text([*"12345", "evaluation"])


async def test_back_returns_to_the_same_member_of_a_group(router, page):
    for number in range(40):
        await router.generate("Q", f"s{number}")
        await router.reward(-number, session_id=f"s{number}", group_id="g")
    await page.goto(router.url + "/ui#/group?name=g")
    await (clicked := page.get_by_role("link", name="s39", exact=True)).click()
    await expect(page.locator(".verdict")).to_be_visible()
    await page.go_back()
    await expect(clicked).to_be_in_viewport()
