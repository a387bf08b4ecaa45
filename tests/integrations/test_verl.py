"""The agent loop, under verl's own configuration and worker. Its servers and its queue are stand-ins."""

import asyncio
import contextlib
import inspect
import sys
from types import SimpleNamespace

import httpx
import pytest

from slime_router.integrations.connection import connection
from tests.harness import ROOT, images, models, trainers
from tests.system.test_docs import blocks

pytestmark = pytest.mark.trainers


async def agent(episode):
    sample = episode.task
    async with httpx.AsyncClient(
        base_url=episode.url, headers={"x-api-key": episode.api_key}, trust_env=False, timeout=60
    ) as http:
        (await http.post("/v1/chat/completions", json={"messages": episode.messages})).raise_for_status()
        if sample["uid"] == "forks":
            await http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Help"}]})
    if sample["uid"] == "rambles":
        return -float([None, 2, 3][sample["session_id"]])
    if sample["uid"] == "crashes":
        raise ValueError("the sandbox died")
    return 0.5


class Servers:
    """What the loop uses of verl's `LLMServerClient`."""

    def __init__(self, worker):
        async def addresses():
            return [worker.url.removeprefix("http://")]

        self._load_balancer = SimpleNamespace(get_all_servers=SimpleNamespace(remote=addresses))
        self.step = 3

    async def generate(self, request_id, *, prompt_ids, sampling_params):
        from verl.workers.rollout.replica import TokenOutput

        return TokenOutput(token_ids=[0], extra_fields={"global_steps": self.step})


@pytest.fixture
async def run(rig, tmp_path, monkeypatch):
    """Gives a function that runs one prompt as verl does, and returns what verl puts into its queue."""
    trainers.put_on_path()
    import hydra
    from verl.trainer.ppo.v1 import agent_loop_tq

    queue = SimpleNamespace(batches=[], tags=[], init=lambda: None)

    async def put(tag, **_):
        queue.status = tag["status"]

    async def put_batch(fields, tags, **_):
        queue.batches.append(fields)
        queue.tags += tags

    queue.async_kv_put, queue.async_kv_batch_put = put, put_batch
    monkeypatch.setattr(agent_loop_tq, "tq", queue)
    routers = []

    async def run(uid, *overrides, model=None, prompt=({"role": "user", "content": "Hi"},), roles=None):
        model = model or models.smol()
        queue.worker, queue.router = await rig.worker(model), await rig.router(hf_checkpoint=model)
        routers.append(queue.router)
        queue.worker.improvise = lambda generation: [" 7" if roles else " ok"]
        loops = blocks("trainers.md", "yaml")[0].replace("http://127.0.0.1:30000", queue.router.url)
        (tmp_path / "agent_loop.yaml").write_text(loops.replace("my_module:agent", roles or f"{__name__}:agent"))
        flags = [*blocks("trainers.md", "text")[0].split(), f"actor_rollout_ref.model.path={models.smol()}"]
        with contextlib.chdir(tmp_path), hydra.initialize_config_module("verl.trainer.config", version_base=None):
            config = hydra.compose("ppo_trainer", [*flags, "actor_rollout_ref.rollout.name=sglang", *overrides])
            worker = agent_loop_tq.AgentLoopWorkerTQ.__ray_actor_class__(config, Servers(queue.worker))
        trajectory = {"step": 4, "sample_index": 0, "rollout_n": 0, "validate": False}
        sampling = {"temperature": 0.7, "top_p": 1.0, "top_k": -1, "repetition_penalty": 1.0, "logprobs": True}
        row = {"uid": uid, "raw_prompt": list(prompt), "global_steps": 4, "agent_name": "slime_router", "answer": "7"}
        await inspect.unwrap(worker._run_prompt.__func__)(worker, row, sampling, trajectory)
        return queue

    yield run
    await asyncio.gather(*(connection(router.url, None).stage.close() for router in routers))
    await asyncio.gather(*(connection(router.url, None).client.close() for router in routers))


async def test_a_forked_rollout_reaches_the_queue_with_one_reward_and_its_step(run):
    queue = await run("forks", "actor_rollout_ref.rollout.response_length=20")
    [batch], rows = queue.batches, await queue.router.rows()
    assert [ids.tolist() for ids in batch["input_ids"]] == [row["tokens"] for row in rows]
    assert [float(scores.sum()) for scores in batch["rm_scores"]] == [row["reward"] for row in rows] == [0.5] * 2
    assert [(tag["min_global_steps"], tag["max_global_steps"]) for tag in queue.tags] == [(3, 3)] * 2
    assert rows[0]["weight_versions"][0]["version"] == "3"
    assert queue.worker.last["sampling_params"].items() >= {"temperature": 0.7, "max_new_tokens": 20}.items()


async def test_images_are_in_the_output(run, monkeypatch):
    from verl.experimental.agent_loop.agent_loop import AgentLoopWorker

    seen = []
    monkeypatch.setattr(
        AgentLoopWorker, "_compute_multi_modal_inputs", lambda _, output, ids: seen.append(output) or {}
    )
    await run("looks", model=images.model(), prompt=[images.question("red")])
    assert [image.getpixel((0, 0)) for image in seen[0].multi_modal_data["images"]] == [(255, 0, 0)]


async def test_a_policys_failure_gets_the_lowest_reward_of_its_prompt(run):
    queue = await run("rambles", "actor_rollout_ref.rollout.response_length=1", "actor_rollout_ref.rollout.n=3")
    assert sorted(float(batch["rm_scores"][0].sum()) for batch in queue.batches) == [-3, -3, -2]


async def test_a_dead_sandbox_fails_the_prompt(run):
    queue = await run("crashes")
    assert (queue.status, queue.batches, await queue.router.rows()) == ("failure", [], [])


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("trainer.use_v1=false", "use_v1=true"),
        ("actor_rollout_ref.model.lora_rank=8", "merge"),
        ("actor_rollout_ref.rollout.disaggregation.enabled=true", "decode server"),
    ],
)
async def test_what_it_cannot_honour_is_refused(run, caplog, setting, advice):
    assert ((await run("plain", setting)).status, advice in caplog.text) == ("failure", True)


async def test_the_quickstarts_agent_and_grader_play_unchanged(run, monkeypatch):
    monkeypatch.syspath_prepend(folder := ROOT / "examples/quickstart")
    monkeypatch.delitem(sys.modules, "agent", raising=False)  # Its SDK is tied to the loop of whoever used it last.
    queue = await run("plain", roles=f"agent:play\n  grader: python3 {folder}/grade.py")
    [row] = await queue.router.rows()
    assert (float(queue.batches[0]["rm_scores"][0].sum()), len(row["turns"])) == (1, 2)
