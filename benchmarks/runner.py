"""The runner: choosing tasks, keeping pace with a slow trainer, and many episodes at once. No model takes part."""

import asyncio
import json
import math
import random
import time
from collections import Counter
from statistics import NormalDist, fmean

import aiohttp

from slime_router.client import AsyncClient
from slime_router.runner import Episode, Runner

from .bench import Bench, Row, get
from .load import connect, post
from .orders import order

PASSES = 10
# A task is solved with the chance sigmoid(skill - difficulty). This spread leaves two thirds of groups uninformative.
DIFFICULTY = NormalDist(0, 6)
SKILL_GAINED_A_PASS = 0.2
BATCH, STEP_SECONDS = 8, 2.0


async def _turn(http: aiohttp.ClientSession, episode: Episode, tokens: int, seconds: float = 0) -> None:
    body = {"rid": order(1, tokens, seconds).decode(), "input_ids": [500, 501]}
    await post(http, f"{episode.url}/generate", json.dumps(body).encode())


async def _choose(url: str, count: int, favours: bool) -> Row:
    chance = random.Random(0)
    passes: dict[float, dict[int, list[bool]]] = {}  # What each task's episodes came to.
    tasks = [
        {"prompt": "Q", "difficulty": DIFFICULTY.inv_cdf((number + 0.5) / count), "length": chance.randrange(8, 56)}
        for number in range(count)
    ]

    async def agent(episode: Episode) -> bool:
        await _turn(http, episode, episode.task["length"])
        skill = SKILL_GAINED_A_PASS * (episode.pass_number - (PASSES + 1) / 2)
        is_solved = chance.random() < 1 / (1 + math.exp(episode.task["difficulty"] - skill))
        passes.setdefault(episode.task["difficulty"], {}).setdefault(episode.pass_number, []).append(is_solved)
        return is_solved

    async with connect() as http:
        report = await Runner(tasks, agent, url=url, passes=PASSES, favour_informative=favours).run()
    informative = sum(one.informative for one in report.passes)
    return {
        "--favour-informative": favours,
        "groups": sum(one.groups for one in report.passes),
        "informative": informative,
        "tokens for each": sum(8 * one.groups * (one.tokens or 0) for one in report.passes) / max(informative, 1),
        "tasks that became learnable": sum(not any(own[1]) and any(map(any, own.values())) for own in passes.values()),
    }


async def _keep_pace(url: str, steps: int, max_staleness: int | None) -> Row:
    """Episodes take a log-normal time, with a median of half a step, and are alike within a group."""
    chance, counts = random.Random(0), Counter[str]()
    durations = [chance.lognormvariate(0, 1) * STEP_SECONDS / 2 for _ in range(20 * BATCH * steps)]
    tasks = [{"prompt": "Q", "seconds": seconds} for seconds in durations]

    async def agent(episode: Episode) -> float:
        await _turn(http, episode, 8)
        await asyncio.sleep(episode.task["seconds"] * chance.uniform(0.8, 1.2))
        await _turn(http, episode, 8)
        return float(episode.task["seconds"])

    async with connect() as http, AsyncClient(url) as client:
        runner = Runner(tasks, agent, url=url, group_size=4, max_staleness=max_staleness)
        running, began, cursor, lengths = asyncio.create_task(runner.run()), time.monotonic(), None, []
        for step in range(1, steps + 1):
            page = await client.groups(BATCH, cursor=cursor, max_staleness=1, timeout=60)
            cursor = page["next_cursor"]
            counts.update(page["skipped"], taken=len(page["groups"]))
            lengths += [group["trajectories"][0]["reward"] or 0 for group in page["groups"]]
            await asyncio.sleep(STEP_SECONDS)
            await client.request("POST", "/update_weight_version", {"new_version": str(step)})
        running.cancel()
        await asyncio.wait([running])
    return {
        "the runner's --max-staleness": str(max_staleness),
        "stale share": counts["stale"] / (counts["stale"] + counts["taken"]),
        "seconds a step": (time.monotonic() - began) / steps,
        "mean seconds of those that trained": fmean(lengths),
        "of all tasks": fmean(durations),
    }


async def _at_once(url: str, episodes: int, seconds: float, concurrency: int | None) -> Row:
    running = most = 0

    async def agent(episode: Episode) -> float:
        nonlocal running, most
        running += 1
        most = max(most, running)
        await _turn(http, episode, 8, seconds)
        running -= 1
        return 1

    async with connect() as http:
        began = time.process_time()
        report = await Runner([{"prompt": "Q"}] * (episodes // 8), agent, url=url, concurrency=concurrency).run()
    cpu_ms = 1000 * (time.process_time() - began) / episodes
    return {"--concurrency": str(concurrency), "rewarded": report.episodes, "most at once": most, "CPU ms each": cpu_ms}


def runner(bench: Bench) -> None:
    chosen, paced, crowds = [], [], []
    for favours in (False, True):
        with bench.worker() as worker, bench.router([worker]) as router:
            chosen.append(asyncio.run(_choose(router.wait().url, bench.size(150, 2), favours)))
    for bound in (None, 1):
        with bench.worker() as worker, bench.router([worker]) as router:
            paced.append(asyncio.run(_keep_pace(router.wait().url, bench.size(15, 1), bound)))
    with bench.worker() as worker, bench.router([worker]) as router:
        for episodes, seconds, concurrency in ((2400, 20, 2000), (1600, 3, None)):
            get(worker, "/counts")
            row = asyncio.run(
                _at_once(router.wait().url, bench.size(episodes, 16), bench.size(seconds, 0), concurrency)
            )
            crowds.append(row | {"most at the worker": get(worker, "/counts")["most_running"]})
    bench.tables |= {"Choosing tasks": chosen, "A slow trainer": paced, "Episodes at once": crowds}
    saving = chosen[0]["tokens for each"] / chosen[1]["tokens for each"]
    bench.target("Times fewer tokens for each informative group", saving, 1.7, at_least=True)
    bench.target("Share of groups that are sampled and then stale", paced[1]["stale share"], 0.05)
    bench.target("Episodes at once", crowds[0]["most at once"], 2000, at_least=True)
