"""TRL's GRPOTrainer, on the groups that a runner beside it plays.

slime-router worker &
slime-router serve --worker-urls 127.0.0.1:31000 &
python examples/arithmetic.py --max-staleness 0 &
python examples/trl_grpo.py
"""

import argparse
import tempfile

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from slime_router import Client

GROUP_SIZE = 8


class Router(TrainerCallback):
    def __init__(self, client):
        self.client, self.cursor = client, None

    def rollouts(self, prompts, trainer):
        """TRL finds a group by position, so one with a member missing, or with a fork, cannot be used."""
        rows = []
        while len(rows) < len(prompts):
            page = self.client.groups((len(prompts) - len(rows)) // GROUP_SIZE, cursor=self.cursor, max_staleness=0)
            if not page["groups"]:
                raise SystemExit("the runner's tasks have run out: give it more, or take fewer --steps")
            self.cursor = page["next_cursor"]
            for group in page["groups"]:
                if not group["failed"] and len(group["trajectories"]) == GROUP_SIZE:
                    rows += [(row, row["turns"][0]["start"]) for row in group["trajectories"]]
                else:
                    print(f"left out group {group['group_id']}, which does not have one row for each member")
        return {
            "prompt_ids": [row["tokens"][:first] for row, first in rows],
            "completion_ids": [row["tokens"][first:] for row, first in rows],
            "logprobs": [row["rollout_logp"][first:] for row, first in rows],
            "env_mask": [row["loss_mask"][first:] for row, first in rows],
            "grade": [row["reward"] for row, _ in rows],
        }

    def on_step_end(self, args, state, control, model, **other):
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            self.client.publish(folder, state.global_step)


def graded(grade, **other):
    return grade


def main(options):
    with Client(options.url) as client, tempfile.TemporaryDirectory() as output:
        client.wait_until_ready()
        config = GRPOConfig(
            output,
            max_steps=options.steps,
            num_generations=GROUP_SIZE,
            per_device_train_batch_size=options.batch * GROUP_SIZE,
            learning_rate=options.learning_rate,
            lr_scheduler_type="constant",
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
            bf16=False,
        )
        # The runner has the tasks. TRL's own prompts only count out the steps.
        dataset = Dataset.from_dict({"prompt": ["unused"] * options.batch * options.steps})
        router = Router(client)
        GRPOTrainer(options.model, graded, config, dataset, rollout_func=router.rollouts, callbacks=[router]).train()
        client.done()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model that the worker runs")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--batch", type=int, default=4, help="groups in a step")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    main(parser.parse_args())
