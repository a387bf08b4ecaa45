"""The plug-in, under a stand-in that has the shapes of slime's and miles' own code."""

import asyncio
import copy
import enum
import gc
import itertools
import statistics
import subprocess
import sys
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import httpx
import pytest

from slime_router import Runner
from slime_router.integrations import episodes, miles, slime
from slime_router.integrations.connection import connection
from slime_router.integrations.settings import LAUNCH, Misconfigured
from tests.generate.test_teaching import score_of, teach
from tests.harness import ROOT, images
from tests.harness.serving import until
from tests.harness.worker import EXPERT_LAYERS, EXPERT_TOP_K, HOLD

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
    response_length: int = 0
    metadata: dict = field(default_factory=dict)

    @property
    def label(self):
        return self.index

    def get_reward_value(self, args):
        return self.reward[args.reward_key] if args.reward_key else self.reward


class MilesSample(Sample):
    """As later miles has it, in a module with its types for versions."""

    __module__ = "miles.utils.types"
    rollout_sampling_mask = None


@pytest.fixture
def later_miles(monkeypatch):
    modules = {
        "rollout.base_types": {"GenerateFnOutput": SimpleNamespace},
        "utils.types": {"WeightVersionSpan": lambda *span: span, "WeightVersionsPerCall": list},
        "utils.lora": {
            "LORA_ADAPTER_NAME": "miles_lora",
            "lora_rollout_enabled": lambda args: "lora_rank" in vars(args),
        },
        "utils.sampling_mask": {"RolloutSamplingMask": SimpleNamespace(from_mask_list=list)},
    }
    for name, content in modules.items():
        monkeypatch.setitem(sys.modules, f"miles.{name}", SimpleNamespace(**content))

    async def generate(args, sampling=SAMPLING):
        given = {"args": args, "sample": MilesSample(), "sampling_params": sampling, "evaluation": False}
        return (await miles.generate(SimpleNamespace(state=SimpleNamespace(aborted=False), **given))).samples

    return generate


@pytest.fixture(autouse=True)
def scored(monkeypatch):
    """The samples that the trainer's reward model has seen."""

    async def reward_model(args, samples):
        seen.extend(samples)
        return [0.25] * len(samples)

    seen = []
    monkeypatch.setitem(sys.modules, "tests.rollout.rm_hub", SimpleNamespace(batched_async_rm=reward_model))
    return seen


async def agent(episode):
    headers = {"x-api-key": episode.api_key}
    async with httpx.AsyncClient(base_url=episode.url, headers=headers, trust_env=False, timeout=60) as http:
        messages = []
        for _ in range(2):
            messages.append({"role": "user", "content": episode.prompt})
            reply = await http.post(
                "/v1/chat/completions", json={"model": "policy", "messages": messages, "temperature": 0}
            )
            messages.append(reply.raise_for_status().json()["choices"][0]["message"])
        if "Fork" in episode.prompt:
            model = "judge" if "judge" in episode.prompt.split() else "policy"
            body = {"model": model, "messages": [{"role": "user", "content": "Help"}]}
            await http.post("/v1/chat/completions", json=body)
    if episode.prompt == "Crash":
        raise ValueError("the tool broke")
    return None if "Unjudged" in episode.prompt else episode.task["metadata"].get("score", episode.task["label"])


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
        slime_router_agent=f"{__name__}:agent",
        reward_key=None,
        eval_reward_key=None,
        advantage_estimator="grpo",
        rewards_normalization=True,
        grpo_std_normalization=True,
    )
    await connection(router.url, None).client.close()


def trained(sample):
    return [token for token, bit in zip(sample.tokens[-sample.response_length :], sample.loss_mask, strict=True) if bit]


@pytest.mark.sockets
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
    assert worker.last["sampling_params"] == {
        "temperature": 0.7,
        "top_p": 0.9,
        "max_new_tokens": 50 - sample.response_length + 2,
    }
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
    assert sample.response_length > 0, "later slime keeps no other"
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
    await until(lambda: not worker.running and not router.pipeline.in_flight)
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
    [reported] = (await router.groups(size=4, normalize=False))["groups"]
    assert (reported["group_id"], [row["advantage"] for row in reported["trajectories"]]) == (
        f"{LAUNCH}-5",
        [-1, -1, 0, 1],
    )


async def test_an_agent_that_raises_after_a_reply_that_was_cut_off_trains_on_a_low_reward(args, worker):
    args.slime_router_policy_reward = -1
    sampled = worker.say(" on and on")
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
    assert (sample.status, sample.reward, sample.remove_sample) == (Status.completed, 0.25, False)


@pytest.mark.sockets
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


async def test_a_suspended_agent_ends_when_the_trainer_drops_its_sample(small_heap, args, state, router, worker):
    args.partial_rollout = True
    worker.say(HOLD)
    generating = asyncio.ensure_future(slime.generate(args, Sample(), SAMPLING))
    await until(lambda: worker.running)
    state.aborted = True
    await generating
    assert len(router.pipeline.in_flight) == len(episodes._suspended) == 1
    del generating
    await until(lambda: gc.collect() >= 0 and not router.pipeline.in_flight and not episodes._suspended)


async def test_the_reward_model_scores_an_episode_once_and_the_router_hears_of_it(args, router, scored):
    samples = await slime.generate(args, Sample(index=7, prompt="Fork, Unjudged"), SAMPLING)
    assert ([one.reward for one in samples], len(scored), samples.index) == ([0.25] * 2, 1, 7)
    assert [row["reward"] for row in await router.rows()] == [0.25] * 2


async def test_an_evaluation_counts_a_forked_episode_once(args):
    assert len(await slime.generate(args, Sample(prompt="Fork"), SAMPLING, evaluation=True)) == 1


@pytest.mark.parametrize(("train_model", "samples"), [(None, 1), ("policy", 1), ("*", 2)])
async def test_a_call_to_a_judge_is_left_out(args, train_model, samples):
    args.slime_router_train_model = train_model
    assert len(await slime.generate(args, Sample(prompt="Fork to a judge"), SAMPLING)) == samples


@pytest.mark.parametrize("prompts", [["Crash", "Go", "Go"], ["Go", "Go", "Crash"]])
@pytest.mark.parametrize("group_rm", [False, True])
@pytest.mark.sockets
async def test_a_crash_does_not_make_a_group_look_informative(args, router, prompts, group_rm):
    args.group_rm = group_rm
    samples = [Sample(index, 5, prompt, metadata={"score": 1}) for index, prompt in enumerate(prompts)]
    group = [await slime.generate(args, sample, SAMPLING) for sample in samples]
    for rollout in group if group_rm else ():
        assert rollout.reward is None, "miles overrides no reward"
        rollout.reward = int(rollout.prompt == "Go")
    assert [rollout.reward for rollout in group] == [1, 1, 1]
    await asyncio.to_thread(slime.group_baseline, args, list(itertools.chain(*group)))
    assert [row["reward"] for row in await router.rows()] == [1, 1]


async def test_a_stand_in_has_experts_that_routing_replay_takes(args):
    vars(args).update(use_rollout_routing_replay=True, num_layers=EXPERT_LAYERS, moe_router_topk=EXPERT_TOP_K)
    for prompt in ("Go", "Crash"):
        [sample] = await slime.generate(args, Sample(prompt=prompt), SAMPLING)
        assert sample.rollout_routed_experts.shape == (len(sample.tokens) - 1, EXPERT_LAYERS, EXPERT_TOP_K)
        assert sample.rollout_routed_experts.any(axis=(0, 2)).all()


@pytest.mark.parametrize(("context", "response"), [(60, 500), (None, 20)])
async def test_a_sample_stays_within_the_trainers_lengths(args, worker, context, response):
    args.rollout_max_context_len = context
    [sample] = await slime.generate(args, Sample(prompt="Go" + " on" * 15), SAMPLING | {"max_new_tokens": response})
    assert (sample.status, sample.metadata["outcome"], sample.metadata["flags"]) == (
        Status.truncated,
        "overflow",
        ["continuation_refused"],
    )
    assert trained(sample) == [*worker.ids(" ok"), worker.eos]


async def test_a_templated_prompt_is_templated_once(args, worker):
    args.apply_chat_template = True
    prompt = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nGo<|im_end|>\n<|im_start|>assistant\n"
    [sample] = await slime.generate(args, Sample(prompt=prompt), SAMPLING)
    assert worker.text(sample.tokens[: -sample.response_length]) == prompt


@pytest.mark.recent_transformers
async def test_images_reach_the_trainer(rig, args, state):
    from transformers import AutoProcessor

    router = await rig.router(await rig.worker(images.model()))
    args.sglang_router_port, state.processor = router.served.port, AutoProcessor.from_pretrained(images.model())
    [sample] = await slime.generate(
        args, Sample(prompt=images.question("red")["content"]), SAMPLING | {"max_new_tokens": 500}
    )
    assert len(sample.multimodal_train_inputs["pixel_values"]) == 2
    await connection(router.url, None).client.close()


async def test_score_centering_gets_the_samplers_top_k(args, worker):
    def add_top_k(reply, generation):
        reply["meta_info"]["output_top_logprobs"] = [
            [[-0.5, token, None], [-2, 7, None]] for token in generation.output
        ]

    vars(args).update(use_score_centering=True, score_centering_top_k=2, rollout_top_p=1)
    worker.edit = add_top_k
    [sample] = await slime.generate(args, Sample(), SAMPLING)
    assert (sample.rollout_topk_token_ids[-1], sample.rollout_topk_log_probs[-1]) == ([worker.eos, 7], [-0.5, -2])
    assert len(sample.rollout_topk_token_ids) == sample.response_length


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"custom_reward_post_process_path": None}, "slime.group_baseline"),
        ({"use_dynamic_batch_size": False}, "--use-dynamic-batch-size"),
        ({"use_dynamic_global_batch_size": True}, "--use-dynamic-global-batch-size"),
        ({"use_rollout_indexer_replay": True}, "--use-rollout-indexer-replay"),
        ({"use_score_centering": True, "rollout_top_p": 0.9}, "--rollout-top-p 1"),
        ({"rollout_sample_hook_path": ["a.b"], "partial_rollout": True}, "--rollout-sample-hook-path"),
        ({"chat_template_path": __file__}, "--chat-template"),
        ({"slime_router_agent": "no.such:agent"}, "cannot use no.such:agent"),
        ({"slime_router_agent": "my_module.agent"}, "write the agent as my_module:agent"),
        ({"slime_router_agent": "operator:setitem"}, "takes one argument"),
    ],
)
async def test_a_setting_that_cannot_be_honoured_ends_the_run_before_anything_is_sampled(args, worker, settings, flag):
    vars(args).update(settings)
    with pytest.raises(Misconfigured, match=flag):
        await slime.generate(args, Sample(), SAMPLING)
    assert not worker.received()


async def test_no_hook_that_only_reports_raises(args, caplog):
    samples = [Sample(tokens=[1], reward={"meta_info": {}}), Sample(tokens=[1], reward=1.0, metadata=None)]
    for sample in samples:
        await asyncio.to_thread(slime.report, args, [[sample]])
    assert caplog.text.count("not all rewards reached the router") == 1


async def test_later_miles_gets_its_own_types_and_its_adapter(args, worker, later_miles):
    def add_masks(reply, generation):
        reply["meta_info"]["output_token_sampling_mask"] = [[token, 7] for token in generation.output]

    args.lora_rank, worker.edit = 8, add_masks
    worker.say("One", lambda: worker.set_version("2"), " two")
    [sample] = await later_miles(args, SAMPLING | {"top_k": 20})
    start, end = len(sample.tokens) - sample.response_length, len(sample.tokens)
    first, second = sample.weight_versions
    assert ([span[0] for span in first], first[0][1], second) == (["default", "2"], start, [("2", end - 2, end)])
    assert [len(mask) - 1 for mask in sample.rollout_sampling_mask] == sample.loss_mask
    assert worker.last["lora_path"] == "miles_lora"


async def test_the_router_follows_the_workers_of_the_trainers_own_router(rig, args, router, later_miles, monkeypatch):
    monkeypatch.setattr("slime_router.integrations.connection.WORKERS_SECONDS", 0)
    ours, second = await rig.router(), await rig.worker()
    args.slime_router_url = ours.url
    await later_miles(args)
    [first] = (await ours.get("/list_workers")).ok["urls"]
    await router.post("/workers", {"url": second.url.removeprefix("http://")})
    await router.post("/remove_worker", {"url": first})
    await later_miles(args)
    assert (
        (await ours.get("/list_workers")).ok["urls"] == (await router.get("/list_workers")).ok["urls"] == [second.url]
    )
    await connection(ours.url, None).client.close()


@pytest.mark.parametrize("prompt", ["Fork", "Fork, Unjudged"])
async def test_each_branch_gets_the_teachers_logprobs(rig, args, router, prompt):
    await router.post("/workers", {"url": teach(await rig.worker()).url, "frozen_model": "big"})
    vars(args).update(slime_router_teacher="big", use_opd=True, opd_type="sglang")
    samples = await slime.generate(args, Sample(prompt=prompt), SAMPLING)
    assert [sample.teacher_log_probs[-1] for sample in samples] == [score_of(sample.tokens) for sample in samples]
    assert (len(samples), [rollout.delivered for rollout in router.cache.rollouts.values()]) == (2, [True])


async def test_a_policys_failure_gets_the_lowest_reward_of_its_group(args):
    prompts = {"Crash": 0, "Go": -2, "Go on": -3}
    samples = [Sample(index, 5, prompt, metadata={"score": prompts[prompt]}) for index, prompt in enumerate(prompts)]
    budgets = [SAMPLING | {"max_new_tokens": 1}, SAMPLING, SAMPLING]
    group = [await slime.generate(args, *pair) for pair in zip(samples, budgets, strict=True)]
    assert slime.group_baseline(args, list(itertools.chain(*group)))[0] == [-3, -2, -3]


async def test_only_the_trainer_rewards_an_episode_and_a_sample_that_runs_again_overfills_no_group(args, router):
    failed = await slime.generate(args, Sample(0, 5, "Crash"), SAMPLING)
    order = {"session_id": failed.metadata["slime_router_session"], "reward": 100, "replace": True}
    assert (await router.post("/rewards", order)).status == 403
    failed[0].prompt = "Go"
    for sample in (failed, Sample(1, 5, "Go")):
        await slime.generate(args, sample, SAMPLING)
    assert [group["failed"] for group in (await router.groups(size=2))["groups"]] == [1]


@pytest.mark.slow
async def test_the_quickstarts_agent_and_grader_play_unchanged(args, worker, monkeypatch):
    monkeypatch.chdir(ROOT / "examples/quickstart")
    monkeypatch.delitem(sys.modules, "agent", raising=False)  # Its SDK is tied to the loop of whoever used it last.
    vars(args).update(slime_router_agent="agent:play", slime_router_grader="python3 grade.py", label_key="answer")
    monkeypatch.setattr(Sample, "label", "7")
    worker.say("3 + 4"), worker.say("It is 7.")
    [sample] = await slime.generate(args, Sample(prompt="Three and four?"), SAMPLING | {"max_new_tokens": 200})
    assert (sample.reward, "The calculator gives 7." in sample.response) == (1, True)
    await connection(f"http://127.0.0.1:{args.sglang_router_port}", None).stage.close()


@pytest.fixture
def step(args, monkeypatch):
    """Takes a step as slime does, from a thread without a loop."""
    monkeypatch.setitem(sys.modules, "slime.utils.types", SimpleNamespace(Sample=Sample))
    monkeypatch.setitem(sys.modules, "slime.rollout.base_types", SimpleNamespace(RolloutFnTrainOutput=SimpleNamespace))
    vars(args).update(rollout_batch_size=2, n_samples_per_prompt=2, rollout_temperature=1, rollout_top_p=1)

    async def step(number, source):
        return await asyncio.to_thread(slime.generate_rollout, args, number, source)

    return step


async def play_tasks(router, *prompts, **options):
    calls = itertools.count()

    async def every_other_crashes(episode):
        reward = await agent(replace(episode, task={"metadata": {}, "label": next(calls)}))
        if episode.prompt == "Flaky" and reward % 2:
            raise ValueError
        return reward

    tasks = [{"prompt": prompt} for prompt in prompts]
    await Runner(tasks, every_other_crashes, url=router.url, **{"group_size": 2, "concurrency": 1} | options).run()


@pytest.mark.sockets
async def test_a_step_takes_the_runners_groups_and_goes_back_with_its_checkpoint(args, router, step):
    for prompts in (["Fork"], ["Flaky"], ["Go", "Go", "Go"]):  # One run each, so that the groups end in this order.
        await play_tasks(router, *prompts)
    source = SimpleNamespace(metadata={})
    first, second = [(await step(number, source)).samples for number in range(2)]
    assert [[len(branches) for branches in group] for group in first] == [[2, 2], [1, 1]]
    flat = [sample for group in first for branches in group for sample in branches]
    assert [(one.rollout_id, one.reward, one.status.value) for one in flat[3:]] == [
        (1, 1, "completed"),
        (2, 0, "completed"),
        (3, 0, "failed"),
    ]
    assert [round(value, 1) for value in slime.group_baseline(args, flat)[1]] == [-0.7, -0.7, 0.7, 0.7, 0, 0]
    again = (await step(1, copy.deepcopy(source))).samples  # An asynchronous trainer saves step 0 after taking step 1.
    taken, taken_again = ([branches.metadata["task"] for group in one for branches in group] for one in (second, again))
    assert taken == taken_again
    assert len(set(taken)) == 2
    with pytest.raises(Misconfigured, match="ran out in step 2"):
        await step(2, source)


@pytest.mark.sockets
@pytest.mark.parametrize(
    ("options", "flags", "advice"),
    [
        ({"group_size": 3}, {}, "--group-size 2"),
        ({"temperature": 0.5}, {}, "--rollout-temperature"),
        ({}, {"offload_rollout": True}, "--colocate"),
        ({}, {"save": "folder", "rollout_global_dataset": False}, "cursor"),
    ],
)
async def test_a_runner_that_does_not_fit_the_trainer_is_refused(args, router, step, options, flags, advice):
    await play_tasks(router, "Go", "Go", **options)
    vars(args).update(flags)
    with pytest.raises(Misconfigured, match=advice):
        await step(0, SimpleNamespace(metadata={}))
