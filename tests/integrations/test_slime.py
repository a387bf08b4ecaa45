"""The plug-in, under a stand-in for the trainer."""

import asyncio
import enum
import itertools
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace

import httpx
import pytest

from slime_router.integrations import episodes, miles, slime
from tests.harness.serving import until
from tests.harness.worker import HOLD

Status = enum.Enum("Status", {name: name for name in ("pending", "completed", "truncated", "aborted", "failed")})
SAMPLING = {"temperature": 0.7, "max_new_tokens": 50, "stop": None, "no_stop_trim": True, "skip_special_tokens": False}


@dataclass
class Sample:
    index: int = 0
    group_index: int | None = 0
    prompt: str = "Go"
    status: Status = Status.pending
    reward: float | None = None
    rollout_id: int | None = None
    tokens: list = field(default_factory=list)
    metadata: dict = field(default_factory=dict)

    def get_reward_value(self, args):
        return self.reward


async def agent(base_url, key, sample):
    async with httpx.AsyncClient(base_url=base_url, headers={"x-api-key": key}, trust_env=False, timeout=60) as http:
        messages = []
        for _ in range(2):
            messages.append({"role": "user", "content": sample.prompt})
            reply = await http.post("/v1/chat/completions", json={"messages": messages, "temperature": 0})
            messages.append(reply.raise_for_status().json()["choices"][0]["message"])
        if sample.prompt == "Fork":
            await http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Help"}]})
    if sample.prompt == "Crash":
        raise ValueError("the tool broke")
    return None if sample.prompt == "Unjudged" else float(sample.index)


@pytest.fixture
def state(monkeypatch):
    state = SimpleNamespace(aborted=False)
    monkeypatch.setitem(sys.modules, "tests.rollout.sglang_rollout", SimpleNamespace(GenerateState=lambda args: state))
    return state


@pytest.fixture
async def args(router):
    yield SimpleNamespace(
        sglang_router_ip="127.0.0.1",
        sglang_router_port=router.served.port,
        slime_router_agent=f"{__name__}.agent",
        reward_key=None,
        eval_reward_key=None,
        advantage_estimator="grpo",
        rewards_normalization=True,
        grpo_std_normalization=True,
    )
    await episodes._client(router.url, None, asyncio.get_running_loop()).close()


def trained(sample):
    return [token for token, bit in zip(sample.tokens[-sample.response_length :], sample.loss_mask, strict=True) if bit]


def test_importing_needs_no_trainer():
    check = "import sys, slime_router; assert not any('integrations' in name for name in sys.modules);"
    check += "import slime_router.integrations.miles; assert not {'slime', 'miles', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


async def test_an_agent_gives_exact_samples_with_top_p_data(args, worker):
    def add_top_p(reply, generation):
        count = len(generation.output)
        reply["meta_info"] |= {"top_p_token_ids": generation.output, "top_p_token_offsets": list(range(count + 1))}

    worker.edit = add_top_p
    sampled = [*worker.say(" di", "agrams"), worker.eos, *worker.say("Yes"), worker.eos]
    [sample] = await slime.generate(args, Sample(index=3), SAMPLING | {"top_p": 0.9})
    assert (trained(sample), sample.reward, sample.status) == (sampled, 3, Status.completed)
    assert (sample.rollout_top_p_token_ids, len(sample.rollout_top_p_token_offsets)) == (
        sampled,
        sample.response_length + 1,
    )
    assert worker.last["sampling_params"] == {"temperature": 0.7, "top_p": 0.9, "max_new_tokens": 50}
    assert [value < 0 for value in sample.rollout_log_probs] == list(map(bool, sample.loss_mask))


@pytest.mark.parametrize("masks", [False, True])
async def test_a_partial_rollout_waits_out_the_step_and_keeps_its_tokens(args, state, router, worker, masks):
    args.partial_rollout, args.mask_offpolicy_in_partial_rollout = True, masks
    worker.set_version("1")
    old = [*worker.say("One"), worker.eos, *worker.say("Two", HOLD)]
    generating = asyncio.ensure_future(slime.generate(args, Sample(), SAMPLING))
    await until(lambda: len(worker.received()) == 2 and any(one.output for one in worker.scheduler.running))
    state.aborted = True
    sample = await generating
    assert (sample.status, worker.running, len(worker.received())) == (Status.aborted, 0, 2)
    state.aborted = False
    worker.set_version("2")
    new = [*worker.say(" and a half"), worker.eos]
    [sample] = await slime.generate(args, sample, SAMPLING)
    assert (trained(sample), sample.weight_versions) == (new if masks else old + new, ["1", "1", "2"])


async def test_without_partial_rollouts_an_aborted_step_ends_the_agent(args, state, router, worker):
    worker.say(HOLD)
    generating = asyncio.ensure_future(slime.generate(args, Sample(), SAMPLING))
    await until(lambda: worker.running)
    state.aborted = True
    assert (await generating).status == Status.aborted
    await until(lambda: not worker.running and not router.pipeline.jobs)
    assert await router.rows() == []


async def test_forks_and_failures_leave_the_baseline_right(args, router, caplog):
    prompts = ["Fork", "Go", "Go", "Crash"]
    group = [await slime.generate(args, Sample(index, 5, prompt), SAMPLING) for index, prompt in enumerate(prompts)]
    assert ([one.rollout_id for one in group[0]], group[0].status, "the tool broke" in caplog.text) == (
        [0, 0],
        Status.completed,
        True,
    )
    assert [len(samples) for samples in group] == [2, 1, 1, 1], "slime flattens all as it does the first"
    other_group = [Sample(8, 6, reward=7.0), Sample(9, 6, reward=7.0)]
    _, advantages = slime.group_baseline(args, [*itertools.chain(*group), *other_group])
    assert advantages == pytest.approx(
        [value / statistics.stdev([0, 1, 2]) for value in (-1, -1, 0, 1, 0, 0, 0)], abs=1e-5
    )
    await asyncio.to_thread(slime.report, args, [group], None)
    [reported] = (await router.groups(size=4, normalize=False))["groups"]
    assert (reported["group_id"], [row["advantage"] for row in reported["trajectories"]]) == (5, [-1, -1, 0, 1])


async def test_an_agent_that_raises_after_a_reply_that_was_cut_off_trains_on_a_low_reward(args, worker):
    args.slime_router_policy_reward = -1
    sampled = [*worker.say("One"), worker.eos, *worker.say(" on and on")]
    [sample] = await slime.generate(args, Sample(prompt="Crash"), SAMPLING | {"max_new_tokens": 3})
    assert (trained(sample), sample.reward, sample.status, sample.remove_sample) == (
        sampled,
        -1,
        Status.truncated,
        False,
    )


async def test_a_failed_sample_that_is_run_again_starts_afresh(args):
    failed = await slime.generate(args, Sample(prompt="Crash"), SAMPLING)
    failed.prompt = "Unjudged"
    [sample] = await slime.generate(args, failed, SAMPLING)
    assert (sample.status, sample.reward, sample.remove_sample) == (Status.completed, None, False)


async def test_stock_rollouts_get_their_rewards_groups_and_evaluation_flag(args, router, worker, caplog):
    samples = []
    for index in range(3):
        worker.say([600 + index])
        ids = [500, 501, *(await router.generate([500, 501]))["output_ids"]]
        samples.append(Sample(index, 4, tokens=ids, reward=float(index)))
    await asyncio.to_thread(slime.report, args, [[*samples[:2], Sample(tokens=[9], reward=1.0)]], None)
    assert "1 of 3 rewards" in caplog.text
    assert not await asyncio.to_thread(slime.report_evaluation, 7, args, {"maths": {"samples": samples[2:]}}, None)
    [group] = (await router.groups(size=2))["groups"]
    assert [(row["tokens"], row["reward"]) for row in group["trajectories"]] == [
        (one.tokens, one.reward) for one in samples[:2]
    ]
    assert [(row["reward"], row["metadata"]) for row in await router.rows(train=False)] == [
        (2, {"dataset": "maths", "step": 7})
    ]


async def test_miles_calls_it_with_one_object(args, router, monkeypatch):
    monkeypatch.setitem(sys.modules, "miles.rollout.base_types", SimpleNamespace(GenerateFnOutput=SimpleNamespace))
    given = {"args": args, "sample": Sample(), "sampling_params": SAMPLING, "evaluation": True}
    output = await miles.generate(SimpleNamespace(state=SimpleNamespace(aborted=False), **given))
    assert [row["tokens"] for row in await router.rows(train=False)] == [output.samples.tokens]
