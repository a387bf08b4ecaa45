"""`check` and `verify` on real engines, in the types and with the faults that users have."""

import asyncio
import copy

import pytest

from slime_router.cli import app
from slime_router.core.config import SMALL_MODEL
from slime_router.training.scorers import ModelScorer
from slime_router.training.verify import verify
from tests.engines.test_contract import PROMPT, scorer
from tests.harness import policy, real

pytestmark = pytest.mark.timeout(1200)
SGLANG, VLLM = pytest.param("sglang", marks=pytest.mark.sglang), pytest.param("vllm", marks=pytest.mark.vllm)
FLAGS = {"sglang": (), "vllm": ("--logprobs-mode", "processed_logprobs")}


async def checked(router, capsys):
    """The exit status, and the names of the checks that failed."""
    status = await asyncio.to_thread(app, ["check", "--url", router.url])
    lines = capsys.readouterr().out.splitlines()
    with capsys.disabled():
        print(*lines, sep="\n")
    return status, [line.split()[1].rstrip(":") for line in lines if line.startswith("  FAIL")]


def shifted(row):
    """One sampled token is missing, as when a reply is tokenized again."""
    at = row["turns"][0]["start"] + 5
    row["tokens"][at:] = [*row["tokens"][at + 1 :], row["tokens"][-1]]


def with_other_context(row):
    row["tokens"][row["tokens"].index(4649)] = 7158  # " France" and " Italy"


def caught(rows, spoil):
    """How many of the rows fail when they are spoiled, each verified alone."""
    spoiled = copy.deepcopy(rows)
    for row in spoiled:
        spoil(row)
    return sum(bool(verify([row], scorer()).faults()) for row in spoiled)


@pytest.mark.parametrize("engine", [SGLANG, VLLM])
async def test_in_bf16_right_rows_pass_and_wrong_ones_fail(rig, engine, tmp_path, capsys):
    with real.started(engine, "--dtype", "bfloat16", *FLAGS[engine]) as server:
        router = rig.http((await rig.router(worker_urls=((await asyncio.to_thread(real.ready, server)).url,))).url)
        assert await checked(router, capsys) == (0, [])
        assert await router.rows() == await router.rows(train=False) == []
        params = [{"temperature": one, "max_new_tokens": 40, "ignore_eos": True} for one in (0.6, 1) * 4]
        await asyncio.gather(*(router.generate(PROMPT, f"s{at}", params=one) for at, one in enumerate(params)))
    assert await policy.verified(router, tmp_path, "--model", SMALL_MODEL) == 0
    in_bf16 = "--dtype", "bfloat16", "--device-map", "cpu"
    assert await policy.verified(router, tmp_path, "--model", SMALL_MODEL, *in_bf16) == 0
    assert await policy.verified(router, tmp_path, "--model", SMALL_MODEL, "--tolerance", 0.001) == 1
    rows = await router.rows()
    assert await asyncio.to_thread(caught, rows, shifted) == len(rows)
    # A rare reply never names the country, and then another country moves its logprobs no more than rounding does.
    assert await asyncio.to_thread(caught, rows, with_other_context) >= len(rows) - 2
    other = policy.changed_weights(tmp_path / "other", "model.layers.1.self_attn.v_proj.weight", 1.5)
    assert (await asyncio.to_thread(verify, rows, ModelScorer(str(other), "cpu", False))).faults()


@pytest.mark.sglang
async def test_check_catches_a_greedy_worker_and_raw_logprobs(rig, capsys):
    flags = "--preferred-sampling-params", '{"top_k": 1}'
    with real.started("sglang", *flags, SGLANG_RETURN_ORIGINAL_LOGPROB="1") as server:
        router = await rig.router(worker_urls=((await asyncio.to_thread(real.ready, server)).url,))
        status, failed = await checked(router, capsys)
        [worker] = (await router.get("/workers")).ok["workers"]
    assert (status, {"randomness", "temperature"} <= set(failed), worker["config"]["logprobs_mode"]) == (1, True, "raw")
