"""Asynchronous GRPO through the router, on two CPU cores. The model learns to answer two questions in a few words each.

slime-router worker &
slime-router serve --worker-urls 127.0.0.1:31000 &
python examples/grpo.py --checkpoint grpo.pt

Rollouts run all the time, also during a weight update. Run it again, and it goes on from its checkpoint's cursor.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import tempfile
import uuid
from pathlib import Path

import httpx
import torch
from transformers import AutoModelForCausalLM

from slime_router import AsyncClient, collate

TASKS = [
    ("Name a colour.", "Name another one."),
    ("Name an animal.", "What does it eat?"),
    ("Name a country.", "Name a city there."),
    ("Name a fruit.", "What colour is it?"),
]
SAMPLING = {"temperature": 1.0, "max_new_tokens": 8}


async def rollout(client, http, group, questions):
    """Any agent could stand here: it needs only a key. A turn earns its share of the reward by ending in time."""
    messages, reward = [{"role": "system", "content": "You are a quiz player."}], 0.0
    async with client.session(group_id=group, sampling_params=SAMPLING) as session:
        try:
            for question in questions:
                messages.append({"role": "user", "content": question})
                key = {"Authorization": f"Bearer {session.key}"}
                reply = await http.post("/v1/chat/completions", json={"messages": messages}, headers=key)
                [choice] = reply.raise_for_status().json()["choices"]
                messages.append(choice["message"])
                reward += (choice["finish_reason"] == "stop" and bool(choice["message"]["content"])) / len(questions)
        except httpx.HTTPError as error:
            ended = await session.fail()  # If the model was to blame, the episode trains with reward 0.
            print(f"an episode failed (fault: {ended['fault']}): {error}")
        else:
            await session.reward(reward)


async def keep_rolling(client, http, size, room):
    """`room` keeps it from running so far ahead of the trainer that its groups would be stale."""
    async with asyncio.TaskGroup() as running:
        for task in itertools.cycle(TASKS):
            await room.acquire()
            group = uuid.uuid4().hex
            for _ in range(size):
                running.create_task(rollout(client, http, group, task))


def learn(model, optimizer, groups):
    """One clipped policy-gradient step. Returns how far the importance ratio strayed from 1."""
    batches = [collate(group["trajectories"], layout="tree", config=model.config) for group in groups]
    tokens, furthest = sum(len(batch["labels"]) for batch in batches), 0.0
    for batch in batches:
        logits = model(**batch.model_inputs).logits.flatten(0, 1)[batch["sources"]]
        logprobs = logits.log_softmax(-1).gather(1, batch["labels"][:, None])[:, 0]
        ratio, advantages = (logprobs - batch["rollout_logp"]).exp(), batch["advantages"][batch["rows"]]
        (-torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).sum() / tokens).backward()
        furthest = max(furthest, (ratio - 1).abs().max().item())
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return furthest


async def publish(http, model, version):
    """The pause aborts what is running, and the router resumes it on the new weights."""
    with tempfile.TemporaryDirectory() as folder:
        await asyncio.to_thread(model.save_pretrained, folder)
        update = {"model_path": folder, "weight_version": str(version)}
        for path, body in (
            ("pause_generation", {"mode": "abort"}),
            ("update_weights_from_disk", update),
            ("continue_generation", {}),
        ):
            (await http.post(path, json=body)).raise_for_status()


async def wait_for_a_worker(http):
    for _ in range(600):
        with contextlib.suppress(httpx.ConnectError):
            if any(worker["is_healthy"] for worker in (await http.get("/workers")).json()["workers"]):
                return
        await asyncio.sleep(1)
    raise SystemExit(f"found no router with a healthy worker at {http.base_url}")


async def main(options):
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    optimizer, done, cursor = torch.optim.AdamW(model.parameters(), lr=1e-5), 0, None
    async with (
        AsyncClient(options.url) as client,
        httpx.AsyncClient(base_url=client.url, timeout=600, trust_env=False) as http,
    ):
        await wait_for_a_worker(http)
        if options.checkpoint and options.checkpoint.exists():
            weights, moments, done, cursor = torch.load(options.checkpoint)
            model.load_state_dict(weights)
            optimizer.load_state_dict(moments)
            await publish(http, model, done)
        room = asyncio.Semaphore(2 * len(TASKS))
        async with asyncio.TaskGroup() as tasks:
            rolling = tasks.create_task(keep_rolling(client, http, options.group_size, room))
            for step in range(done + 1, options.steps + 1):
                groups, skipped = [], 0
                while len(groups) < len(TASKS):
                    query = {"size": options.group_size, "max_staleness": 1, "layout": "tree"}
                    page = await client.groups(len(TASKS) - len(groups), cursor=cursor, timeout=5, **query)
                    groups, cursor = groups + page["groups"], page["next_cursor"]
                    for _ in range(sum(page["skipped"].values())):
                        skipped += 1
                        room.release()
                ratio_gap = await asyncio.to_thread(learn, model, optimizer, groups)
                if options.checkpoint:  # The cursor is saved with the weights, so that no group trains twice.
                    partial = options.checkpoint.with_suffix(".partial")
                    await asyncio.to_thread(
                        torch.save, (model.state_dict(), optimizer.state_dict(), step, cursor), partial
                    )
                    partial.replace(options.checkpoint)
                await publish(http, model, step)
                for _ in groups:
                    room.release()
                rewards = {row["rollout_id"]: row["reward"] for group in groups for row in group["trajectories"]}
                report = {"step": step, "mean_reward": sum(rewards.values()) / len(rewards), "ratio_gap": ratio_gap}
                print(json.dumps(report | {"skipped": skipped}), flush=True)
            rolling.cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model that the worker runs")
    parser.add_argument("--checkpoint", type=Path, help="a file to save each step in, and to go on from")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--group-size", type=int, default=8)
    asyncio.run(main(parser.parse_args()))
