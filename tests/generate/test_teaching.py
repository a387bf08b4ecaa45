"""A teacher's scores, from the end of a turn to a trainer's batch."""

import asyncio
import json

import pytest
import torch
from starlette.responses import JSONResponse

from slime_router import RouterError, collate
from slime_router.cli import app
from slime_router.engines.sglang import SGLang
from slime_router.generate import teaching
from tests.harness import models, oracle
from tests.harness.serving import until


def score_of(tokens):
    """Of the last, after the others. It differs with every token before."""
    return -(oracle.digest(tokens) % 4096) / 256


def teach(worker):
    def add_scores(reply, generation):
        tokens, body = generation.prompt, generation.body
        places = range(body["logprob_start_len"] + 1, len(tokens))
        top = [[[-rank, at + rank, None] for rank in range(body["top_logprobs_num"])] for at in places]
        scores = [[score_of(tokens[: at + 1]), tokens[at], None] for at in places]
        reply["meta_info"] |= {"input_token_logprobs": [[None, 0, None], *scores], "input_top_logprobs": [None, *top]}

    worker.edit = add_scores
    return worker


@pytest.fixture
async def teacher(rig, monkeypatch):
    monkeypatch.setattr(teaching, "RETRY_SECONDS", 0.05)
    return teach(await rig.worker())


@pytest.fixture
async def start(rig, worker, teacher, tmp_path):
    urls = worker.url, f"teacher={teacher.url}"
    return lambda: rig.router(worker, worker_urls=urls, data_dir=str(tmp_path / "data"), health_check_interval=0.05)


@pytest.fixture
async def router(start):
    return await start()


async def play(router, session, turns=3, fork=True, **setup):
    await router.open(session, **{"teacher": "teacher"} | setup)
    for turn in range(turns):
        await router.generate("Q:" + " ok<|im_end|>A:" * turn, session)
    if fork:
        await router.generate("Q: ok<|im_end|>B:", session)


async def taken(router):
    return (await router.page(finished=True, wait=20))["trajectories"]


def check(rows):
    assert rows
    for row in rows:
        expected = [score_of(row["tokens"][: at + 1]) * bit for at, bit in enumerate(row["loss_mask"])]
        assert (row["teacher_logp"], any(row["loss_mask"])) == (expected, True)


@pytest.mark.parametrize("from_cache", [True, False])
async def test_every_trained_token_is_scored_at_a_linear_cost(router, teacher, monkeypatch, from_cache):
    monkeypatch.setattr(SGLang, "scores_from_cache", from_cache)
    await play(router, "s", turns=20)
    if from_cache:
        await until(lambda: not router.pipeline.teaching.waiting("teacher"))
    assert bool(teacher.received()) is from_cache, "only one with a cache is asked before the reward"
    await router.reward(0, session_id="s")
    check(rows := await taken(router))
    uncached = [len(body["input_ids"]) - from_cache * body["logprob_start_len"] for body in teacher.received()]
    assert sum(uncached) <= sum(len(row["tokens"]) for row in rows)


async def test_a_teacher_that_is_down_delays_only_its_own_rollouts_also_across_a_restart(start, router, teacher):
    await teacher.die()
    await play(router, "s", group_id="g")
    await play(router, "other", teacher=None, fork=False)
    for session in ("s", "other"):
        await router.reward(1, session_id=session, delivered=session == "s")
    page = await router.page(finished=True)
    assert [row["session_id"] for row in page["trajectories"]] == ["other"]
    assert ((await router.page())["skipped"]["unscored"], (await router.groups(size=1))["groups"]) == (1, [])
    await router.stop()
    router = await start()
    assert (await router.stats())["frozen_models"]["teacher"]["unscored_rollouts"] == 1
    await teacher.restart("default")
    later = await router.page(finished=True, cursor=page["next_cursor"], wait=20)
    check(later["trajectories"])
    assert len((await router.groups(size=1, wait=20))["groups"]) == 1
    assert not (await router.page(finished=True, cursor=later["next_cursor"]))["trajectories"]


async def test_a_turn_that_the_teacher_refuses_does_not_train_and_is_counted(router, teacher):
    await play(router, "s", turns=1, fork=False)
    await until(lambda: not router.pipeline.teaching.waiting("teacher"))
    teacher.faults.append(JSONResponse({"error": {"message": "The input is too long"}}, 400))
    await router.generate("Q: ok<|im_end|>A:", "s")
    await router.reward(0, session_id="s")
    check(rows := await taken(router))
    assert (sum(rows[0]["loss_mask"]), (await router.stats())["tokens_masked"]["refused_by_teacher"]) == (2, 2)


async def test_an_open_rollout_that_is_not_scored_cannot_be_collated(router, teacher):
    await teacher.die()
    await play(router, "s")
    with pytest.raises(RouterError, match="has not scored"):
        collate(await router.rows())


@pytest.mark.parametrize(
    ("setup", "cause"),
    [({"teacher": "nobody"}, "no frozen model"), ({"teacher": "other"}, "token 0 is"), ({"teacher_top_k": 2}, "needs")],
)
async def test_a_teacher_that_cannot_teach_is_refused_at_the_opening(rig, router, setup, cause):
    await router.post("/workers", {"url": (await rig.worker(models.letters())).url, "frozen_model": "other"})
    for path, body in (("/sessions/s", setup), ("/groups/g", setup | {"size": 2})):
        answer = await router.request("PUT", path, body)
        assert (answer.status, cause in answer.message) == (400, True)


async def test_batches_have_the_scores_beside_the_tokens(router):
    await play(router, "s", teacher_top_k=2)
    await router.reward(0, session_id="s")
    rows = await taken(router)
    flat, tree = collate(rows), collate(await router.rows(layout="tree"), layout="tree")
    lines, places = flat["loss_mask"].nonzero(as_tuple=True)
    assert flat["teacher_logp"][0].tolist() == rows[0]["teacher_logp"]
    assert flat["teacher_top_ids"][lines, places].tolist() == [[at, at + 1] for at in places.tolist()]
    for name in ("teacher_logp", "teacher_top_ids", "teacher_top_logp"):
        assert torch.equal(tree[name], flat[name][lines, places])


@pytest.mark.parametrize("top_k", [0, 2])
@pytest.mark.sockets
async def test_each_trainer_gets_them_under_its_own_names(router, tmp_path, top_k):
    async def export(name, kind):
        await asyncio.to_thread(app, ["export", "--url", router.url, "--format", kind, "--out", str(tmp_path / name)])
        return tmp_path / name

    await play(router, "s", turns=2, fork=False, group_id="g", teacher_top_k=top_k)
    await router.reward(0, session_id="s")
    [row] = await taken(router)
    [sample] = torch.load(await export("slime.pt", "slime"))["samples"]
    assert sample["teacher_log_probs"] == row["teacher_logp"][-sample["response_length"] :]
    trl = json.loads((await export("trl.json", "trl")).read_text())
    assert (trl["teacher_logprobs"], "teacher_topk_ids" in trl) == ([sample["teacher_log_probs"]], bool(top_k))
    extra = torch.load(await export("verl.pt", "verl"), weights_only=False)["samples"][0]["extra_fields"]
    assert extra["teacher_ids"].shape == extra["teacher_logprobs"].shape == (len(row["tokens"]), top_k or 1)
    of_last_token = row["teacher_top_ids"][-1] if top_k else row["tokens"][-1:]
    assert extra["teacher_ids"][-2].tolist() == of_last_token


@pytest.mark.parametrize("then", ["close", "declare", "wait"])
async def test_a_slow_teacher_only_delays_a_group(router, teacher, then):
    teacher.awake.clear()
    *sessions, spare = (one["session_id"] for one in await router.open_group("g", size=2, spare=1, teacher="teacher"))
    for reward, session in enumerate(sessions):
        await router.generate("Q:", session)
        await router.reward(reward, session_id=session)
    if then == "close":
        (await router.post("/groups/g/close")).ok
    elif then == "declare":
        await router.open_group("g", size=2)
    await until(lambda: router.cache.sessions[spare].state == "cancelled")
    page = await router.groups()
    assert page["groups"] == []
    teacher.awake.set()
    page = await router.groups(cursor=page["next_cursor"], wait=30)
    assert ([row["reward"] for row in page["groups"][0]["trajectories"]], sum(page["skipped"].values())) == ([0, 1], 0)


async def test_a_member_that_the_teacher_refuses_is_not_in_the_baseline(router, teacher):
    sessions = [one["session_id"] for one in await router.open_group("g", size=3, teacher="teacher")]
    for session, reward in zip(sessions, (100, 0, 1), strict=True):
        if reward == 100:
            teacher.answer(b'{"error": {"message": "The input is longer than the context length"}}', 400)
        await router.generate("Q:", session)
        await until(lambda: not router.cache.sessions[session].unscored)  # noqa: B023
        await router.reward(reward, session_id=session)
    [group] = (await router.groups(normalize=False))["groups"]
    assert ([row["advantage"] for row in group["trajectories"]], group["failed"]) == ([-0.5, 0.5], 1)


@pytest.mark.parametrize("teacher_has_more", [True, False])
async def test_a_teacher_may_have_more_tokens_at_the_end(rig, teacher_has_more):
    fewer, more = await rig.worker(models.letters()), await rig.worker(models.with_template(""))
    policy, teacher = (fewer, more) if teacher_has_more else (more, fewer)
    router = await rig.router(policy)
    (await router.post("/workers", {"url": teacher.url, "frozen_model": "big"})).ok
    answer = await router.request("PUT", "/sessions/s", {"teacher": "big"})
    assert answer.status == 200 if teacher_has_more else "for the policy, and missing" in answer.message
