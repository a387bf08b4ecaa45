"""GRPO through the router, on two CPU cores. The model learns to answer two questions in a row, each in a few words.

slime-router worker &
slime-router serve --worker-urls 127.0.0.1:31000 &
python examples/grpo.py
"""

import argparse
import asyncio
import contextlib
import json
import tempfile

import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from slime_router import AsyncClient, collate

TASKS = [
    ("Name a colour.", "Name another one."),
    ("Name an animal.", "What does it eat?"),
    ("Name a country.", "Name a city there."),
    ("Name a fruit.", "What colour is it?"),
]
SAMPLING = {"temperature": 1.0, "max_new_tokens": 8}


async def wait_for_a_worker(http, url, seconds=600):
    """The router and its worker may still be starting."""
    for _ in range(seconds):
        with contextlib.suppress(httpx.ConnectError):
            workers = (await http.get(f"{url}/workers")).raise_for_status().json()["workers"]
            if any(worker["is_healthy"] for worker in workers):
                return
        await asyncio.sleep(1)
    raise SystemExit(f"found no router with a healthy worker at {url} in {seconds} seconds")


async def rollout(client, tokenizer, group, questions):
    """The client deals only in text. A turn earns its share of the reward by ending within its budget."""
    messages, reward = [{"role": "system", "content": "You are a quiz player."}], 0.0
    async with client.session() as session:
        for question in questions:
            messages.append({"role": "user", "content": question})
            prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            reply = await session.generate(prompt, sampling_params=SAMPLING)
            messages.append({"role": "assistant", "content": reply["text"]})
            reward += (reply["meta_info"]["finish_reason"]["type"] == "stop" and bool(reply["text"])) / len(questions)
        await session.reward(reward, group_id=group)


def learn(model, optimizer, rows):
    """One clipped policy-gradient step. Returns how far the importance ratio strayed from 1."""
    tokens, furthest = sum(sum(row["loss_mask"]) for row in rows), 0.0
    for group in {row["group_id"] for row in rows}:
        batch = collate([row for row in rows if row["group_id"] == group])
        advantages = ((batch["rewards"] - batch["rewards"].mean()) / (batch["rewards"].std() + 1e-4))[:, None]
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1]
        mask = batch["loss_mask"][:, 1:].bool()
        logprobs = logits[mask].log_softmax(-1).gather(1, batch["input_ids"][:, 1:][mask, None])[:, 0]
        ratio, advantages = (logprobs - batch["rollout_logp"][:, 1:][mask]).exp(), advantages.expand_as(mask)[mask]
        (-torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).sum() / tokens).backward()
        furthest = max(furthest, (ratio - 1).abs().max().item())
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return furthest


async def main(options):
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    optimizer, cursor = torch.optim.AdamW(model.parameters(), lr=1e-5), None
    async with AsyncClient(options.url) as client, httpx.AsyncClient(timeout=600, trust_env=False) as http:
        await wait_for_a_worker(http, client.url)
        for step in range(1, options.steps + 1):
            groups = [(f"{step}-{number}", task) for number, task in enumerate(TASKS)] * options.group_size
            await asyncio.gather(*(rollout(client, tokenizer, group, task) for group, task in groups))

            # The cursor hands out each finished rollout once.
            page = await client.page(finished=True, cursor=cursor, status="completed,truncated", limit=1000)
            rows, cursor = page["trajectories"], page["next_cursor"]
            ratio_gap = learn(model, optimizer, rows)

            with tempfile.TemporaryDirectory() as folder:
                model.save_pretrained(folder)
                update = {"model_path": folder, "weight_version": str(step)}
                (await http.post(f"{client.url}/update_weights_from_disk", json=update)).raise_for_status()
            reward = sum(row["reward"] for row in rows) / len(rows)
            print(json.dumps({"step": step, "mean_reward": reward, "ratio_gap": ratio_gap}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:30000", help="a router with no rewarded rollouts yet")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model that the worker runs")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--group-size", type=int, default=8)
    asyncio.run(main(parser.parse_args()))
