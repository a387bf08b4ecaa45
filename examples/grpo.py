"""Asynchronous GRPO on CPU: the learning alone. A runner beside it, such as `arithmetic.py`, plays the episodes.

slime-router worker &
slime-router serve --worker-urls 127.0.0.1:31000 &
python examples/arithmetic.py &
python examples/grpo.py --checkpoint grpo.pt

Run it again, and it goes on from its checkpoint.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from slime_router import Client, micro_batches


def learn(model, optimizer, groups, max_tokens):
    """One clipped policy-gradient step. Returns how far the importance ratio strayed from 1."""
    rows = [row for group in groups for row in group["trajectories"]]
    batches = micro_batches(rows, max_tokens, config=model.config)
    tokens, furthest = sum(len(batch["labels"]) for batch in batches), 0.0
    for batch in (batch.to(model.device) for batch in batches if len(batch["labels"])):
        ratio, advantages = (batch.logprobs(model) - batch["rollout_logp"]).exp(), batch["advantages"][batch["rows"]]
        (-torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).sum() / tokens).backward()
        furthest = max(furthest, (ratio - 1).abs().max().item())
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return furthest


def publish(client, model, version):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        client.publish(folder, version)


def main(options):
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    optimizer, done, cursor = torch.optim.AdamW(model.parameters(), lr=options.learning_rate), 0, None
    with Client(options.url) as client:
        client.wait_until_ready()
        if options.checkpoint and options.checkpoint.exists():
            weights, moments, done, cursor = torch.load(options.checkpoint)
            model.load_state_dict(weights)
            optimizer.load_state_dict(moments)
            publish(client, model, done)
        for step in range(done + 1, options.steps + 1):
            page = client.groups(options.batch, cursor=cursor, max_staleness=1, layout="tree", arrays=True)
            if not page["groups"]:  # The runner's tasks have run out.
                break
            ratio_gap, cursor = learn(model, optimizer, page["groups"], options.max_tokens), page["next_cursor"]
            if options.checkpoint:  # The cursor is saved with the weights, so that no group trains twice.
                partial = options.checkpoint.with_suffix(".partial")
                torch.save((model.state_dict(), optimizer.state_dict(), step, cursor), partial)
                partial.replace(options.checkpoint)
            publish(client, model, step)
            rewards = {row["rollout_id"]: row["reward"] for group in page["groups"] for row in group["trajectories"]}
            report = {"step": step, "mean_reward": sum(rewards.values()) / len(rewards), "ratio_gap": ratio_gap}
            print(json.dumps(report | {"skipped": sum(page["skipped"].values())}), flush=True)
        client.done()
    if options.out:
        model.save_pretrained(options.out)
        AutoTokenizer.from_pretrained(options.model).save_pretrained(options.out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model that the worker runs")
    parser.add_argument("--checkpoint", type=Path, help="a file to save each step in, and to go on from")
    parser.add_argument("--out", type=Path, help="a folder to save the trained model in")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--batch", type=int, default=4, help="groups in a step")
    parser.add_argument("--max-tokens", type=int, default=2048, help="tokens in one pass through the model")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    main(parser.parse_args())
