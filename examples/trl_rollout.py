"""TRL's GRPOTrainer, with two-turn text rollouts from the router as its `rollout_func`.

slime-router worker &
slime-router serve --worker-urls 127.0.0.1:31000 &
python examples/trl_rollout.py
"""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import httpx
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from slime_router import Client

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
client = Client(os.environ.get("ROUTER_URL", "http://127.0.0.1:30000"))


def rollout(messages, tokenizer):
    with client.session(delete=True) as session:
        for follow_up in ([], [{"role": "user", "content": "Say it more briefly."}]):
            messages = messages + follow_up
            prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            reply = session.generate(prompt, sampling_params={"temperature": 1.0, "max_new_tokens": 16})
            messages = [*messages, {"role": "assistant", "content": reply["text"]}]
        return session.retrieve(prompt + reply["text"], strict=True)


def rollout_func(prompts, trainer):
    with tempfile.TemporaryDirectory() as folder:
        trainer.model.save_pretrained(folder)
        update = {"model_path": folder, "weight_version": str(trainer.state.global_step)}
        httpx.post(
            f"{client.url}/update_weights_from_disk", json=update, timeout=600, trust_env=False
        ).raise_for_status()
    with ThreadPoolExecutor(64) as pool:
        rows = list(pool.map(lambda messages: rollout(messages, trainer.processing_class), prompts))
    rows = [(row, row["weight_versions"][0]["start"]) for row in rows]
    return {
        "prompt_ids": [row["tokens"][:first] for row, first in rows],
        "completion_ids": [row["tokens"][first:] for row, first in rows],
        "logprobs": [row["rollout_logp"][first:] for row, first in rows],
        "env_mask": [row["loss_mask"][first:] for row, first in rows],
    }


def brevity(completions, **other):
    return [-len(completion[0]["content"]) / 100 for completion in completions]


if __name__ == "__main__":
    questions = [[{"role": "user", "content": f"Name {thing}."}] for thing in ("a colour", "an animal")]
    with tempfile.TemporaryDirectory() as output:
        config = GRPOConfig(
            output,
            max_steps=1,
            num_generations=4,
            per_device_train_batch_size=8,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
            bf16=False,
        )
        dataset = Dataset.from_dict({"prompt": questions})
        GRPOTrainer(MODEL, brevity, config, dataset, rollout_func=rollout_func).train()
