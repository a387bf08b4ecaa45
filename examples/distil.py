"""On-policy distillation on CPU: the student samples, and learns to give its tokens the teacher's logprobs.

slime-router worker &
slime-router worker --model HuggingFaceTB/SmolLM2-360M-Instruct --port 31001 &
slime-router serve --worker-urls 127.0.0.1:31000 teacher=127.0.0.1:31001 &
python examples/distil.py
"""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoModelForCausalLM

from slime_router import Client, collate

THINGS = ["rain", "a fox", "the moon", "bread", "a train", "the sea", "a clock", "winter"]
HELD_OUT = ["snow", "an owl", "the sun", "cheese", "a ship", "the desert", "a lamp", "summer"]


def sample(client, things, times):
    """One turn about each thing, with the teacher's logprobs. Distillation needs no reward, so each gets 0."""

    def episode(thing):
        with client.session(teacher="teacher", sampling_params={"temperature": 1, "max_new_tokens": 8}) as session:
            session.generate(f"One thing that I like about {thing} is")
            session.reward(0)
        return client.page(session_id=session.id, finished=True, wait=600, arrays=True)["trajectories"]

    with ThreadPoolExecutor(len(things) * times) as pool:
        return [row for rows in pool.map(episode, things * times) for row in rows]


def reverse_kl(rows):
    batch = collate(rows, layout="tree")
    return (batch["rollout_logp"] - batch["teacher_logp"]).mean().item()


def main(options):
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)
    with Client(options.url) as client:
        client.wait_until_ready(frozen_model="teacher")
        print(json.dumps({"step": 0, "held_out_kl": reverse_kl(sample(client, HELD_OUT, 4))}), flush=True)
        for step in range(1, options.steps + 1):
            rows = sample(client, THINGS, 4)
            batch = collate(rows, layout="tree", config=model.config)
            advantages = batch["teacher_logp"] - batch["rollout_logp"]
            (-(advantages - advantages.mean()) * batch.logprobs(model)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            with tempfile.TemporaryDirectory() as folder:
                model.save_pretrained(folder)
                client.publish(folder, step)
            print(json.dumps({"step": step, "kl": reverse_kl(rows)}), flush=True)
        print(json.dumps({"step": options.steps, "held_out_kl": reverse_kl(sample(client, HELD_OUT, 4))}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model that the student runs"
    )
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    main(parser.parse_args())
