"""What `verify` takes for rounding, and what `check` says without a real engine."""

import asyncio

import pytest
from starlette.responses import JSONResponse

from slime_router.cli import app
from slime_router.core.errors import RouterError
from slime_router.training.noise import mean_fault, turn_fault


@pytest.mark.parametrize(
    ("gaps", "word"),
    [
        ([0.03] * 200 + [0.21], None),
        ([0.3], None),
        ([0.03] * 5000 + [1.5], None),
        ([0.03] * 5000 + [9.0], "a gap"),
        ([0.0] * 20 + [float("inf")], "a gap"),
        ([0.03] * 40 + [1.0], "quantile"),
        ([0.15] * 100, "mean"),
    ],
)
def test_a_turns_gaps(gaps, word):
    fault = turn_fault(gaps)
    assert word in fault if word else fault is None


def test_many_tokens_show_a_bias_that_few_cannot():
    assert (mean_fault(0.08 * 25, 25), "0.08" in mean_fault(0.08 * 10_000, 10_000)) == (None, True)


async def test_a_request_can_name_its_worker_unless_it_is_an_agents(rig):
    workers = [await rig.worker(), await rig.worker()]
    router = await rig.router(*workers)
    named = {"X-Worker-Id": (await router.get("/workers")).ok["workers"][1]["id"]}
    await asyncio.gather(*(router.generate(f"Q{number}", headers=named) for number in range(6)))
    assert [len(worker.received()) for worker in workers] == [0, 6]
    nobody = {"X-Worker-Id": "nobody"}
    key = {"Authorization": f"Bearer {(await router.open('s'))['key']}"}
    assert [(await router.send("Q", headers=one)).status for one in (nobody, nobody | key)] == [404, 200]


@pytest.mark.sockets
async def test_check_names_the_worker_that_has_another_tokenizer(rig, worker, capsys):
    other = await rig.worker()
    other.routes["/tokenize"] = JSONResponse({"tokens": [1, 2, 3]})
    router = await rig.router(worker, other)
    assert await asyncio.to_thread(app, ["check", "--url", router.url]) == 1
    assert f"{other.url}\n  FAIL worker: it has another tokenizer" in capsys.readouterr().out
    assert (await router.rows(), await router.rows(train=False)) == ([], [])


@pytest.mark.sockets
async def test_check_says_when_there_is_nothing_to_check(rig):
    router = await rig.router()
    with pytest.raises(RouterError, match="has no worker"):
        await asyncio.to_thread(app, ["check", "--url", router.url])
    await router.stop()
    with pytest.raises(RouterError, match="does not answer"):
        await asyncio.to_thread(app, ["check", "--url", router.url])
